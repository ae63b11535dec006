//! memcached: a value and its lease in one item, changed only by compare-and-swap.
//!
//! memcached has no transaction across items, so only a single item lets a store be conditional
//! on a lease, and lets one `delete` both remove a value and fence its loader. The item outlives
//! the lease, so the lease's end is written as the TTL that the item will have left by then.
//! That measures it by the server's clock, whatever the clients' clocks say.

use std::time::Duration;

use memcache::exp::{self, Delete, Meta, MetaClient, Set};
use parking_lot::Mutex;
use url::Url;

use crate::remote::{Error, ErrorKind, Store};

/// The server reads a longer TTL as a Unix time.
const MAX_TTL: u32 = 30 * 24 * 60 * 60;
/// Each conflict means that another client succeeded, so few in a row are to be expected.
const MAX_CONFLICTS: usize = 16;
const NOBODY: u128 = 0;

/// Whole seconds that last at least `duration`: the server's clock may tick at once.
fn seconds(duration: Duration) -> u32 {
    let seconds = duration.as_nanos().div_ceil(1_000_000_000) + 1;
    seconds.min(MAX_TTL.into()) as u32
}

#[derive(Debug, Default, PartialEq)]
struct Item {
    /// `NOBODY` once the lease has run out.
    owner: u128,
    /// The lease ends when `ttl` has fallen to this.
    ttl_at_lease_end: u32,
    ttl: u32,
    /// Empty if there is none.
    value: Vec<u8>,
}

impl Item {
    const MAGIC: &[u8] = b"hlm\x01";

    /// `None` for an item of another format, which is then overwritten like a missing one.
    fn parse(bytes: &[u8], ttl: u32) -> Option<Self> {
        let (owner, rest) = bytes.strip_prefix(Self::MAGIC)?.split_first_chunk()?;
        let (lease_end, value) = rest.split_first_chunk()?;
        let (owner, ttl_at_lease_end) =
            (u128::from_be_bytes(*owner), u32::from_be_bytes(*lease_end));
        Some(Self {
            owner: if ttl > ttl_at_lease_end { owner } else { NOBODY },
            ttl_at_lease_end,
            ttl,
            value: value.to_vec(),
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let (owner, lease_end) = (self.owner.to_be_bytes(), self.ttl_at_lease_end.to_be_bytes());
        [Self::MAGIC, &owner, &lease_end, &self.value].concat()
    }

    fn leased(self, owner: u128, lease: Duration) -> Self {
        let ttl = self.ttl.max(seconds(lease));
        Self { owner, ttl_at_lease_end: ttl - seconds(lease), ttl, value: self.value }
    }

    fn unleased(value: Vec<u8>, ttl: u32) -> Self {
        Self { value, ttl, ..Self::default() }
    }
}

pub(super) struct Memcached {
    servers: Vec<String>,
    timeout: Duration,
    /// Built on first use and again after a failure, since building it resolves the host names.
    client: Mutex<Option<MetaClient>>,
}

impl Memcached {
    pub(super) fn open(url: &Url, timeout: Duration) -> Result<Self, Error> {
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Error::config("memcached authentication is not supported"));
        }
        if !matches!(url.path(), "" | "/") {
            return Err(Error::config("a memcache:// URL takes no path"));
        }
        let nodes = super::nodes(url, 11211, &["node"])?;
        Ok(Self {
            servers: nodes.iter().map(|(host, port)| format!("{host}:{port}")).collect(),
            timeout,
            client: Mutex::default(),
        })
    }

    fn request<T>(&self, request: impl FnOnce(&MetaClient) -> exp::Result<T>) -> Result<T, Error> {
        let known = self.client.lock().clone();
        let client = match known {
            Some(client) => client,
            None => {
                let client = MetaClient::builder()
                    .connect_timeout(Some(self.timeout))
                    .io_timeout(Some(self.timeout))
                    .max_idle(usize::MAX)
                    .connect_multiple(&self.servers)
                    .map_err(Error::unavailable)?;
                self.client.lock().get_or_insert(client).clone()
            }
        };
        request(&client).map_err(|error| match error {
            exp::Error::Server(_) | exp::Error::Rejected(_) => {
                Error::new(ErrorKind::Refused, error)
            }
            _ => {
                self.client.lock().take();
                Error::unavailable(error)
            }
        })
    }

