//! The lease that an async update holds while its closure runs. Loads wait for it as for a load,
//! and any write supersedes it.

use std::sync::Arc;

use super::Update;
use crate::engine::leased::leased;
use crate::engine::tags::stamp_tags;
use crate::engine::write::WriteAttempt;
use crate::engine::{Engine, LoadKey, ManualClaimant, find};
use crate::raw::entry::State;
use crate::raw::state::Raced;
use crate::raw::table::Absence;
use crate::value::flight::Flight;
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
        let mut updater = ManualClaimant { flight_id: id, wants_previous: false };
        let mut absence = Absence::default();
        let won = |flight, current: Option<V>| {
            let (had_fresh_value, tag_generation) = (current.is_some(), self.tag_generation());
            let lease = UpdateLease { engine: self, hash, flight, had_fresh_value, tag_generation };
            UpdateClaim::Won(lease, current)
        };
        self.table.write(|writer| {
            loop {
                let Some(found) = find(*writer, hash, key) else {
                    let grant = self.first_grant(&mut updater);
                    match self.add_placeholder(writer, hash, key.to_key(), grant, &mut absence) {
                        Ok(flight) => return won(flight, None),
                        Err(_) => continue,
                    }
                };
                if let State::Loading(load) = found.state()
                    && !load.can_be_taken(self.clock.exact(), false)
                {
                    match found.live().share_flight() {
                        Some(load) if load.outcome.join() => return UpdateClaim::Loading(load),
                        _ => continue,
                    }
                }
                // Cloned before the CAS, so that a panic cannot strand a lease.
                let current = self.use_fresh(found).cloned();
                if let Some(claimed) = self.claim_found(writer, found, &mut updater, None) {
                    return won(claimed.flight, current);
                }
            }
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
            let old = leased(*writer, hash, flight).ok_or(Raced)?;
            let (key, update) = answer.take().ok_or(Raced)?;
            let fresh = had_fresh_value.then_some(old);
            let Some(new) = engine.replacement(hash, &key, fresh, update) else {
                return engine.publish_absence(hash, flight).then_some(None).ok_or(Raced);
            };
            let mode = if new.is_transient { StoreMode::Transient } else { StoreMode::Store };
            let (mut pair, mut attempt) = ((key, new.value.clone()), WriteAttempt::new(hash, mode));
            // Indexed first: either an invalidation finds this lease there, or we see it below.
            engine.index_tags(&new.stamp, flight.id, &mut attempt);
            let is_outdated = stamp_tags(&new.stamp)
                .is_some_and(|tags| engine.tags.invalidated_since(tags, tag_generation));
            while !is_outdated && let Some(found) = leased(*writer, hash, flight) {
                match engine.store(writer, Some(found), pair, &new.stamp, &mut attempt) {
                    Ok(()) => return Ok(Some(new.value)),
                    Err(back) => pair = back,
                }
            }
            engine.drop_after_write(writer, pair);
            Err(Raced)
        })
    }
}

impl<K, V> Drop for UpdateLease<'_, K, V> {
    fn drop(&mut self) {
        self.engine.release(self.hash, &self.flight);
        self.flight.supersede();
    }
}
