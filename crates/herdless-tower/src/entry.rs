//! What the underlying cache holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use herdless::Item;
use http::header::{AGE, CONTENT_LENGTH};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use crate::fields::{members, remove_hop_by_hop};
use crate::key::{Key, variant};
use crate::policy::{Freshness, PERSONAL_FIELDS, Terms, has_validator};

/// How long an expired response is kept for its `ETag` or `Last-Modified`.
const KEPT_FOR_VALIDATION: Duration = Duration::from_secs(3600);
/// How long the cache goes by a `Vary` whose response is gone.
pub(crate) const SIGNPOST_TTL: Duration = Duration::from_secs(3600);
/// Estimates of the memory that is neither names, values nor body.
const ENTRY_OVERHEAD: usize = 640;
const FIELD_OVERHEAD: usize = 160;

/// The value of the [underlying cache](crate::cache_builder): a response that may be shared.
///
/// A URL's first response is stored under the URL alone. If it has a `Vary`, it also sends the
/// requests that it does not match on to keys of their own.
#[derive(Clone, Default)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
pub struct Entry(Arc<Contents>);

#[derive(Default)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
struct Contents {
    vary: Vec<String>,
    /// Those headers, as the request for the response had them.
    variant: Vec<u8>,
    /// `None` in a signpost, which only sends requests on.
    response: Option<Stored>,
    is_passed_over: bool,
}

#[derive(Clone)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Stored {
    #[cfg_attr(feature = "snapshot", serde(with = "http_serde::status_code"))]
    pub status: StatusCode,
    #[cfg_attr(feature = "snapshot", serde(with = "http_serde::header_map"))]
    pub headers: HeaderMap,
    pub body: Bytes,
    pub freshness: Freshness,
}

impl Stored {
    pub fn head(&self) -> Parts {
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.headers) = (self.status, self.headers.clone());
        head
    }

    fn tags(&self) -> impl Iterator<Item = &[u8]> {
        members(&self.headers, "cache-tag").chain(members(&self.headers, "surrogate-key"))
    }
}

impl Entry {
    pub(crate) fn new(request: &HeaderMap, head: &Parts, body: Bytes, terms: Terms) -> Self {
        // Copied, since a parsed value keeps its connection's whole read buffer alive.
        let copy = |value: &HeaderValue| {
            let mut copy = HeaderValue::from_bytes(value.as_bytes()).expect("it was a valid value");
            copy.set_sensitive(value.is_sensitive());
            copy
        };
        let mut headers: HeaderMap =
            head.headers.iter().map(|(name, value)| (name.clone(), copy(value))).collect();
        remove_hop_by_hop(&mut headers);
        for name in PERSONAL_FIELDS {
            headers.remove(name);
        }
        headers.remove(AGE);
        if head.status != StatusCode::NO_CONTENT {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let Terms { freshness, vary } = terms;
        let response = Some(Stored { status: head.status, headers, body, freshness });
        let variant = variant(&vary, request);
        Self(Arc::new(Contents { vary, variant, response, is_passed_over: false }))
    }

    /// The response for a request with these headers, or else that request's own variant.
    pub(crate) fn select(&self, request: &HeaderMap) -> Result<&Stored, Vec<u8>> {
        let variant = variant(&self.0.vary, request);
        self.0.response.as_ref().filter(|_| variant == self.0.variant).ok_or(variant)
    }

    /// What to store in place of this entry when it is due, but the request at hand is for another
    /// variant and cannot refresh it.
    pub(crate) fn passed_over(&self, stored_for: Duration) -> Self {
        let Contents { vary, variant, response, .. } = &*self.0;
        let mut response = response.clone().filter(|old| old.freshness.is_of_use_after(stored_for));
        if let Some(Stored { freshness, .. }) = &mut response {
            freshness.initial_age += stored_for;
            // The underlying cache would start a window of its own anew.
            freshness.stale_while_revalidate.get_or_insert_default();
            freshness.stale_if_error.get_or_insert_default();
        }
        let (vary, variant) = (vary.clone(), variant.clone());
        Self(Arc::new(Contents { vary, variant, response, is_passed_over: true }))
    }

    pub(crate) fn is_passed_over(&self) -> bool {
        self.0.is_passed_over
    }

    pub(crate) fn is_signpost(&self) -> bool {
        self.0.response.is_none()
    }

    pub(crate) fn into_item(self, key: &Key) -> Item<Self> {
        let mut item = Item::new(self.clone()).tag(key.url_tag());
        let Some(stored) = &self.0.response else { return item.ttl(SIGNPOST_TTL) };
        let Freshness { initial_age, lifetime, .. } = stored.freshness;
        let left_of =
            |window: Duration| window.saturating_sub(initial_age.saturating_sub(lifetime));
        item = item.ttl(lifetime.saturating_sub(initial_age));
        if let Some(window) = stored.freshness.stale_while_revalidate {
            item = item.stale_while_revalidate(left_of(window));
        }
        if let Some(window) = stored.freshness.stale_if_error {
            item = item.stale_if_error(left_of(window));
        }
        if has_validator(&stored.headers) {
            item = item.keep_as_previous(KEPT_FOR_VALIDATION);
        }
        stored.tags().fold(item, |item, tag| item.tag(String::from_utf8_lossy(tag)))
    }

    pub(crate) fn bytes(&self) -> usize {
        let response = self.0.response.as_ref().map_or(0, |stored| {
            let fields =
                stored.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
            let parts = fields.chain(stored.tags().map(<[u8]>::len));
            stored.body.len() + parts.map(|bytes| bytes + FIELD_OVERHEAD).sum::<usize>()
        });
        ENTRY_OVERHEAD + self.0.variant.len() + response
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.0.response.as_ref().map(|stored| stored.status);
        f.debug_struct("Entry").field("status", &status).finish_non_exhaustive()
    }
}
