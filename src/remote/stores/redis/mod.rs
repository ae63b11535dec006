//! Redis, alone, in a Cluster or under Sentinel: a batch is one pipeline to one node.

mod cluster;
mod commands;
mod nodes;
mod sentinel;

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Connection, PubSub};
use url::Url;

use self::cluster::{Cluster, Primaries};
use self::nodes::{Nodes, RedisNode, convert, is_read_only};
use self::sentinel::Sentinels;
use crate::remote::fleet::Credentials;
use crate::remote::transport::{
    BATCH_BYTES, Driver, OnEvent, Reply, Request, RequestResult, Watch,
};
use crate::remote::{Error, ErrorKind, Event};

/// How long a subscription may be silent before it is pinged, and then before it counts as lost.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The "server" of a name whose node is not known yet. Its work is to find out.
const UNKNOWN: usize = usize::MAX;

pub(super) struct Redis {
    nodes: Arc<Nodes>,
    topology: Topology,
    heartbeat: Duration,
}

enum Topology {
    Single,
    Cluster(Arc<Cluster>),
    Sentinel(Arc<Sentinels>),
}

impl Redis {
    pub(super) fn open(
        url: &Url,
        timeout: Duration,
        credentials: Option<Credentials>,
    ) -> Result<Self, Error> {
        let nodes = |parameters| Nodes::open(url, parameters, timeout, credentials).map(Arc::new);
        let (nodes, topology) = match url.scheme().split_once('+') {
            None => (nodes(&[])?, Topology::Single),
            Some((_, "cluster")) => {
                let nodes = nodes(&["node"])?;
                (nodes.clone(), Topology::Cluster(Cluster::new(nodes)))
            }
            Some(_) => {
                let nodes = nodes(&["node", "primary", "sentinel_user", "sentinel_password"])?;
                (nodes.clone(), Topology::Sentinel(Sentinels::new(url, nodes, timeout)?.into()))
            }
        };
        Ok(Self { nodes, topology, heartbeat: HEARTBEAT.max(timeout) })
    }

    /// The nodes on which a subscription hears every notice. A Cluster passes them to all its
    /// nodes, but one that has no slots may be taken out of it, and would then hear nothing.
    fn primaries(&self) -> Result<Primaries, Error> {
        Ok(match &self.topology {
            Topology::Single => [0].into(),
            Topology::Cluster(cluster) => cluster.refresh(&Watch::default())?,
            Topology::Sentinel(sentinels) => [sentinels.look_up(&Watch::default())?].into(),
        })
    }

    /// Fails if one of the `known` primaries is none any more. It may be `node`, which then hears
    /// nothing, or another that has died with notices unsent.
    fn check_primaries(&self, node: &RedisNode, known: &mut Primaries) -> Result<(), Error> {
        let now = match &self.topology {
            Topology::Single => return Ok(()),
            Topology::Cluster(cluster) => cluster.primaries_by(node)?,
            Topology::Sentinel(sentinels) => {
                sentinels.check();
                sentinels.primary().into_iter().collect()
            }
        };
        let is_whole = mem::replace(known, now).is_subset(known);
        is_whole.then_some(()).ok_or_else(|| Error::unavailable("a primary has been replaced"))
    }

    fn relay(
        &self,
        node: &RedisNode,
        mut primaries: Primaries,
        subscription: &mut PubSub<'_>,
        on_event: OnEvent<'_>,
    ) -> Result<(), Error> {
        subscription.set_read_timeout(Some(self.heartbeat)).map_err(convert)?;
        let mut checked = Instant::now();
        while on_event(Event::Listening).is_continue() {
            match subscription.get_message() {
                Ok(message) => {
                    if on_event(Event::Notice(message.get_payload_bytes())).is_break() {
                        break;
                    }
                }
                Err(quiet) if quiet.is_timeout() => subscription.ping().map_err(convert)?,
                Err(error) => return Err(convert(error)),
            }
            if checked.elapsed() >= self.heartbeat / 2 {
                self.check_primaries(node, &mut primaries)?;
                checked = Instant::now();
            }
        }
        Ok(())
    }

    /// Finds out where the names of `batch` belong, and sends them there.
    fn locate(&self, batch: &[&Request], watch: &Watch) -> Result<Vec<RequestResult>, Error> {
        let is_known = |request: &&Request| self.knows_server_of(&request.name);
        match &self.topology {
            _ if batch.iter().all(is_known) => {}
            Topology::Single => {}
            Topology::Cluster(cluster) => _ = cluster.refresh(watch)?,
            Topology::Sentinel(sentinels) => _ = sentinels.look_up(watch)?,
        }
        let unserved = Error::unavailable("no node serves the key's slot");
        let outcome = |request| is_known(request).then_some(Reply::Moved).ok_or(unserved.clone());
        Ok(batch.iter().map(outcome).collect())
    }

