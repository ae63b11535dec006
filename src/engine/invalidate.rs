//! Removing values and marking them. Each step also fences the key's load: its
//! result is not stored, and only the callers already waiting receive it.

use equivalent::Equivalent;

use super::{Engine, RemovalCause, Writer, find};
use crate::raw::entry::{EntryRef, Live, State};
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::value::flight::History;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    /// No longer fresh, but served while one caller reloads.
    Stale,
    /// Reloaded by the next loading call, whatever its backoff.
    Due,
}

impl<K, V> Engine<K, V> {
    /// Removes the key. True if it had a value that could still be served.
    pub fn invalidate<Q>(&self, hash: u32, key: &Q) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.remove_where(hash, key, |_| true, |live| !self.is_gone(live)).unwrap_or(false)
    }

    /// Removes the key if its value `matches`. A load that has no old value is left alone.
    pub fn invalidate_if<Q>(&self, hash: u32, key: &Q, mut matches: impl FnMut(&V) -> bool) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        let matches = |live: Live<'_, K, V>| live.value().filter(|value| matches(value)).is_some();
        self.remove_where(hash, key, matches, |live| !self.is_gone(live)).unwrap_or(false)
    }

    /// Removes the key, and returns its value if that was fresh.
    pub fn remove<Q>(&self, hash: u32, key: &Q) -> Option<V>
    where
        Q: Equivalent<K> + ?Sized,
        V: Clone,
    {
        self.remove_where(hash, key, |_| true, |live| self.fresh_value(live).cloned())?
    }

    fn remove_where<Q, R>(
        &self,
        hash: u32,
        key: &Q,
        mut matches: impl FnMut(Live<'_, K, V>) -> bool,
        removed: impl FnOnce(Live<'_, K, V>) -> R,
    ) -> Option<R>
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, key).filter(|found| matches(found.live))?;
                if self.discard(writer, found, RemovalCause::Invalidated).is_ok() {
                    return Some(removed(found.live));
                }
            }
        })
    }

    /// True if the key has a value that can still be served.
    pub fn mark<Q>(&self, hash: u32, key: &Q, mark: Mark) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.table.write(|writer| {
            while let Some(found) = find(*writer, hash, key) {
                if self.mark_found(writer, found, mark).is_ok() {
                    return !self.is_gone(found.live);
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
        let History { life, failure, .. } = self.history(found.live);
        let (life, failure) = match mark {
            Mark::Stale => (life.map(|life| life.marked_stale()), failure),
            Mark::Due => (life.map(|life| life.marked_due()), None),
        };
        self.rest(writer, found, History { life, failure, overrun: None })
    }

    /// For copies that may have missed a fleet's invalidations.
    #[allow(dead_code)]
    pub fn mark_all_stale(&self) {
        self.for_each(|writer, found| self.mark_found(writer, found, Mark::Stale));
    }

    pub fn invalidate_all(&self) {
        self.for_each(|writer, found| self.discard(writer, found, RemovalCause::Invalidated));
    }

    /// Removes the entries that `reject` names, and fences every other load,
    /// since what it will bring cannot be asked about yet.
    pub fn invalidate_where(&self, mut reject: impl FnMut(EntryRef<'_, K, V>, &V) -> bool) {
        self.for_each(|writer, found| {
            if found.value().is_some_and(|value| reject(found.entry(), value)) {
                return self.discard(writer, found, RemovalCause::Invalidated);
            }
            match found.state() {
                State::Loading(flight) => self.rest(writer, found, flight.history.clone()),
                _ => Ok(()),
            }
        });
    }

    pub fn invalidate_tag(&self, tag: &str) {
        self.invalidate_where(|entry, _| {
            let tags = entry.extras().and_then(|extras| extras.tags.as_deref());
            tags.is_some_and(|tags| tags.iter().any(|own| **own == *tag))
        });
    }

    /// Removes exactly what was `found`, books it and tells the listener.
    pub(super) fn discard<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: RemovalCause,
    ) -> Result<(), Raced> {
        writer.remove(found)?;
        if !found.is_placeholder() {
            self.budget.book(-i64::from(found.entry().weight()), -1);
            self.free_heavy_soon(writer, found.entry());
            self.announce(found.live, cause);
        }
        Ok(())
    }

    /// Leaves the key with `history` and no valid lease, or removes it if there
    /// is nothing to remember.
    pub(super) fn rest<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        history: History,
    ) -> Result<(), Raced> {
        if let History { life: None, failure: None, overrun: None } = history {
            return writer.remove(found);
        }
        writer.rest(found, history)?;
        // A sweep passes over a key that is loading, so have it look again.
        if let Some(found) = found.again() {
            writer.ends_sooner(found.entry().hash(), self.end_of(found.live));
        }
        Ok(())
    }
}