    /// The item, and its CAS value if it exists.
    fn read(&self, name: &str) -> Result<(Item, Option<u64>), Error> {
        let found = self.request(|client| client.get(name).meta(Meta::NONE.cas().ttl()).send())?;
        if found.item.cas == Some(0) {
            let cause = "memcached runs with CAS disabled (-C), which leases need";
            return Err(Error::new(ErrorKind::Refused, cause));
        }
        let ttl = found.item.ttl.and_then(|ttl| u32::try_from(ttl).ok());
        let item = found.value.zip(ttl);
        let item = item.and_then(|(bytes, ttl)| Item::parse(&bytes, ttl.clamp(1, MAX_TTL)));
        Ok((item.unwrap_or_default(), found.item.cas))
    }

    /// Atomically replaces the item with what `change` makes of it. `false` if it declines.
    fn update(&self, name: &str, change: impl Fn(Item) -> Option<Item>) -> Result<bool, Error> {
        for _ in 0..MAX_CONFLICTS {
            let (item, cas) = self.read(name)?;
            let Some(item) = change(item) else {
                return Ok(false);
            };
            let set = || Set::new(name, item.to_bytes()).ttl_raw(item.ttl);
            let outcome = self.request(|client| match cas {
                None => client.run(set().add()),
                Some(cas) if item.owner == NOBODY && item.value.is_empty() => {
                    client.run(Delete::new(name).compare_cas(cas))
                }
                Some(cas) => client.run(set().compare_cas(cas)),
            })?;
            if outcome.applied() {
                return Ok(true);
            }
        }
        Err(Error::new(ErrorKind::Refused, "the item kept changing"))
    }
}

impl Store for Memcached {
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let (item, _) = self.read(name)?;
        Ok(Some(item.value).filter(|value| !value.is_empty()))
    }

    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.update(name, |item| {
            [NOBODY, owner].contains(&item.owner).then(|| item.leased(owner, lease))
        })
    }

    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.update(name, |item| (item.owner == owner).then(|| item.leased(owner, lease)))
    }

    fn release(&self, name: &str, owner: u128) -> Result<bool, Error> {
        self.update(name, |item| {
            (item.owner == owner).then(|| Item::unleased(item.value, item.ttl))
        })
    }

    fn publish(
        &self,
        name: &str,
        owner: u128,
        value: &[u8],
        keep: Duration,
    ) -> Result<bool, Error> {
        self.update(name, |item| {
            (item.owner == owner).then(|| Item::unleased(value.to_vec(), seconds(keep)))
        })
    }

    fn invalidate(&self, name: &str, _channel: &str, _notice: &[u8]) -> Result<(), Error> {
        self.request(|client| client.delete(name).send()).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"hlm\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x07\0\0\0\x5eold";

    #[test]
    fn the_stored_form_does_not_change() {
        let item = Item::unleased(b"old".to_vec(), 100).leased(0x107, Duration::from_secs(5));
        assert_eq!(item.to_bytes(), STORED);
        assert_eq!(Item::parse(STORED, 100), Some(item));
    }

    #[test]
    fn a_lease_ends_by_the_items_ttl() {
        assert_eq!(Item::parse(STORED, 95).unwrap().owner, 0x107);
        assert_eq!(Item::parse(STORED, 94).unwrap().owner, NOBODY);
    }

    #[test]
    fn ttls_round_up_and_never_become_unix_times() {
        assert_eq!(seconds(Duration::from_nanos(1)), 2);
        assert_eq!(seconds(Duration::from_millis(1001)), 3);
        assert_eq!(seconds(Duration::from_hours(30 * 24)), MAX_TTL);
        assert_eq!(seconds(Duration::MAX), MAX_TTL);
    }
}