    /// After `server` gave no answer.
    fn look_for_failover(&self, server: usize, watch: &Watch) {
        match &self.topology {
            Topology::Single => {}
            Topology::Cluster(cluster) => cluster.refresh_without(server, watch),
            Topology::Sentinel(sentinels) => _ = sentinels.look_up(watch),
        }
    }
}

fn subscribe(node: &RedisNode, channel: &str) -> Result<Connection, Error> {
    let mut connection = node.connect().map_err(convert)?;
    // As a plain command, because `PubSub::subscribe` takes a refusal for success.
    let Err(error) = redis::cmd("SUBSCRIBE").arg(channel).exec(&mut connection) else {
        return Ok(connection);
    };
    if error.is_connection_dropped() && node.query(&redis::cmd("PING"), &Watch::default()).is_ok() {
        return Err(Error::refused("the server hangs up on SUBSCRIBE, as twemproxy does"));
    }
    Err(convert(error))
}

impl Driver for Redis {
    fn listen(&self, channel: &str, on_event: OnEvent<'_>) -> Result<(), Error> {
        let primaries = self.primaries()?;
        let nodes: Vec<_> = primaries.iter().map(|&index| self.nodes.get(index)).collect();
        let attempt =
            |index: usize| Ok::<_, Error>((&nodes[index], subscribe(&nodes[index], channel)?));
        let (node, mut connection) =
            (1..nodes.len()).fold(attempt(0), |last, next| match last {
                Err(error) if error.kind() == ErrorKind::Unavailable => attempt(next),
                settled => settled,
            })?;
        let mut subscription = connection.as_pubsub();
        let outcome = self.relay(node, primaries, &mut subscription, on_event);
        // Dropping a subscription waits for the server's farewell, which would delay the report.
        let _ = subscription.set_read_timeout(Some(Duration::from_millis(1)));
        outcome
    }

    fn server_of(&self, name: &str) -> usize {
        match &self.topology {
            Topology::Single => 0,
            Topology::Cluster(cluster) => cluster.owner(name).unwrap_or(UNKNOWN),
            Topology::Sentinel(sentinels) => sentinels.primary().unwrap_or(UNKNOWN),
        }
    }

    fn knows_server_of(&self, name: &str) -> bool {
        self.server_of(name) != UNKNOWN
    }

    fn database(&self) -> Option<u32> {
        self.nodes.get(0).database().try_into().ok()
    }

    fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster(_))
    }

    fn address(&self, server: usize) -> String {
        match server {
            UNKNOWN if self.is_cluster() => "cluster".into(),
            UNKNOWN => "sentinel".into(),
            _ => self.nodes.get(server).address.clone(),
        }
    }

    fn run(
        &self,
        server: usize,
        batch: &[&Request],
        watch: &Watch,
    ) -> Result<Vec<RequestResult>, Error> {
        if server == UNKNOWN {
            return self.locate(batch, watch);
        }
        let (node, mut packed) = (self.nodes.get(server), Vec::new());
        batch
            .iter()
            .for_each(|request| commands::command(request).write_packed_command(&mut packed));
        let moved = || vec![Ok(Reply::Moved); batch.len()];
        let answers = match node.pipeline(&packed, batch.len(), watch) {
            Ok(answers) => answers,
            // Redis hangs up on a value above its `proto-max-bulk-len`, which is at least 1 MiB.
            // So large a value is alone in its batch.
            Err(unanswered) if unanswered.hung_up && batch[0].bytes() > BATCH_BYTES => {
                return Ok(vec![Err(Error::refused("the server hung up on a large value"))]);
            }
            Err(unanswered) => {
                self.look_for_failover(server, watch);
                let has_moved = batch.iter().all(|request| self.server_of(&request.name) != server);
                return has_moved.then(moved).ok_or(unanswered.error);
            }
        };
        if let Topology::Sentinel(sentinels) = &self.topology {
            sentinels.check();
            if answers.iter().any(|answer| answer.as_ref().is_err_and(is_read_only)) {
                self.look_for_failover(server, watch);
            }
            if !sentinels.answered(server, batch) {
                return Ok(moved());
            }
        }
        let outcome = |(request, answer): (&&Request, _)| match (answer, &self.topology) {
            (Ok(value), _) => commands::reply(value),
            (Err(error), Topology::Cluster(cluster)) => {
                cluster.recover(&node, request, error, watch)
            }
            (Err(error), _) => Err(convert(error)),
        };
        Ok(batch.iter().zip(answers).map(outcome).collect())
    }
}
