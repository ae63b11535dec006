//! Which node of a Cluster has each slot, and following a slot that moves.
//!
//! The `redis` crate's blocking cluster client fails a whole pipeline when one node is down, and
//! waits for that node. Routing here lets each node have its own queue and its own breaker.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::cluster_routing::Slot;
use redis::{Cmd, RedisError, RedisResult, Value};

use super::commands::{self, run_key_by_key};
use super::nodes::{Nodes, RedisNode, convert};
use crate::remote::Error;
use crate::remote::background::{Throttle, spawn};
use crate::remote::transport::{MAX_MOVES, Reply, Request, RequestResult, Watch};

const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

/// The nodes that have slots.
pub(super) type Primaries = BTreeSet<usize>;

pub(super) struct Cluster {
    nodes: Arc<Nodes>,
    owners: RwLock<HashMap<Slot, usize>>,
    background_refresh: Throttle,
    /// The node to ask first. It moves on from one that fails.
    informant: Mutex<usize>,
}

impl Cluster {
    pub fn new(nodes: Arc<Nodes>) -> Arc<Self> {
        let (owners, background_refresh, informant) = Default::default();
        Arc::new(Self { nodes, owners, background_refresh, informant })
    }

    pub fn owner(&self, name: &str) -> Option<usize> {
        self.owners.read().get(&Slot::for_key(name)).copied()
    }

    /// Reads the slots from the first node that answers, and gives the primaries.
    pub fn refresh(&self, watch: &Watch) -> Result<Primaries, Error> {
        let (nodes, first) = (self.nodes.all(), *self.informant.lock());
        let mut result = Ok(Primaries::new());
        for index in (first..first + nodes.len()).map(|turn| turn % nodes.len()) {
            *self.informant.lock() = index;
            result = self.ask(&nodes[index], watch);
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// After `failed` gave no answer, looks for a failover. The callers are waiting, so only one
    /// other node is asked now.
    pub fn refresh_without(self: &Arc<Self>, failed: usize, watch: &Watch) {
        let (nodes, informant) = (self.nodes.all(), *self.informant.lock());
        let other = if informant == failed { (failed + 1) % nodes.len() } else { informant };
        if other != failed && self.ask(&nodes[other], watch).is_err() {
            self.refresh_soon();
        }
    }

    /// As `node` sees it. One that has been taken out of the Cluster gives an error.
    pub fn primaries_by(&self, node: &RedisNode) -> Result<Primaries, Error> {
        Ok(self.slots(node, &Watch::default())?.into_iter().map(|(_, owner)| owner).collect())
    }

    fn ask(&self, node: &RedisNode, watch: &Watch) -> Result<Primaries, Error> {
        let (mut owners, mut primaries) = (HashMap::new(), Primaries::new());
        for (slots, owner) in self.slots(node, watch)? {
            owners.extend(slots.filter_map(Slot::new).map(|slot| (slot, owner)));
            primaries.insert(owner);
        }
        for (index, node) in self.nodes.all().iter().enumerate() {
            node.set_in_use(primaries.contains(&index));
        }
        *self.owners.write() = owners;
        Ok(primaries)
    }

    fn slots(
        &self,
        node: &RedisNode,
        watch: &Watch,
    ) -> Result<Vec<(RangeInclusive<u16>, usize)>, Error> {
        let answer = node.query(redis::cmd("CLUSTER").arg("SLOTS"), watch)?;
        let slots = self.parse(node, answer).map_err(convert)?;
        (!slots.is_empty())
            .then_some(slots)
            .ok_or_else(|| Error::unavailable("no slots are assigned"))
    }

    fn parse(
        &self,
        informant: &RedisNode,
        answer: Value,
    ) -> RedisResult<Vec<(RangeInclusive<u16>, usize)>> {
        let mut owners = Vec::new();
        for range in redis::from_redis_value::<Vec<Vec<Value>>>(answer)? {
            let [first, last, Value::Array(primary), ..] = &range[..] else { continue };
            let [host, port, ..] = &primary[..] else { continue };
            let host: Option<String> = redis::from_redis_value_ref(host)?;
            let owner = self.node_at(
                informant,
                &host.unwrap_or_default(),
                redis::from_redis_value_ref(port)?,
            )?;
            let slots = redis::from_redis_value_ref(first)?..=redis::from_redis_value_ref(last)?;
            owners.push((slots, owner));
        }
        Ok(owners)
    }

    /// A node that does not know its own host leaves it empty.
    fn node_at(&self, informant: &RedisNode, host: &str, port: u16) -> RedisResult<usize> {
        self.nodes.index_of(if host.is_empty() { &informant.host } else { host }, port)
    }

    fn refresh_soon(self: &Arc<Self>) {
        if self.background_refresh.allows(REFRESH_INTERVAL) {
            let cluster = self.clone();
            spawn(async move { _ = cluster.refresh(&Watch::default()) });
        }
    }

    /// Takes up a request that `node` answered with `error`.
    pub fn recover(
        self: &Arc<Self>,
        node: &RedisNode,
        request: &Request,
        error: RedisError,
        watch: &Watch,
    ) -> RequestResult {
        match error.code() {
            Some("MOVED") => {
                let owner = self.redirection(node, &error)?;
                self.owners.write().insert(Slot::for_key(&*request.name), owner);
                self.refresh_soon();
                Ok(Reply::Moved)
            }
            Some("ASK" | "TRYAGAIN") => {
                run_key_by_key(request, &|command| self.follow(node, &command, watch))
            }
            Some("CLUSTERDOWN") => {
                self.refresh_soon();
                Err(convert(error))
            }
            _ => Err(convert(error)),
        }
    }

    /// Runs a command of one key, starting at `node` and going wherever it is redirected.
    fn follow(&self, node: &RedisNode, command: &Cmd, watch: &Watch) -> RequestResult {
        let (mut next, mut is_asking) = (None, false);
        for _ in 0..MAX_MOVES {
            let node = next.as_deref().unwrap_or(node);
            let mut pipeline = redis::pipe();
            if is_asking {
                pipeline.cmd("ASKING");
            }
            let packed = pipeline.add_command(command.clone()).get_packed_pipeline();
            let mut answers = node.pipeline(&packed, pipeline.len(), watch)?;
            if is_asking {
                answers.remove(0).map_err(convert)?;
            }
            match answers.remove(0) {
                Err(error) if error.redirect_node().is_some() => {
                    is_asking = error.code() == Some("ASK");
                    next = Some(self.nodes.get(self.redirection(node, &error)?));
                }
                answer => return commands::reply(answer.map_err(convert)?),
            }
        }
        Err(Error::endless_redirection())
    }

    fn redirection(&self, from: &RedisNode, error: &RedisError) -> Result<usize, Error> {
        let address = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':'));
        let target =
            address.and_then(|(host, port)| self.node_at(from, host, port.parse().ok()?).ok());
        let target = target.ok_or_else(|| Error::unavailable(error))?;
        self.nodes.get(target).set_in_use(true);
        Ok(target)
    }
}
