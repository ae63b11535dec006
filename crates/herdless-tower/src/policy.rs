//! Whether a response may be shared, and for how long.

use std::time::{Duration, SystemTime};

use http::header::{self, AGE, CACHE_CONTROL, DATE, EXPIRES, LAST_MODIFIED, PRAGMA, VARY};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_cache_semantics::{CacheOptions, CachePolicy};

use crate::directives::Directives;
use crate::fields::{date, date_value, members, only, seconds, text_value};
use crate::key::Audience;

/// Fields that are meant for one client, and so are never stored.
pub(crate) const PERSONAL_FIELDS: [&str; 3] = ["set-cookie", "set-cookie2", "authentication-info"];

/// How long a response may be used. Ages count from when its origin made it.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Freshness {
    /// Its age when it was stored.
    pub initial_age: Duration,
    pub lifetime: Duration,
    /// `None` leaves a window to the settings of the underlying cache.
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Freshness {
    /// Whether it may be served without waiting for the service, this long after it was stored.
    pub fn is_usable_after(&self, stored_for: Duration) -> bool {
        let window = self.stale_while_revalidate.unwrap_or_default();
        self.initial_age + stored_for < self.lifetime + window
    }

    /// Whether it may be served at all, if only in place of an error.
    pub fn is_of_use_after(&self, stored_for: Duration) -> bool {
        let window = self.stale_while_revalidate.max(self.stale_if_error).unwrap_or_default();
        self.initial_age + stored_for < self.lifetime + window
    }
}

/// The terms on which a response may be shared.
pub(crate) struct Terms {
    pub freshness: Freshness,
    /// The request headers that it depends on.
    pub vary: Vec<String>,
}

/// `None` if the response is for its own client alone. The service took `delay` to give it.
pub(crate) fn judge(
    head: &Parts,
    audience: Audience,
    default_ttl: Option<Duration>,
    delay: Duration,
) -> Option<Terms> {
    let (headers, now) = (&head.headers, SystemTime::now());
    let directives = Directives::of(headers);
    let is_personal = audience != Audience::Anonymous
        || PERSONAL_FIELDS.iter().any(|&name| headers.contains_key(name));
    if is_personal && !directives.public && directives.s_maxage.is_none() {
        return None;
    }

    // `s-maxage` forbids serving stale too, but not where the response itself asks for that.
    let window = |asked: Option<Duration>| match directives {
        Directives { must_revalidate: true, .. } | Directives { no_cache: true, .. } => {
            Some(Duration::ZERO)
        }
        _ => asked.or(directives.s_maxage.map(|_| Duration::ZERO)),
    };
    let freshness = Freshness {
        initial_age: initial_age(headers, now, delay)?,
        lifetime: lifetime(head, &directives, default_ttl, now)?,
        stale_while_revalidate: window(directives.stale_while_revalidate),
        stale_if_error: window(directives.stale_if_error),
    };
    let is_worth_keeping = freshness.is_of_use_after(Duration::ZERO) || has_validator(headers);
    is_worth_keeping.then_some(Terms { freshness, vary: vary(headers)? })
}

pub(crate) fn has_validator(headers: &HeaderMap) -> bool {
    headers.contains_key(header::ETAG) || headers.contains_key(LAST_MODIFIED)
}

/// RFC 9111, 4.2.3. `None` if the `Age` is malformed, since the response could then be of any age.
fn initial_age(headers: &HeaderMap, now: SystemTime, delay: Duration) -> Option<Duration> {
    let apparent = date(headers, DATE).and_then(|date| now.duration_since(date).ok());
    // With no `Age` it comes from the origin, and a slow handler does not make its response old.
    let stated = match headers.contains_key(AGE) {
        true => seconds(only(headers, AGE)?.as_bytes())? + delay,
        false => Duration::ZERO,
    };
    Some(Duration::from_secs(apparent.unwrap_or_default().max(stated).as_secs()))
}

/// `None` if the response may not be stored, or says nothing about caching.
fn lifetime(
    head: &Parts,
    directives: &Directives,
    default_ttl: Option<Duration>,
    now: SystemTime,
) -> Option<Duration> {
    let plain = in_plain_form(head, directives)?;
    let policy = CachePolicy::new_options(&Request::new(()), &plain, now, CacheOptions::default());
    let is_explicit = directives.no_cache
        || directives.max_age.or(directives.s_maxage).is_some()
        || head.headers.contains_key(EXPIRES);
    match default_ttl {
        _ if !policy.is_storable() => None,
        _ if is_explicit => Some(policy.time_to_live(now)),
        _ if asks_no_cache_by_pragma(&head.headers) => None,
        Some(ttl) => Some(ttl),
        // A handler that never thought of caches may tell its users apart in ways unknown here.
        None => directives.public.then(|| policy.time_to_live(now)),
    }
}

pub(crate) fn asks_no_cache_by_pragma(headers: &HeaderMap) -> bool {
    members(headers, PRAGMA).any(|member| member.eq_ignore_ascii_case(b"no-cache"))
        && !headers.contains_key(CACHE_CONTROL)
}

/// What decides the lifetime, in the one spelling that `http-cache-semantics` reads.
fn in_plain_form(head: &Parts, directives: &Directives) -> Option<Response<()>> {
    let mut plain = Response::new(());
    *plain.status_mut() = match head.status.as_u16() {
        // These answer something in the request that is no part of the key.
        ..200 | 206 | 304 | 412 | 416 | 428 | 429 | 431 | 511 => return None,
        _ if directives.must_understand && head.status.canonical_reason().is_none() => return None,
        200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501 => head.status,
        // Any other status is stored only if the response asks for it, which is the rule for 302.
        _ => StatusCode::FOUND,
    };
    let headers = plain.headers_mut();
    for (name, is_set) in [
        ("no-store", directives.no_store),
        ("no-cache", directives.no_cache),
        ("private", directives.private),
        ("public", directives.public),
    ] {
        if is_set {
            headers.append(CACHE_CONTROL, HeaderValue::from_static(name));
        }
    }
    for (name, span) in [("max-age", directives.max_age), ("s-maxage", directives.s_maxage)] {
        if let Some(span) = span {
            headers.append(CACHE_CONTROL, text_value(format!("{name}={}", span.as_secs())));
        }
    }
    if head.headers.contains_key(EXPIRES) {
        headers.insert(EXPIRES, HeaderValue::from_static("0"));
    }
    for name in [DATE, EXPIRES, LAST_MODIFIED] {
        if let Some(time) = date(&head.headers, name.clone()) {
            headers.insert(name, date_value(time));
        }
    }
    Some(plain)
}

/// `None` if no other request can be known to match.
fn vary(headers: &HeaderMap) -> Option<Vec<String>> {
    let name = |member| HeaderName::from_bytes(member).ok().filter(|name| name != "*");
    members(headers, VARY).map(|member| Some(name(member)?.to_string())).collect()
}
