//! The evidence that nothing has invalidated a shared value.
//!
//! A value is stamped with the generations of its namespace and tags, and with the incarnations of
//! the servers that hold those and the value. It is used only while the store still has the same.
//! So a record that is lost, or a server that goes back to older data, costs a load.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::remote::envelope::{Envelope, Proof};
use crate::remote::records::{self, Kind};
use crate::remote::transport::{
    Batch, Found, Incarnation, Op, Pending, Priority, Reply, Request, Transport,
};
use crate::remote::{Error, name};

/// Nothing is kept for longer, unless a value that depends on it is.
pub(super) const MONTH: Duration = Duration::from_hours(30 * 24);

/// A record's name, and its server where each has its own.
pub(super) type Place = (Arc<str>, Option<usize>);

/// The names of one namespace's records.
pub(super) struct Names {
    pub namespace: String,
    pub generations: [Arc<str>; 8],
    pub log: Arc<str>,
}

/// Where the records lie that concern one entry.
#[derive(Clone, Copy)]
pub(super) struct Home {
    pub server: Option<usize>,
    /// Which of the namespace's generations a value names.
    pub copy: u8,
    /// One on another node, if that one is not on the value's own.
    pub spare: Option<u8>,
}

impl Home {
    pub fn with_copy(self, copy: u8) -> Self {
        Self { copy, spare: None, ..self }
    }
}

/// A record, and how long it must last.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RecordId {
    pub place: Place,
    kind: Kind,
    keep: Duration,
    extends: bool,
}

impl RecordId {
    /// The same record, made to outlast a value that is kept for `keep`.
    pub fn outlasting(&self, keep: Duration) -> Self {
        // In whole hours, so that the requests for many values are the same and merge.
        let rounded = Duration::from_hours(keep.as_secs() / 3600 + 2);
        let keep = if keep <= MONTH { rounded.min(MONTH) } else { rounded };
        Self { keep: keep.max(self.keep), extends: true, ..self.clone() }
    }
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        let (generations, log) = (name::generations(namespace), name::log(namespace));
        let generations = generations.map(Arc::from);
        Self { namespace: namespace.to_owned(), generations, log: log.into() }
    }

    /// Has a Cluster's slots learnt, which [`home`](Self::home) needs to choose well.
    pub async fn locate(&self, transport: &Arc<Transport>) {
        if transport.driver.is_cluster() && !transport.driver.knows_server_of(&self.log) {
            let read = transport.batch().add(Request::new(&self.log, Op::Get), Priority::FollowUp);
            let _ = read.await;
        }
    }

    /// On a Cluster a value names a generation on its own node, or else two on different ones, so
    /// that the failure of a node does not cost the other nodes' keys.
    pub fn home(&self, transport: &Transport, entry: &str) -> Home {
        let (driver, server) = (&transport.driver, transport.record_server(entry));
        let (mut copies, node_of) =
            (0..self.generations.len() as u8, |name| driver.server_of(name));
        let node_of_copy = |copy: &u8| node_of(&self.generations[usize::from(*copy)]);
        let near = copies
            .clone()
            .find(|copy| !driver.is_cluster() || node_of_copy(copy) == node_of(entry));
        let spare = copies.find(|copy| near.is_none() && node_of_copy(copy) != node_of_copy(&0));
        Home { server, copy: near.unwrap_or(0), spare }
    }

    pub fn of_namespace(&self, home: Home) -> RecordId {
        let name = self.generations[usize::from(home.copy) % self.generations.len()].clone();
        RecordId { place: (name, home.server), kind: Kind::Generation, keep: MONTH, extends: false }
    }

    pub fn of_tag(&self, home: Home, tag: &str) -> RecordId {
        let place = (name::tag(&self.namespace, tag).into(), home.server);
        RecordId { place, kind: Kind::Generation, keep: Duration::from_hours(2), extends: false }
    }

    pub fn of_log(&self, home: Home) -> RecordId {
        let place = (self.log.clone(), home.server);
        RecordId { place, kind: Kind::Log, keep: MONTH, extends: false }
    }

    /// The generations that a value with these tags names, the namespace's first.
    pub fn of_value<'a>(&self, home: Home, tags: impl Iterator<Item = &'a str>) -> Vec<RecordId> {
        let of_tags = tags.map(|tag| self.of_tag(home, tag));
        [self.of_namespace(home)].into_iter().chain(of_tags).collect()
    }
}

