//! Invalidation by URL.

use std::fmt;

use herdless::Cache;
use http::header::{CONTENT_LOCATION, LOCATION};
use http::request::Parts;
use http::{Response, Uri};
use oxiri::Iri;

use crate::entry::Entry;
use crate::key::{Key, Target};

/// The URL given to [`CacheLayer::purge_url`](crate::CacheLayer::purge_url) was malformed, or
/// lacked its scheme or host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UrlError(String);

impl fmt::Display for UrlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a URL to purge must be whole, like http://example.com/page, not {:?}", self.0)
    }
}

impl std::error::Error for UrlError {}

pub(crate) fn purge_url(cache: &Cache<Key, Entry>, url: &str) -> Result<(), UrlError> {
    let parsed = url.parse::<Uri>().ok().filter(|parsed| parsed.scheme().is_some());
    cache.invalidate_tag(&Target::of_url(&parsed.ok_or_else(|| UrlError(url.into()))?).tag());
    Ok(())
}

/// A request with an unsafe method (RFC 9111, 4.4). Dropping this invalidates its URL, since a
/// request that is cancelled or gets no response may still have changed something.
pub(crate) struct Change {
    cache: Cache<Key, Entry>,
    host: String,
    path: String,
    was_refused: bool,
}

impl Change {
    pub fn begin(cache: &Cache<Key, Entry>, head: &Parts) -> Self {
        let target = Target::of_request(head).unwrap_or(Target::of_url(&head.uri));
        let (host, path) = (target.canonical_host(), target.path.into());
        Self { cache: cache.clone(), host, path, was_refused: false }
    }

    pub fn end<B>(mut self, response: &Response<B>) {
        self.was_refused = response.status().as_u16() >= 400;
        for name in [LOCATION, CONTENT_LOCATION].iter().filter(|_| !self.was_refused) {
            let reference = response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(url) = reference.and_then(|reference| self.resolve(reference))
                && Target::of_url(&url).canonical_host() == self.host
            {
                self.cache.invalidate_tag(&Target::of_url(&url).tag());
            }
        }
    }

    fn resolve(&self, reference: &str) -> Option<Uri> {
        let base = Iri::parse_unchecked(format!("http://{}{}", self.host, self.path));
        base.resolve_unchecked(reference).as_str().parse().ok()
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        if !self.was_refused {
            let target = Target { scheme: "", host: &self.host, path: &self.path };
            self.cache.invalidate_tag(&target.tag());
        }
    }
}
