//! The `Cache-Control` field.
//!
//! `http-cache-semantics` keeps its own parse to itself, knows neither stale directive, and misses
//! a `Private` or `No-Store` that is not in lower case.

use std::time::Duration;

use http::HeaderMap;
use http::header::CACHE_CONTROL;

use crate::fields::{members, seconds};

/// The directives of a request or a response. Whatever is malformed gets its strictest reading.
#[derive(Default)]
pub(crate) struct Directives {
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    pub public: bool,
    /// Also set by `proxy-revalidate`, which means the same to a shared cache.
    pub must_revalidate: bool,
    pub must_understand: bool,
    pub only_if_cached: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub min_fresh: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Directives {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut found = Self::default();
        for member in members(headers, CACHE_CONTROL) {
            // An open or escaped quote may have swallowed a `private`.
            let quotes = member.iter().filter(|&&byte| byte == b'"').count();
            found.no_store |= quotes % 2 == 1 || member.contains(&b'\\');

            let mut halves = member.splitn(2, |&byte| byte == b'=');
            let name = halves.next().unwrap_or_default().to_ascii_lowercase();
            let argument = halves.next().unwrap_or_default();
            let unquoted = argument.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
            let span = seconds(unquoted.unwrap_or(argument)).unwrap_or_default();
            let shorten = |limit: &mut Option<Duration>| {
                *limit = Some(limit.map_or(span, |earlier| earlier.min(span)));
            };
            match &name[..] {
                b"no-store" => found.no_store = true,
                b"no-cache" => found.no_cache = true,
                b"private" => found.private = true,
                b"public" => found.public |= argument.is_empty(),
                b"must-revalidate" | b"proxy-revalidate" => found.must_revalidate = true,
                b"must-understand" => found.must_understand = true,
                b"only-if-cached" => found.only_if_cached = true,
                b"max-age" => shorten(&mut found.max_age),
                b"s-maxage" => shorten(&mut found.s_maxage),
                b"min-fresh" => found.min_fresh = found.min_fresh.max(Some(span)),
                b"stale-while-revalidate" => shorten(&mut found.stale_while_revalidate),
                b"stale-if-error" => shorten(&mut found.stale_if_error),
                _ => {}
            }
        }
        found
    }
}
