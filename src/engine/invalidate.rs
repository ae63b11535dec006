//! Removing values and marking them. The key's running loads share the value's fate: their results
//! are not stored, or are stored with the mark. A load that has not begun will see the change for
//! itself, and is left alone where the entry can stay.

use equivalent::Equivalent;

use super::leased::dismiss_stopped;
use super::scan::Keys;
use super::{Engine, RemovalCause, Writer, find};
use crate::raw::entry::Live;
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::value::history::{Load, Mark};

/// How often `invalidate_keys_if` comes back for stragglers before the round that costs other
/// keys' loads their results.
const GENTLE_ROUNDS: usize = 4;

impl<K, V> Engine<K, V> {
    /// Removes the key. True if it had a value that could still be served.
    pub fn invalidate<Q>(&self, hash: u32, key: &Q) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.remove_key(hash, key, |live| !self.is_gone(live)).unwrap_or(false)
    }

    /// Shows `visit` the key of the entry that an invalidation would remove.
    #[cold]
    pub fn with_stored_key<Q>(&self, hash: u32, key: &Q, visit: impl FnOnce(&K)) -> Option<()>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = self.table.pin();
        find(self.table.read(&pin), hash, key).map(|found| visit(found.entry().key()))
    }

    /// Removes the key if its value `matches`. A load that has no old value is left alone.
    pub fn invalidate_if<Q>(&self, hash: u32, key: &Q, matches: impl FnMut(&V) -> bool) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.restores.before_key_change(hash);
        self.change_if(hash, key, matches, |writer, found| {
            self.invalidate_found(writer, found).map(|()| !self.is_gone(found.live()))
        })
        .unwrap_or(false)
    }

    /// Removes the key, and returns its value if that was fresh.
    pub fn remove<Q>(&self, hash: u32, key: &Q) -> Option<V>
    where
        Q: Equivalent<K> + ?Sized,
        V: Clone,
    {
        self.remove_key(hash, key, |live| self.fresh_value(live).cloned())?
    }

    fn remove_key<Q, R>(
        &self,
        hash: u32,
        key: &Q,
        removed: impl FnOnce(Live<'_, K, V>) -> R,
    ) -> Option<R>
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.restores.before_key_change(hash);
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, key)?;
                if self.invalidate_found(writer, found).is_ok() {
                    return Some(removed(found.live()));
                }
            }
        })
    }

    pub fn mark_stale<Q: Equivalent<K> + ?Sized>(&self, hash: u32, key: &Q) -> bool {
        self.mark(hash, key, Mark::Stale(self.clock.now()))
    }

    /// True if the key has a value that can still be served.
    pub fn mark<Q>(&self, hash: u32, key: &Q, mark: Mark) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.restores.before_key_change(hash);
        self.table.write(|writer| {
            while let Some(found) = find(*writer, hash, key) {
                if self.mark_found(writer, found, mark).is_ok() {
                    return !self.is_gone(found.live());
                }
            }
            false
        })
    }

    fn mark_found<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        mark: Mark,
    ) -> Result<(), Raced> {
        let history = self.history(found.live());
        let marked = |load: &Load<V>| match load.flight.spare() {
            true => load.clone(),
            false => Load { mark: load.mark.and(mark), ..load.clone() },
        };
        let mut next = history.with_loads(history.loads.iter().map(marked));
        next.life = next.life.map(|life| mark.apply(life));
        match mark {
            Mark::Due => next.retries = None,
            Mark::Stale(_) => next = next.without_finding(),
            Mark::None | Mark::Void => {}
        }
        self.rewrite(writer, found, next)
    }

    /// For copies that may have missed a shared tier's invalidations, chosen by their hash.
    #[allow(dead_code)]
    pub fn mark_stale_where(&self, mut is_chosen: impl FnMut(u32) -> bool) {
        let mark = Mark::Stale(self.clock.now());
        self.for_each(Keys::All, |writer, found| match is_chosen(found.entry().hash()) {
            true => self.mark_found(writer, found, mark),
            false => Ok(()),
        });
    }

    pub fn invalidate_all(&self) {
        self.with_stragglers(0, |keys| {
            self.for_each(keys, |writer, found| self.invalidate_found(writer, found));
            false
        });
    }

    /// Invalidates the keys that `matches`, and leaves the loads of the others alone.
    pub fn invalidate_keys_if(&self, mut matches: impl FnMut(&K) -> bool) {
        self.with_stragglers(GENTLE_ROUNDS, |keys| {
            let mut has_matched = false;
            let has_found_all = self.for_each_matching(
                keys,
                |key, _| matches(key).then(|| has_matched = true).is_some(),
                |writer, found, matched| {
                    if matched { self.invalidate_found(writer, found) } else { Ok(()) }
                },
            );
            has_found_all && !has_matched
        });
    }

    /// Removes the entries that `keep` rejects, and voids every running load, since what it will
    /// bring cannot be asked about yet.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.with_stragglers(0, |keys| {
            self.for_each_matching(
                keys,
                |key, value| value.is_some_and(|value| !keep(key, value)),
                |writer, found, is_rejected| match is_rejected {
                    true => self.invalidate_found(writer, found),
                    false if found.live().is_loading() => {
                        self.mark_found(writer, found, Mark::Void)
                    }
                    false => Ok(()),
                },
            );
            false
        });
    }

    /// Has `visit` go through all keys, and then through those whose loads began meanwhile. It
    /// returns true if it is sure that the invalidation covered none of the keys.
    fn with_stragglers(&self, gentle_rounds: usize, mut visit: impl FnMut(Keys<'_>) -> bool) {
        self.restores.before_any_change();
        let watch = self.stragglers.watch();
        visit(Keys::All);
        for round in 0..=gentle_rounds {
            let hashes = watch.next_round(round == gentle_rounds);
            if hashes.is_empty() || visit(Keys::WithHashes(&hashes)) {
                break;
            }
        }
    }

    fn invalidate_found<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
    ) -> Result<(), Raced> {
        if found.is_placeholder() {
            let history = self.history(found.live());
            if let Some(queued) = history.loads.last().filter(|last| last.flight.spare()) {
                let next = history.with_loads([queued.clone()]).without_finding();
                return self.rewrite(writer, found, next);
            }
        }
        self.discard(writer, found, RemovalCause::Invalidated)
    }

    /// Removes exactly what was `found`, and charges it. With a `cause`, tells the listener.
    pub(super) fn discard<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: impl Into<Option<RemovalCause>>,
    ) -> Result<(), Raced> {
        self.remove_entry(writer, found, cause.into()).map(|()| dismiss_stopped(found))
    }

    /// As `discard`, for a caller that has an answer for the waiters of the key's loads.
    pub(super) fn remove_entry<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: Option<RemovalCause>,
    ) -> Result<(), Raced> {
        self.before_overtaking(found, None);
        self.restores.before_removal(found.entry().hash());
        writer.remove(found)?;
        if !found.is_placeholder() {
            self.charge_pins(Some(found.entry()), None);
            self.budget.charge(-i64::from(found.entry().weight()), -1);
            if let Some(cause) = cause {
                self.announce_removal(writer, found, cause);
            }
        }
        Ok(())
    }
}
