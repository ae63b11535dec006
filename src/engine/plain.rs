//! `insert` for a cache whose entries need only the time to be stamped. Its
//! usual cases are compiled apart from the general write, and fall back on it.

use super::write::{Attempt, access_after_overwrite, only_postpones};
use super::{Engine, RemovalCause, Writer};
use crate::raw::table::{Candidate, Glance};
use crate::runtime::time::Nanos;
use crate::value::item::Handling;
use crate::value::lifetime::{Plain, Stamp};

impl<K: Eq, V> Engine<K, V> {
    #[inline(always)]
    pub fn insert(&self, hash: u32, key: K, value: V) {
        let Some(plain) = self.plain else { return self.insert_item(hash, key, value.into()) };
        self.table.prefetch_before_pin(hash);
        let now = self.clock.now();
        self.table.write(
            #[inline(always)]
            |writer| {
                let rest = match writer.glance(hash) {
                    Glance::Candidate(likely) => {
                        self.postpone(writer, &likely, (key, value), &plain.stamp(now))
                    }
                    Glance::Absent => self.admit_plain(writer, hash, (key, value), plain, now),
                    Glance::Unsure => Err((key, value)),
                };
                if let Err(pair) = rest {
                    self.put_plain(writer, hash, pair, plain, now);
                }
            },
        );
    }

    /// The usual overwrite: a fresh value gives way to one that ends no sooner,
    /// so neither the budget nor the sweep has to know. Gives back any other.
    #[inline(always)]
    fn postpone<'g>(
        &self,
        writer: Writer<'g, K, V>,
        likely: &Candidate<'g, K, V>,
        pair: (K, V),
        stamp: &Stamp,
    ) -> Result<(), (K, V)> {
        let Some(found) = likely.fresh_to_write() else { return Err(pair) };
        let old = found.entry();
        if !only_postpones(found, stamp) || *old.key() != pair.0 {
            return Err(pair);
        }
        writer.replace(found, pair, stamp, access_after_overwrite(old, likely.era()))?;
        if self.has_listener() {
            self.announce(found.live, RemovalCause::Replaced);
        }
        Ok(())
    }

    /// The usual admission, compiled for an entry of weight 1 with no tail.
    #[inline(never)]
    fn admit_plain(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        pair: (K, V),
        plain: Plain,
        now: Nanos,
    ) -> Result<(), (K, V)> {
        let stamp = plain.stamp(now);
        if !self.can_hold(&stamp) {
            return Err(pair);
        }
        self.admit(writer, None, pair, &stamp, &mut Attempt::new(hash, Handling::Store))
    }

    #[inline(never)]
    fn put_plain(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        pair: (K, V),
        plain: Plain,
        now: Nanos,
    ) {
        let _ = self.put(writer, pair, &plain.stamp(now), Attempt::new(hash, Handling::Store));
    }
}
