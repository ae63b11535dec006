//! `insert` for a cache whose entries need only the time to be stamped. Its
//! usual cases are compiled apart from the general write, and fall back on it.

use super::write::{WriteAttempt, access_after_overwrite};
use super::{Engine, RemovalCause, Writer, find};
use crate::policy::Access;
use crate::raw::entry::Content;
use crate::raw::lock::LockMode;
use crate::raw::table::{PlainEntry, QuickLookup};
use crate::runtime::time::Nanos;
use crate::value::item::StoreMode;
use crate::value::lifetime::Plain;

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
                let rest = match writer.find_plain(hash) {
                    QuickLookup::Candidate(old) => {
                        self.overwrite_plain(writer, hash, (&old, (key, value)), plain, now)
                    }
                    QuickLookup::Unsure if is_present(writer, hash, &key) => Err((key, value)),
                    _ => self.admit_plain(writer, hash, (key, value), plain, now),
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
        hash: u32,
        (old, pair): (&PlainEntry<'g, K, V>, (K, V)),
        plain: &Plain,
        now: Nanos,
    ) -> Result<(), (K, V)> {
        let (until, gone_at) = plain.deadlines(now, hash);
        if !old.is_fresh_at(now) || *old.entry().key() != pair.0 {
            std::hint::cold_path();
            return Err(pair);
        }
        old.replace(pair, until, access_after_overwrite(old.entry(), self.era()))?;
        if old.is_fresh_at(until) {
            writer.ends_sooner(hash, gone_at);
        }
        if self.has_listener() {
            self.announce_removal(writer, old.found(), RemovalCause::Replaced);
        }
        Ok(())
    }

    /// The usual admission, compiled for an entry of weight 1 with no tail.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn admit_plain(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        pair: (K, V),
        plain: &Plain,
        now: Nanos,
    ) -> Result<(), (K, V)> {
        let (until, gone_at) = plain.deadlines(now, hash);
        if self.budget.capacity() == 0 {
            std::hint::cold_path();
            return Err(pair);
        }
        let Ok(vacancy) = writer.vacancy(hash, &pair.0, LockMode::Wait) else { return Err(pair) };
        let (content, access) = (Content::Plain(pair.1, until), Access::new(self.era()).0);
        let added = vacancy.ranked(self.policy.rank(None)).fill(pair.0, content, access, gone_at);
        self.add_plain_to_policy(writer, added, now);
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

#[cold]
#[inline(never)]
fn is_present<K: Eq, V>(writer: Writer<'_, K, V>, hash: u32, key: &K) -> bool {
    find(*writer, hash, key).is_some()
}
