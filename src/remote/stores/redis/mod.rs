//! Redis and Redis Cluster: a batch is one pipeline to one node.

mod cluster;
mod commands;
mod nodes;

use std::sync::Arc;
use std::time::Duration;

use redis::{Connection, PubSub, RedisResult};
use url::Url;

use self::cluster::Cluster;
use self::nodes::{Nodes, RedisNode, convert};
use crate::remote::transport::{
    BATCH_BYTES, Driver, OnEvent, Reply, Request, RequestResult, Watch,
};
use crate::remote::{Error, ErrorKind, Event};

/// How long a subscription may be silent before it is pinged, and then before it counts as lost.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The "server" of a name whose slot has no known owner. Its work is to ask the cluster.
const UNKNOWN: usize = usize::MAX;

pub(super) struct Redis {
    nodes: Arc<Nodes>,
    cluster: Option<Arc<Cluster>>,
    heartbeat: Duration,
}

impl Redis {
    pub(super) fn open(url: &Url, timeout: Duration) -> Result<Self, Error> {
        let is_cluster = url.scheme().ends_with("+cluster");
        let nodes = Arc::new(Nodes::open(url, is_cluster, timeout)?);
        let cluster = is_cluster.then(|| Cluster::new(nodes.clone()));
        Ok(Self { nodes, cluster, heartbeat: HEARTBEAT.max(timeout) })
    }

    fn relay(&self, subscription: &mut PubSub<'_>, on_event: OnEvent<'_>) -> RedisResult<()> {
        subscription.set_read_timeout(Some(self.heartbeat))?;
        while on_event(Event::Listening).is_continue() {
            match subscription.get_message() {
                Ok(message) => {
                    if on_event(Event::Notice(message.get_payload_bytes())).is_break() {
                        break;
                    }
                }
                Err(quiet) if quiet.is_timeout() => subscription.ping()?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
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
    /// Any node will do, since a cluster passes notices to all of them.
    fn listen(&self, channel: &str, on_event: OnEvent<'_>) -> Result<(), Error> {
        let nodes = self.nodes.all();
        let mut connection =
            nodes[1..].iter().fold(subscribe(&nodes[0], channel), |last, node| match last {
                Err(error) if error.kind() == ErrorKind::Unavailable => subscribe(node, channel),
                settled => settled,
            })?;
        let mut subscription = connection.as_pubsub();
        let outcome = self.relay(&mut subscription, on_event);
        // Dropping a subscription waits for the server's farewell, which would delay the report.
        let _ = subscription.set_read_timeout(Some(Duration::from_millis(1)));
        outcome.map_err(convert)
    }

    fn server_of(&self, name: &str) -> usize {
        self.cluster.as_ref().map_or(0, |cluster| cluster.owner(name).unwrap_or(UNKNOWN))
    }

    fn is_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    fn address(&self, server: usize) -> String {
        if server == UNKNOWN { "cluster".into() } else { self.nodes.get(server).address.clone() }
    }

    fn run(
        &self,
        server: usize,
        batch: &[&Request],
        watch: &Watch,
    ) -> Result<Vec<RequestResult>, Error> {
        if let (Some(cluster), UNKNOWN) = (&self.cluster, server) {
            let is_known = |request: &&Request| cluster.owner(&request.name).is_some();
            if !batch.iter().all(is_known) {
                cluster.refresh(watch)?;
            }
            let unserved = Error::unavailable("no node serves the key's slot");
            let outcome =
                |request| is_known(request).then_some(Reply::Moved).ok_or(unserved.clone());
            return Ok(batch.iter().map(outcome).collect());
        }
        let (node, mut packed) = (self.nodes.get(server), Vec::new());
        batch
            .iter()
            .for_each(|request| commands::command(request).write_packed_command(&mut packed));
        let answers = match node.pipeline(&packed, batch.len(), watch) {
            Ok(answers) => answers,
            // Redis hangs up on a value above its `proto-max-bulk-len`, which is at least 1 MiB.
            // So large a value is alone in its batch.
            Err(unanswered) if unanswered.hung_up && batch[0].bytes() > BATCH_BYTES => {
                return Ok(vec![Err(Error::refused("the server hung up on a large value"))]);
            }
            Err(unanswered) => {
                self.cluster.iter().for_each(|cluster| cluster.refresh_without(server, watch));
                let has_moved = batch.iter().all(|request| self.server_of(&request.name) != server);
                return has_moved
                    .then(|| vec![Ok(Reply::Moved); batch.len()])
                    .ok_or(unanswered.error);
            }
        };
        let outcome = |(request, answer): (&&Request, _)| match (answer, &self.cluster) {
            (Ok(value), _) => commands::reply(value),
            (Err(error), Some(cluster)) => cluster.recover(&node, request, error, watch),
            (Err(error), None) => Err(convert(error)),
        };
        Ok(batch.iter().zip(answers).map(outcome).collect())
    }
}
