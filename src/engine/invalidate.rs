//! Removing values and marking them. Each step also supersedes the key's running load: its
//! result is not stored, and only the callers already waiting receive it. A load that has not
//! begun will see the change for itself, and is left alone where the entry can stay as it is.

use equivalent::Equivalent;

use super::{Engine, RemovalCause, Writer, find};
use crate::raw::entry::{Live, State};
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
        self.remove_key(hash, key, |live| !self.is_gone(live)).unwrap_or(false)
    }

    /// Removes the key if its value `matches`. A load that has no old value is left alone.
    pub fn invalidate_if<Q>(&self, hash: u32, key: &Q, matches: impl FnMut(&V) -> bool) -> bool
    where
        Q: Equivalent<K> + ?Sized,
    {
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
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, key)?;
                if self.invalidate_found(writer, found).is_ok() {
                    return Some(removed(found.live()));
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
        let History { life, retries } = self.history(found.live());
        let marked = match mark {
            Mark::Stale => History { life: life.map(|life| life.marked_stale()), retries },
            Mark::Due => History { life: life.map(|life| life.marked_due()), retries: None },
        };
        if let State::Loading(flight) = found.state() {
            if marked.life == life && flight.spare() {
                return Ok(());
            }
            if mark == Mark::Stale {
                flight.keep_backoff();
            }
        }
        self.make_stale_or_remove(writer, found, marked)
    }

    /// For copies that may have missed a shared tier's invalidations, chosen by their hash.
    #[allow(dead_code)]
    pub fn mark_stale_where(&self, mut is_chosen: impl FnMut(u32) -> bool) {
        self.for_each(|writer, found| match is_chosen(found.entry().hash()) {
            true => self.mark_found(writer, found, Mark::Stale),
            false => Ok(()),
        });
    }

    pub fn invalidate_all(&self) {
        self.for_each(|writer, found| self.invalidate_found(writer, found));
    }

    /// Invalidates the keys that `matches`, and leaves the loads of the others alone.
    pub fn invalidate_keys_if(&self, mut matches: impl FnMut(&K) -> bool) {
        self.for_each_matching(
            |key, _| matches(key),
            |writer, found, matched| {
                if matched { self.invalidate_found(writer, found) } else { Ok(()) }
            },
        );
    }

    /// Removes the entries that `keep` rejects, and supersedes every running load, since what
    /// it will bring cannot be asked about yet.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        let is_rejected = |key: &K, value: Option<&V>| value.is_some_and(|value| !keep(key, value));
        self.for_each_matching(is_rejected, |writer, found, is_rejected| match found.state() {
            _ if is_rejected => self.invalidate_found(writer, found),
            State::Loading(flight) if !flight.spare() => {
                flight.keep_backoff();
                self.make_stale_or_remove(writer, found, flight.history.clone())
            }
            _ => Ok(()),
        });
    }

    fn invalidate_found<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
    ) -> Result<(), Raced> {
        match found.state() {
            State::Loading(flight) if found.is_placeholder() && flight.spare() => Ok(()),
            _ => self.discard(writer, found, RemovalCause::Invalidated),
        }
    }

    /// Removes exactly what was `found`, and charges it. With a `cause`, tells the listener.
    pub(super) fn discard<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: impl Into<Option<RemovalCause>>,
    ) -> Result<(), Raced> {
        let stopped = self.before_superseding(found);
        writer.remove(found)?;
        if !found.is_placeholder() {
            self.charge_pins(Some(found.entry()), None);
            self.budget.charge(-i64::from(found.entry().weight()), -1);
            if let Some(cause) = cause.into() {
                self.announce_removal(writer, found, cause);
            }
        }
        stopped.inspect(|flight| flight.supersede());
        Ok(())
    }

    /// Leaves the key with `history` and no valid lease, or removes it if there
    /// is nothing to remember.
    pub(super) fn make_stale_or_remove<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        history: History,
    ) -> Result<(), Raced> {
        if let History { life: None, retries: None } = history {
            return self.discard(writer, found, RemovalCause::Invalidated);
        }
        let stopped = self.before_superseding(found);
        writer.make_stale(found, history)?;
        // A sweep passes over a key that is loading, so have it look again.
        if let Some(found) = found.again() {
            writer.ends_sooner(found.entry().hash(), self.end_of(found.live()));
        }
        stopped.inspect(|flight| flight.supersede());
        Ok(())
    }
}
