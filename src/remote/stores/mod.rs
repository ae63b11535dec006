//! The built-in stores, chosen by URL. No error here repeats any part of a URL, because a
//! badly escaped password can end up in any of them.

#[cfg(any(feature = "redis", feature = "memcached"))]
mod built_in;
#[cfg(feature = "memcached")]
mod memcached;
#[cfg(feature = "redis")]
mod redis;

use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::fleet::{Credentials, TIMEOUT_RANGE, check_range};
use super::{Error, Store};

/// The built-in store for `url`, for wrapping in a [`Store`] of your own. Nothing connects yet.
///
/// | URL | Feature |
/// |---|---|
/// | `redis://[[user]:password@]host[:port][/db]` | `redis` |
/// | `redis+cluster://[[user]:password@]host[:port][?node=host:port&node=…]` | `redis` |
/// | `redis+sentinel://[[user]:password@]host[:port][/db]?primary=NAME[&node=host:port&node=…]` | `redis` |
/// | `rediss://…`, `rediss+cluster://…` and `rediss+sentinel://…`, with optional `ca=`, `cert=` and `key=` PEM paths | `redis-tls` |
/// | `memcache://host[:port][?node=host:port&node=…]` | `memcached` |
pub fn open_store(url: &str, timeout: Duration) -> Result<Arc<dyn Store>, Error> {
    open(url, timeout, None)
}

pub(super) fn open(
    url: &str,
    timeout: Duration,
    credentials: Option<Credentials>,
) -> Result<Arc<dyn Store>, Error> {
    check_range("timeout", timeout, TIMEOUT_RANGE)?;
    let url = Url::parse(url).map_err(|cause| Error::config(format!("the URL: {cause}")))?;
    if url.fragment().is_some() {
        return Err(Error::config("write a # in the URL as %23"));
    }
    let needs = |feature| Error::config(format!("this URL needs the cargo feature `{feature}`"));
    match url.scheme() {
        "rediss" | "rediss+cluster" | "rediss+sentinel" if !cfg!(feature = "redis-tls") => {
            Err(needs("redis-tls"))
        }
        "redis" | "redis+cluster" | "redis+sentinel" | "rediss" | "rediss+cluster"
        | "rediss+sentinel" => {
            #[cfg(feature = "redis")]
            return Ok(built_in::store(redis::Redis::open(&url, timeout, credentials)?));
            #[cfg(not(feature = "redis"))]
            Err(needs("redis"))
        }
        "memcache" if credentials.is_some() => {
            Err(Error::config("memcached authentication is not supported"))
        }
        #[cfg(feature = "memcached")]
        "memcache" => Ok(built_in::store(memcached::Memcached::open(&url, timeout)?)),
        #[cfg(not(feature = "memcached"))]
        "memcache" => Err(needs("memcached")),
        _ => Err(Error::config(
            "the URL must start with redis://, redis+cluster://, redis+sentinel://, one of those \
             with rediss for redis, or memcache://",
        )),
    }
}

/// The URL's own host and port, then those of its `node` parameters.
#[cfg(any(feature = "redis", feature = "memcached"))]
fn nodes(url: &Url, default_port: u16, parameters: &[&str]) -> Result<Vec<(String, u16)>, Error> {
    let address =
        |url: &Url| Some((url.host_str()?.to_owned(), url.port().unwrap_or(default_port)));
    let mut nodes = vec![address(url).ok_or_else(|| Error::config("the URL has no host"))?];
    for (parameter, value) in url.query_pairs() {
        if !parameters.contains(&&*parameter) {
            let known = format!("this kind of URL takes only the parameters {parameters:?}");
            return Err(Error::config(known));
        }
        if parameter == "node" {
            let node = Url::parse(&format!("node://{value}")).ok();
            let node = node.filter(|node| node.path().is_empty()).as_ref().and_then(address);
            nodes.push(node.ok_or_else(|| Error::config("a node must be host:port"))?);
        }
    }
    if nodes.iter().any(|(host, _)| host.contains(',')) {
        return Err(Error::config("list further servers as ?node=host:port"));
    }
    Ok(nodes)
}
