//! Reading header fields.

use std::time::{Duration, SystemTime};

use http::header::{self, AsHeaderName};
use http::{HeaderMap, HeaderName, HeaderValue};

/// RFC 9111, 1.2.2: a larger number of seconds counts as this one.
const MOST_SECONDS: u64 = 1 << 31;

/// The members of a list field, from all its lines. Separators within quotes do not count.
pub(crate) fn members(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|line| {
        let mut is_quoted = false;
        line.as_bytes()
            .split(move |&byte| {
                is_quoted ^= byte == b'"';
                !is_quoted && matches!(byte, b',' | b';' | b' ' | b'\t')
            })
            .filter(|member| !member.is_empty())
    })
}

/// The value of a field that has exactly one line.
pub(crate) fn only(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&HeaderValue> {
    let mut lines = headers.get_all(name).into_iter();
    lines.next().filter(|_| lines.next().is_none())
}

pub(crate) fn seconds(digits: &[u8]) -> Option<Duration> {
    let add = |sum: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| (sum * 10 + u64::from(digit - b'0')).min(MOST_SECONDS))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty()).map(Duration::from_secs)
}

pub(crate) fn date(headers: &HeaderMap, name: HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(only(headers, name)?.to_str().ok()?).ok()
}

pub(crate) fn date_value(time: SystemTime) -> HeaderValue {
    text_value(httpdate::fmt_http_date(time))
}

/// For text that this crate has made.
pub(crate) fn text_value(text: String) -> HeaderValue {
    text.try_into().expect("the text is printable ASCII")
}

/// Removes the fields that concern one connection or one proxy (RFC 9111, 3.1).
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = members(headers, header::CONNECTION).flat_map(HeaderName::from_bytes);
    for name in named.collect::<Vec<_>>() {
        headers.remove(name);
    }
    for name in [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authentication-info",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "transfer-encoding",
        "upgrade",
    ] {
        headers.remove(name);
    }
}
