//! `insert` for a cache whose entries need only the time to be stamped. Its
//! usual cases are compiled apart from the general write, and fall back on it.

use super::write::{WriteAttempt, access_after_overwrite};
use super::{Engine, RemovalCause, Writer};
use crate::policy::Access;
use crate::raw::entry::Content;
use crate::raw::lock::LockMode;
use crate::raw::table::{Candidate, QuickLookup};
use crate::runtime::time::Nanos;
use crate::value::item::StoreMode;
use crate::value::lifetime::{Plain, Stamp};

impl<K: Eq, V> Engine<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn insert(&self, hash: u32, key: K, value: V) {
        let (Some(plain), true) = (&self.plain, self.is_always_plain) else {
            return self.insert_item(hash, key, value.into());
        };
        let now = self.clock.now();
        self.table.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |writer| {
                let rest = match writer.quick_lookup_to_write(hash) {
                    QuickLookup::Candidate(likely) => {
                        self.overwrite_plain(writer, &likely, (key, value), &plain.stamp(now, hash))
                    }
                    QuickLookup::Absent => self.admit_plain(writer, hash, (key, value), plain, now),
                    QuickLookup::Unsure => Err((key, value)),
                };
                if let Err(pair) = rest {
                    self.put_plain(writer, hash, pair, plain, now);
                }
            },
        );
    }

    /// The usual overwrite: one plain, fresh value gives way to another, so the budget does
    /// not have to know. Gives back any other.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn overwrite_plain<'g>(
        &self,
        writer: Writer<'g, K, V>,
        likely: &Candidate<'g, K, V>,
        pair: (K, V),
        stamp: &Stamp,
    ) -> Result<(), (K, V)> {
        let Some(found) = likely.fresh_to_write() else { return Err(pair) };
        let old = found.entry();
        let word = found.live().word();
        if !word.is_fresh_at(stamp.born)
            || old.has_tail()
            || *old.key() != pair.0
            || stamp.gone_at <= stamp.born
        {
            return Err(pair);
        }
        writer.replace(found, pair, stamp, access_after_overwrite(old, self.era()), None)?;
        if word.is_fresh_at(stamp.until) {
            writer.ends_sooner(old.hash(), stamp.gone_at);
        }
        if self.has_listener() {
            self.announce_removal(writer, found, RemovalCause::Replaced);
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
        plain: &Plain,
        now: Nanos,
    ) -> Result<(), (K, V)> {
        let stamp = plain.stamp(now, hash);
        if !self.can_hold(&stamp) {
            std::hint::cold_path();
            return Err(pair);
        }
        let Ok(vacancy) = writer.vacancy(hash, &pair.0, LockMode::Wait) else { return Err(pair) };
        let (content, access) = (Content::Value(pair.1, &stamp), Access::new(self.era()).0);
        let entry =
            vacancy.ranked(self.policy.rank(None)).fill(pair.0, content, access, stamp.gone_at);
        self.add_to_policy(writer, self.turn(), entry, (1, now));
        Ok(())
    }

    #[inline(never)]
    fn put_plain(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        pair: (K, V),
        plain: &Plain,
        now: Nanos,
    ) {
        let _ = self.put(
            writer,
            pair,
            &plain.stamp(now, hash),
            WriteAttempt::new(hash, StoreMode::Store),
        );
    }
}
