//! memcached: a batch is one pipeline of reads, and then one of compare-and-swaps.

mod connection;
mod item;
mod placement;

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
        let mut outcomes = vec![Err(Error::refused("the item kept changing")); batch.len()];
        let (mut open, mut conflicts): (Vec<_>, _) = ((0..batch.len()).collect(), 0);
        while !open.is_empty() && conflicts < MAX_CONFLICTS {
            let mut reads = Vec::new();
            open.retain(|&index| match read_command(batch[index]) {
                Ok(read) => {
                    reads.extend(read);
                    true
                }
                Err(error) => {
                    outcomes[index] = Err(error);
                    false
                }
            });
            let mut found = connections.pipeline(&reads, watch)?.into_iter();

            let (mut writes, mut awaited) = (Vec::new(), Vec::new());
            for &index in &open {
                let request = batch[index];
                let found = needs_read(request).then(|| found.next()).flatten().transpose();
                match found.and_then(|found| decide(request, found)) {
                    Ok((reply, Some(write))) => {
                        writes.push(write);
                        awaited.push((index, reply));
                    }
                    settled => outcomes[index] = settled.map(|(reply, _)| reply),
                }
            }
            let tried = std::mem::take(&mut open).len();
            for ((index, reply), written) in
                awaited.into_iter().zip(connections.pipeline(&writes, watch)?)
            {
                match written {
                    Ok(written) if !written.ok() && needs_read(batch[index]) => open.push(index),
                    written => outcomes[index] = written.map(|_| reply),
                }
            }
            // Requests of one batch may conflict with each other, and then get through in turn.
            conflicts += usize::from(open.len() == tried);
        }
        Ok(outcomes)
    }
}

fn needs_read(request: &Request) -> bool {
    !matches!(request.op, Op::Invalidate { .. } | Op::Write { .. })
}

fn read_command(request: &Request) -> Result<Option<MetaCommand>, Error> {
    let mut options = GetOptions::default();
    (options.return_cas, options.return_ttl) = (true, true);
    let read = || exp::build_get(&*request.name, &options).map_err(Error::refused);
    needs_read(request).then(read).transpose()
}

/// The reply, and the write that must succeed first. It is conditional on what was `found`.
fn decide(
    request: &Request,
    found: Option<MetaCommandResult>,
) -> Result<(Reply, Option<MetaCommand>), Error> {
    let cas = found.as_ref().and_then(|found| found.cas);
    if cas == Some(0) {
        return Err(Error::refused("memcached runs with CAS disabled (-C), which leases need"));
    }
    let must_be_new = found.is_some() && cas.is_none();
    let parse = |found: MetaCommandResult| {
        StoredItem::parse(&found.value?, u32::try_from(found.ttl?).ok()?)
    };
    let (reply, next) = found.and_then(parse).unwrap_or_default().apply(&request.op);
    let write = |item: StoredItem| -> exp::Result<MetaCommand> {
        if item.is_empty() {
            let mut options = DeleteOptions::default();
            options.compare_cas = cas;
            return exp::build_delete(&*request.name, &options);
        }
        let mut options = SetOptions::default();
        (options.ttl, options.compare_cas) = (Some(item.ttl), cas);
        options.mode = if must_be_new { SetMode::Add } else { SetMode::Set };
        exp::build_set(&*request.name, item.to_bytes(), &options)
    };
    Ok((reply, next.map(write).transpose().map_err(Error::refused)?))
}
