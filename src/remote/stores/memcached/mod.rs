//! memcached: a batch is one pipeline of reads, and then one of compare-and-swaps.

mod connection;
mod item;
mod placement;

use std::collections::BTreeMap;
use std::time::Duration;

use memcache::exp::{
    self, DeleteOptions, GetOptions, MetaCommand, MetaCommandResult, SetMode, SetOptions,
};
use url::Url;

use self::connection::Connections;
use self::item::StoredItem;
use crate::remote::Error;
use crate::remote::transport::{Driver, Op, Reply, Request, RequestResult, Watch};

/// Each conflict means that another client succeeded, so few in a row are to be expected.
const MAX_CONFLICTS: usize = 16;

pub(super) struct Memcached {
    /// Each with the hash of its address.
    servers: Vec<(u64, Connections)>,
}

impl Memcached {
    pub(super) fn open(url: &Url, timeout: Duration) -> Result<Self, Error> {
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Error::config("memcached authentication is not supported"));
        }
        if !matches!(url.path(), "" | "/") {
            return Err(Error::config("a memcache:// URL takes no path"));
        }
        let server = |(host, port)| {
            let address = format!("{host}:{port}");
            (placement::hash(&address), Connections::new(address, timeout))
        };
        Ok(Self { servers: super::nodes(url, 11211, &["node"])?.into_iter().map(server).collect() })
    }
}

impl Driver for Memcached {
    fn server_of(&self, name: &str) -> usize {
        placement::choose(name, self.servers.iter().map(|(hash, _)| *hash))
    }

    fn address(&self, server: usize) -> String {
        self.servers[server].1.address.clone()
    }

    fn independent_servers(&self) -> Option<usize> {
        Some(self.servers.len())
    }

    fn run(
        &self,
        server: usize,
        batch: &[&Request],
        watch: &Watch,
    ) -> Result<Vec<RequestResult>, Error> {
        let connections = &self.servers[server].1;
        let mut outcomes = vec![Ok(Reply::Done(true)); batch.len()];
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (index, Request { name, op, .. }) in batch.iter().enumerate() {
            // memcached carries no notices.
            if !matches!(op, Op::Announce { .. }) {
                by_name.entry(&**name).or_default().push((index, op));
            }
        }
        let mut open: Vec<_> = by_name.into_iter().map(|(name, ops)| Edit { name, ops }).collect();
        for _ in 0..MAX_CONFLICTS {
            let mut reads = Vec::new();
            open.retain(|edit| {
                let read = edit.read().inspect_err(|error| edit.fail(&mut outcomes, error));
                read.map(|read| reads.extend(read)).is_ok()
            });
            let mut found = connections.pipeline(&reads, watch)?.into_iter();

            let mut writes = Vec::new();
            open.retain(|edit| {
                let found = edit.needs_read().then(|| found.next()).flatten().transpose();
                let write = found.and_then(|found| edit.decide(found, &mut outcomes));
                let write = write.inspect_err(|error| edit.fail(&mut outcomes, error));
                write.ok().flatten().map(|write| writes.push(write)).is_some()
            });
            let mut written = connections.pipeline(&writes, watch)?.into_iter();
            open.retain(|edit| {
                let written = written.next().expect("each write has an answer");
                let written = written.inspect_err(|error| edit.fail(&mut outcomes, error));
                written.is_ok_and(|written| !written.ok() && edit.needs_read())
            });
        }
        let conflict = Error::refused("the item kept changing").passing();
        open.iter().for_each(|edit| edit.fail(&mut outcomes, &conflict));
        Ok(outcomes)
    }
}

/// A batch's requests about one item, each with its index. They share one read and one write, so
/// that they do not conflict with each other.
struct Edit<'a> {
    name: &'a str,
    ops: Vec<(usize, &'a Op)>,
}

impl Edit<'_> {
    fn needs_read(&self) -> bool {
        !self.ops.iter().all(|(_, op)| matches!(op, Op::Invalidate { .. }))
    }

    fn read(&self) -> Result<Option<MetaCommand>, Error> {
        let mut options = GetOptions::default();
        (options.return_cas, options.return_ttl) = (true, true);
        let read = || exp::build_get(self.name, &options).map_err(Error::refused);
        self.needs_read().then(read).transpose()
    }

    fn fail(&self, outcomes: &mut [RequestResult], error: &Error) {
        self.ops.iter().for_each(|&(index, _)| outcomes[index] = Err(error.clone()));
    }

    /// Fills in the replies, and gives the write that must succeed for them to hold. It is
    /// conditional on what was `found`.
    fn decide(
        &self,
        found: Option<MetaCommandResult>,
        outcomes: &mut [RequestResult],
    ) -> Result<Option<MetaCommand>, Error> {
        let cas = found.as_ref().and_then(|found| found.cas);
        if cas == Some(0) {
            return Err(Error::refused("memcached runs with CAS disabled (-C), which leases need"));
        }
        let is_missing = found.is_some() && cas.is_none();
        let parse = |found: MetaCommandResult| {
            StoredItem::parse(&found.value?, u32::try_from(found.ttl?).ok()?)
        };
        let (mut item, mut is_changed) = (found.and_then(parse).unwrap_or_default(), false);
        for &(index, op) in &self.ops {
            let (reply, changes) = item.apply(op);
            (outcomes[index], is_changed) = (Ok(reply), is_changed || changes);
        }
        if !is_changed || is_missing && item.is_empty() {
            return Ok(None);
        }
        let write = if item.is_empty() {
            let mut options = DeleteOptions::default();
            options.compare_cas = cas;
            exp::build_delete(self.name, &options)
        } else {
            let mut options = SetOptions::default();
            (options.ttl, options.compare_cas) = (Some(item.ttl), cas);
            options.mode = if is_missing { SetMode::Add } else { SetMode::Set };
            exp::build_set(self.name, item.to_bytes(), &options)
        };
        write.map(Some).map_err(Error::refused)
    }
}