/// A record as it was read.
pub(super) struct Record {
    pub bytes: Vec<u8>,
    pub incarnation: Option<Incarnation>,
}

/// The records that one step of a call needs, each read once. A missing one is created.
#[derive(Default)]
pub(super) struct Records {
    pending: HashMap<RecordId, Pending>,
    read: HashMap<RecordId, Result<Arc<Record>, Error>>,
}

impl Records {
    pub fn request<'a>(
        &mut self,
        batch: &mut Batch,
        ids: impl IntoIterator<Item = &'a RecordId>,
        priority: Priority,
    ) {
        for id @ &RecordId { place: (ref name, server), kind, keep, extends } in ids {
            if !self.read.contains_key(id) && !self.pending.contains_key(id) {
                let request =
                    Request { name: name.clone(), op: Op::Ensure { kind, keep, extends }, server };
                self.pending.insert(id.clone(), batch.add(request, priority));
            }
        }
    }

    /// The record must have been requested.
    pub async fn get(&mut self, id: &RecordId) -> Result<Arc<Record>, Error> {
        if let Some(pending) = self.pending.remove(id) {
            let record = pending.await.map(Reply::into_found).and_then(|found| {
                let Found { bytes, incarnation } = found;
                let bytes = bytes.ok_or_else(|| Error::refused("a record was not kept"))?;
                Ok(Arc::new(Record { bytes, incarnation }))
            });
            self.read.insert(id.clone(), record);
        }
        self.read[id].clone()
    }

    pub async fn get_all(&mut self, ids: &[RecordId]) -> Result<Vec<Arc<Record>>, Error> {
        let mut records = Vec::with_capacity(ids.len());
        for id in ids {
            records.push(self.get(id).await?);
        }
        Ok(records)
    }
}

/// What the store has now, of all that one value depends on.
pub(super) struct Evidence {
    /// As [`Names::of_value`] lists them.
    pub generations: Vec<Arc<Record>>,
    /// That of the server which has the value.
    pub incarnation: Option<Incarnation>,
}

#[derive(PartialEq)]
pub(super) enum Validity {
    Valid,
    /// Valid unless a server has gone back to older data, which this store cannot rule out, or the
    /// value is from an earlier version and a record has been lost.
    Unverified,
    Invalid,
}

impl Evidence {
    pub fn proof(&self, copy: u8) -> Proof {
        Proof { copy, generations: self.generations_digest(), servers: self.servers_digest() }
    }

    /// The same, with another of the namespace's generations.
    pub fn with(&self, generation: Arc<Record>) -> Self {
        let generations = [generation].into_iter().chain(self.generations[1..].iter().cloned());
        Self { generations: generations.collect(), incarnation: self.incarnation }
    }

    pub fn judge(&self, envelope: &Envelope<'_>, proof: Option<Proof>) -> Validity {
        let Some(proof) = proof else {
            // Versions 0.1 and 0.2 leave no evidence, so their values get the rule of 0.2.
            let is_earlier =
                |it: &Arc<Record>| records::time_of(&it.bytes) < envelope.deadlines.load_began;
            let is_valid = self.generations.iter().all(is_earlier);
            return if is_valid { Validity::Unverified } else { Validity::Invalid };
        };
        match proof.servers.zip(self.servers_digest()) {
            _ if proof.generations != self.generations_digest() => Validity::Invalid,
            Some((then, now)) if then == now => Validity::Valid,
            Some(_) => Validity::Invalid,
            None => Validity::Unverified,
        }
    }

    fn generations_digest(&self) -> u64 {
        let add = |digest: Sha256, record: &Arc<Record>| digest.chain_update(&record.bytes);
        first_bits(self.generations.iter().fold(Sha256::new(), add))
    }

    fn servers_digest(&self) -> Option<NonZeroU64> {
        let mut digest = Sha256::new().chain_update(self.incarnation?.to_be_bytes());
        for record in &self.generations {
            digest.update(record.incarnation?.to_be_bytes());
        }
        NonZeroU64::new(first_bits(digest))
    }
}

fn first_bits(digest: Sha256) -> u64 {
    u64::from_be_bytes(*digest.finalize().first_chunk().expect("a digest is longer"))
}
