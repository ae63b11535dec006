//! What a request asks of the cache.

use std::time::Duration;

use herdless::LoadOptions;
use http::Method;
use http::request::Parts;
use http_body::Body;

use crate::directives::Directives;
use crate::key::{Audience, Key, Target};
use crate::policy::{Freshness, asks_no_cache_by_pragma};
use crate::settings::Settings;

/// The wishes of a GET or HEAD request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wishes {
    /// It must go to the service as it is.
    bypasses: bool,
    has_credentials: bool,
    is_forwarded: bool,
    reload: bool,
    max_age: Option<Duration>,
    min_fresh: Option<Duration>,
    pub only_if_cached: bool,
    /// It asks for less than a whole response, so a miss is not worth fetching one.
    pub is_partial: bool,
}

impl Wishes {
    pub fn of(head: &Parts, settings: &Settings) -> Self {
        let mut wishes = Self { is_partial: head.method == Method::HEAD, ..Self::default() };
        let mut has_directives = false;
        // Most requests have none of these, and one pass costs less than a lookup for each.
        for name in head.headers.keys() {
            wishes.has_credentials |= settings.credential_headers.contains(name);
            match name.as_str() {
                "cache-control" | "pragma" => has_directives = true,
                "range" => wishes.is_partial = true,
                "upgrade" | "if-match" | "if-unmodified-since" => wishes.bypasses = true,
                "forwarded" | "x-forwarded-host" | "x-forwarded-proto" => {
                    wishes.is_forwarded = true
                }
                _ => {}
            }
        }
        if has_directives {
            let asked = Directives::of(&head.headers);
            wishes.only_if_cached = asked.only_if_cached;
            if settings.lets_clients_reload {
                wishes.bypasses |= asked.no_store;
                wishes.reload = asked.no_cache
                    || asked.max_age == Some(Duration::ZERO)
                    || asks_no_cache_by_pragma(&head.headers);
                (wishes.max_age, wishes.min_fresh) = (asked.max_age, asked.min_fresh);
            }
        }
        wishes
    }

    /// `None` if the request must go to the service as it is.
    pub fn key(&self, head: &Parts, body: &impl Body) -> Option<Key> {
        let has_body = !body.is_end_stream() && body.size_hint().upper() != Some(0);
        if self.bypasses || has_body {
            return None;
        }
        let target = Target::of_request(head)?;
        let audience = match self.has_credentials || target.host.contains('@') {
            true => Audience::WithCredentials,
            false => Audience::Anonymous,
        };
        let mut key = Key::new(target, audience);
        if self.is_forwarded {
            key.add_forwarding(&head.headers);
        }
        key.add_rewriting(head);
        Some(key)
    }

    /// Whether it takes whatever the response's own directives allow.
    pub fn are_modest(&self) -> bool {
        !self.reload && self.max_age.is_none() && self.min_fresh.is_none()
    }

    pub fn options(&self) -> LoadOptions {
        match LoadOptions::new() {
            usual if self.are_modest() => usual,
            usual if self.reload && !self.only_if_cached => usual.reload(),
            usual => usual.fresh_only(),
        }
    }

    /// The options that get a newer response, if this one is too old for `max-age` or `min-fresh`.
    pub fn newer_than(&self, freshness: &Freshness, stored_for: Duration) -> Option<LoadOptions> {
        let by_min_fresh = self.min_fresh.map(|least| freshness.lifetime.saturating_sub(least));
        let oldest = self.max_age.into_iter().chain(by_min_fresh).min()?;
        match oldest.checked_sub(freshness.initial_age) {
            Some(longest) => (stored_for > longest).then(|| self.options().max_age(longest)),
            None => Some(self.options().reload()),
        }
    }
}
