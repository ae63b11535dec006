//! Fitting a whole response to the request at hand: its conditions, its range and its method.

use std::time::Duration;

use http::header::{
    self, CONTENT_LENGTH, DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED, RANGE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use http_body::Body;

use crate::body::CacheBody;
use crate::entry::Stored;
use crate::fields::{date, members, only, text_value};

/// The `Cache-Status` field (RFC 9211).
const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const HIT: HeaderValue = HeaderValue::from_static("herdless; hit");

/// Adds this cache's member of `Cache-Status`.
pub(crate) fn with_status<B>(mut response: Response<B>, parameters: &str) -> Response<B> {
    let value = match parameters {
        "hit" => HIT,
        _ => text_value(format!("herdless; {parameters}")),
    };
    response.headers_mut().append(CACHE_STATUS, value);
    response
}

/// An error of the cache's own.
pub(crate) fn refusal<B: Body>(status: StatusCode, detail: &str) -> Response<CacheBody<B>> {
    let mut response = Response::default();
    *response.status_mut() = status;
    with_status(response, &format!("detail={detail}"))
}

pub(crate) fn from_stored<B: Body>(
    request: &Parts,
    stored: &Stored,
    stored_for: Duration,
) -> Response<CacheBody<B>> {
    let mut head = stored.head();
    head.headers.insert(header::AGE, (stored.freshness.initial_age + stored_for).as_secs().into());
    fit(request, Response::from_parts(head, CacheBody::whole(stored.body.clone())))
}

/// The parameters of `Cache-Status` for a stored response that did not wait for the service.
pub(crate) fn stale_hit(stored: &Stored, stored_for: Duration) -> String {
    let age = (stored.freshness.initial_age + stored_for).as_secs();
    format!("hit; ttl={}", i128::from(stored.freshness.lifetime.as_secs()) - i128::from(age))
}

pub(crate) fn fit<B: Body>(
    request: &Parts,
    mut response: Response<CacheBody<B>>,
) -> Response<CacheBody<B>> {
    // One pass over the names costs a plain hit less than a lookup of each.
    let is_plain =
        |name: &HeaderName| name != IF_NONE_MATCH && name != IF_MODIFIED_SINCE && name != RANGE;
    if request.method == Method::GET && request.headers.keys().all(is_plain) {
        return response;
    }
    if response.status().is_success() && client_has(&request.headers, response.headers()) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = CacheBody::omitted();
        for name in [CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING] {
            response.headers_mut().remove(name);
        }
    } else if request.method == Method::HEAD {
        *response.body_mut() = CacheBody::omitted();
    } else if response.status() == StatusCode::OK {
        cut_range(&request.headers, &mut response);
    }
    response
}

/// RFC 9111, 4.3.2.
fn client_has(request: &HeaderMap, response: &HeaderMap) -> bool {
    fn opaque(tag: &[u8]) -> &[u8] {
        tag.strip_prefix(b"W/").unwrap_or(tag)
    }
    if request.contains_key(IF_NONE_MATCH) {
        let current = response.get(ETAG).map(|tag| opaque(tag.as_bytes()));
        return members(request, IF_NONE_MATCH)
            .any(|tag| tag == b"*" || Some(opaque(tag)) == current);
    }
    date(request, IF_MODIFIED_SINCE).is_some_and(|since| {
        let modified = date(response, LAST_MODIFIED).or_else(|| date(response, DATE));
        modified.is_some_and(|modified| modified <= since)
    })
}

/// Serves one satisfiable range. For any other `Range` the whole response is a valid answer.
fn cut_range<B: Body>(request: &HeaderMap, response: &mut Response<CacheBody<B>>) -> Option<()> {
    let asked = only(request, RANGE)?.to_str().ok()?;
    if let Some(validator) = request.get(header::IF_RANGE) {
        let current = [ETAG, LAST_MODIFIED].map(|name| response.headers().get(name));
        if validator.as_bytes().starts_with(b"W/") || !current.contains(&Some(validator)) {
            return None;
        }
    }
    let whole = response.body().as_whole().filter(|_| !asked.contains(','))?.clone();
    let ranges = http_range_header::parse_range_header(asked).ok()?.validate(whole.len() as u64);
    let (first, last) = ranges.ok()?.pop()?.into_inner();
    let part = whole.slice_ref(whole.get(first as usize..=last as usize)?);
    let range = text_value(format!("bytes {first}-{last}/{}", whole.len()));
    response.headers_mut().insert(header::CONTENT_RANGE, range);
    response.headers_mut().insert(CONTENT_LENGTH, part.len().into());
    *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    *response.body_mut() = CacheBody::whole(part);
    Some(())
}
