//! Which requests may share a response.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use http::header::{FORWARDED, HOST};
use http::request::Parts;
use http::{HeaderMap, HeaderName, Uri};

use crate::fields::members;

const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// What a request asks for, exactly as it spells that. A service may treat two spellings
/// differently, so only [purges](Self::tag) ignore the difference.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub scheme: &'a str,
    pub host: &'a str,
    /// With the query.
    pub path: &'a str,
}

impl<'a> Target<'a> {
    pub fn of_url(url: &'a Uri) -> Self {
        Self {
            scheme: url.scheme_str().unwrap_or_default(),
            host: url.authority().map_or("", |authority| authority.as_str()),
            path: url.path_and_query().map_or("/", |path| path.as_str()),
        }
    }

    /// `None` if the request names several hosts, since the service may believe any of them.
    pub fn of_request(head: &'a Parts) -> Option<Self> {
        let target = Self::of_url(whole_uri(head));
        let mut lines = head.headers.get_all(HOST).into_iter();
        let Some(host) = lines.next() else { return Some(target) };
        let host = host.to_str().ok().filter(|_| lines.next().is_none())?;
        (target.host.is_empty() || target.host == host).then_some(Self { host, ..target })
    }

    pub fn canonical_host(&self) -> String {
        let bare = self.host.strip_suffix(":80").or(self.host.strip_suffix(":443"));
        bare.unwrap_or(self.host).to_ascii_lowercase()
    }

    /// The tag of every entry for this URL. It has a line break, which no tag from a header has.
    pub fn tag(&self) -> String {
        let slash = if self.path.starts_with('/') { "" } else { "/" };
        [&self.canonical_host(), "\n", slash, self.path].concat()
    }
}

fn whole_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = head.extensions.get() {
        return uri;
    }
    &head.uri
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Audience {
    Anonymous,
    /// Apart from the anonymous, so that a user's private page neither displaces the public one nor
    /// is answered with it.
    WithCredentials,
    /// One request, which shares nothing and only takes its turn under the load cap.
    Alone(u64),
}

/// The key of the [underlying cache](crate::cache_builder): a URL, whether the request had
/// credentials, and the request headers that the response varies by.
#[derive(Clone, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "snapshot", derive(serde::Serialize, serde::Deserialize))]
pub struct Key {
    /// Scheme, host and path, on a line each.
    url: String,
    /// What else the service is told of the URL.
    aliases: Vec<u8>,
    pub(crate) audience: Audience,
    variant: Vec<u8>,
}

impl Key {
    pub(crate) fn new(target: Target<'_>, audience: Audience) -> Self {
        let url = [target.scheme, "\n", target.host, "\n", target.path].concat();
        Self { url, aliases: Vec::new(), audience, variant: Vec::new() }
    }

    /// Adds the host and scheme that a proxy says it was asked for. Services believe these, and
    /// seldom name them in `Vary`.
    pub(crate) fn add_forwarding(&mut self, headers: &HeaderMap) {
        for name in [X_FORWARDED_HOST, X_FORWARDED_PROTO] {
            for line in headers.get_all(&name) {
                self.aliases.extend([name.as_ref(), line.as_bytes(), b"\n"].into_iter().flatten());
            }
        }
        for pair in members(headers, FORWARDED) {
            let name = pair.split(|&byte| byte == b'=').next().unwrap_or_default();
            if name.eq_ignore_ascii_case(b"host") || name.eq_ignore_ascii_case(b"proto") {
                self.aliases.extend(pair.iter().chain(b"\n"));
            }
        }
    }

    /// Adds the URI that the service will see, if middleware has made that from the client's. It
    /// may hold a tenant or a user.
    pub(crate) fn add_rewriting(&mut self, head: &Parts) {
        if *whole_uri(head) != head.uri {
            self.aliases.extend(b"\0".iter().chain(head.uri.to_string().as_bytes()));
        }
    }

    pub(crate) fn alone() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the number only has to be unique.
        let audience = Audience::Alone(NEXT.fetch_add(1, Ordering::Relaxed));
        Self { url: String::new(), aliases: Vec::new(), audience, variant: Vec::new() }
    }

    /// Makes this the key of only those requests that have this [`variant`].
    pub(crate) fn narrow(&mut self, variant: &[u8]) {
        self.variant.extend_from_slice(variant);
    }

    pub(crate) fn is_narrowed(&self) -> bool {
        !self.variant.is_empty()
    }

    pub(crate) fn url_tag(&self) -> String {
        let mut lines = self.url.splitn(3, '\n');
        let [scheme, host, path] = std::array::from_fn(|_| lines.next().unwrap_or_default());
        Target { scheme, host, path }.tag()
    }

    /// The URL is there twice, since it is also a tag.
    pub(crate) fn bytes(&self) -> usize {
        2 * self.url.len() + self.aliases.len() + self.variant.len()
    }
}

/// Shows neither the URL nor a header, which may be secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("audience", &self.audience).finish_non_exhaustive()
    }
}

/// The named request headers as one string. No header can hold the separators.
pub(crate) fn variant(names: &[String], headers: &HeaderMap) -> Vec<u8> {
    let mut variant = Vec::new();
    for name in names {
        variant.extend_from_slice(name.as_bytes());
        for line in headers.get_all(name) {
            variant.push(b'\n');
            variant.extend_from_slice(line.as_bytes());
        }
        variant.push(0);
    }
    variant
}
