//! The lease that an async update holds while its closure runs. Loads wait for it as for a load,
//! and any write supersedes it.

use std::sync::Arc;

use super::Update;
use crate::engine::leased::leased;
use crate::engine::tags::stamp_tags;
use crate::engine::write::{WriteAttempt, supersede};
use crate::engine::{Engine, LoadKey, Release, RemovalCause, Wish, Writer, find};
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::value::flight::{Flight, Work};
use crate::value::history::Mark;
use crate::value::item::StoreMode;

pub(crate) enum UpdateClaim<'e, K, V> {
    /// With the key's fresh value.
    Won(UpdateLease<'e, K, V>, Option<V>),
    /// The update has joined this load, and has to claim again after it.
    Loading(Arc<Flight<V>>),
}

/// Dropping it leaves the key as the claim found it.
pub(crate) struct UpdateLease<'e, K, V> {
    engine: &'e Engine<K, V>,
    hash: u32,
    flight: Arc<Flight<V>>,
    had_fresh_value: bool,
    tag_generation: u64,
}

impl<K, V: Clone> Engine<K, V> {
    /// Takes the key's lease whatever its value and backoff. `id` names the flight.
    pub fn claim_for_update(
        &self,
        hash: u32,
        key: &impl LoadKey<K>,
        id: u64,
    ) -> UpdateClaim<'_, K, V> {
        let wish = Wish::manual(id, Work::Update);
        let claimed = self.table.write(|writer| {
            loop {
                let Some(found) = find(*writer, hash, key) else {
                    match self.grant_first(writer, hash, key.to_key(), &wish) {
                        Some(won) => return Ok((won.flight, None)),
                        None => continue,
                    }
                };
                if let Some(load) = self.history(found.live()).leader(Mark::Due)
                    && !load.has_run_out(self.clock.exact())
                {
                    match load.outcome.join() {
                        true => return Err(load.clone()),
                        false => continue,
                    }
                }
                // Cloned before the CAS, so that a panic cannot strand a lease.
                let current = self.use_fresh(found).cloned();
                if let Some(won) = self.grant(writer, found, &wish, None) {
                    return Ok((won.flight, current));
                }
            }
        });
        claimed.map_or_else(UpdateClaim::Loading, |(flight, current)| {
            let had_fresh_value = current.is_some();
            let tag_generation = self.begin_reading(hash, &flight);
            let lease = UpdateLease { engine: self, hash, flight, had_fresh_value, tag_generation };
            UpdateClaim::Won(lease, current)
        })
    }
}

impl<K: Eq, V: Clone> UpdateLease<'_, K, V> {
    /// Returns the key's value afterwards. Fails if the lease is no longer valid.
    pub fn apply(self, key: K, update: Update<V>) -> Result<Option<V>, Raced> {
        let Self { engine, hash, ref flight, had_fresh_value, tag_generation } = self;
        // Taken only under a valid lease, so that an unused answer is dropped under no pin.
        let mut answer = Some((key, update));
        engine.table.write(|writer| {
            let old = self.unchanged(writer).ok_or(Raced)?;
            let (key, update) = answer.take().ok_or(Raced)?;
            let fresh = had_fresh_value.then_some(old);
            let Some(new) = engine.replacement(hash, &key, fresh, update) else {
                let remove = |found| engine.discard(writer, found, RemovalCause::Invalidated);
                while remove(self.unchanged(writer).ok_or(Raced)?).is_err() {}
                return Ok(None);
            };
            let mode = if new.is_transient { StoreMode::Transient } else { StoreMode::Store };
            let (mut pair, mut attempt) = ((key, new.value.clone()), WriteAttempt::new(hash, mode));
            // Indexed first: either an invalidation finds this lease there, or we see it below.
            engine.index_tags(&new.stamp, flight.id, &mut attempt);
            let is_outdated = stamp_tags(&new.stamp)
                .is_some_and(|tags| engine.tags.invalidated_since(tags, tag_generation));
            while !is_outdated && let Some(found) = self.unchanged(writer) {
                match engine.store(writer, Some(found), pair, &new.stamp, &mut attempt) {
                    Ok(()) => {
                        supersede(Some(found));
                        return Ok(Some(new.value));
                    }
                    Err(back) => pair = back,
                }
            }
            engine.drop_after_write(writer, pair);
            Err(Raced)
        })
    }

    /// The key's entry, unless it has been changed, marked or taken over since the claim.
    fn unchanged<'g>(&self, writer: Writer<'g, K, V>) -> Option<Found<'g, K, V>> {
        leased(*writer, self.hash, &self.flight).filter(|found| {
            let history = self.engine.history(found.live());
            history.leader(Mark::None).is_some_and(|leader| Arc::ptr_eq(leader, &self.flight))
        })
    }
}

impl<K, V> Drop for UpdateLease<'_, K, V> {
    fn drop(&mut self) {
        self.engine.release(self.hash, &self.flight, Release::Quietly);
        self.flight.dismiss_waiters();
    }
}
