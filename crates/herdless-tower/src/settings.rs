//! What all the services of one layer share.

use std::time::Duration;

use herdless::Cache;
use http::HeaderName;
use http::header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION};

use crate::entry::Entry;
use crate::key::Key;

/// Each field is explained at the method of `CacheLayer` that sets it.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cache: Cache<Key, Entry>,
    pub max_body: usize,
    pub stream_wait: Duration,
    pub default_ttl: Option<Duration>,
    pub credential_headers: Vec<HeaderName>,
    pub lets_clients_reload: bool,
}

impl Settings {
    pub fn new(cache: Cache<Key, Entry>) -> Self {
        let api_key = HeaderName::from_static("x-api-key");
        Self {
            cache,
            max_body: 8 << 20,
            stream_wait: Duration::from_secs(1),
            default_ttl: None,
            credential_headers: vec![AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION, api_key],
            lets_clients_reload: true,
        }
    }
}
