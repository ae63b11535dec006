//! A value and its lease in one item, and what each request makes of it.
//!
//! memcached has no transaction across items, so only a single item lets a store be conditional
//! on a lease, and lets one `delete` both remove a value and supersede its load. The item
//! outlives the lease, so the lease's end is written as the TTL that the item will have left by
//! then. That measures it by the server's clock, whatever the clients' clocks say.

use std::time::Duration;

use crate::remote::envelope::{HEAD_LENGTH, head, is_blank, placeholder};
use crate::remote::records;
use crate::remote::stores::built_in::PLACEHOLDER_KEEP;
use crate::remote::transport::{Claim, Found, Incarnation, Op, Reply};

/// The server reads a longer TTL as a Unix time.
const MAX_TTL: u32 = 30 * 24 * 60 * 60;
const NOBODY: u128 = 0;
/// memcached has no snapshots and no replicas, so it never goes back to older data.
const INCARNATION: Option<Incarnation> = Some(0);
/// Extending a record's life takes a write, so it is done only when that gains this much.
const LEAST_EXTENSION: u32 = 30 * 60;

/// Whole seconds that last at least `duration`: the server's clock may tick at once.
fn seconds(duration: Duration) -> u32 {
    let seconds = duration.as_nanos().div_ceil(1_000_000_000) + 1;
    seconds.min(MAX_TTL.into()) as u32
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct StoredItem {
    /// `NOBODY` once the lease has run out.
    owner: u128,
    /// The lease ends when `ttl` has fallen to this.
    ttl_at_lease_end: u32,
    pub ttl: u32,
    /// Empty if there is none.
    value: Vec<u8>,
}

impl StoredItem {
    const MAGIC: &[u8] = b"hlm\x01";

    /// `None` for an item of another format, which is then overwritten like a missing one.
    pub fn parse(bytes: &[u8], ttl: u32) -> Option<Self> {
        let ttl = ttl.clamp(1, MAX_TTL);
        let (owner, rest) = bytes.strip_prefix(Self::MAGIC)?.split_first_chunk()?;
        let (lease_end, value) = rest.split_first_chunk()?;
        let (owner, ttl_at_lease_end) =
            (u128::from_be_bytes(*owner), u32::from_be_bytes(*lease_end));
        Some(Self {
            owner: if ttl > ttl_at_lease_end { owner } else { NOBODY },
            ttl_at_lease_end,
            ttl,
            value: value.to_vec(),
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let (owner, lease_end) = (self.owner.to_be_bytes(), self.ttl_at_lease_end.to_be_bytes());
        [Self::MAGIC, &owner, &lease_end, &self.value].concat()
    }

    fn lease_to(&mut self, owner: u128, seconds: u32) {
        self.ttl = self.ttl.max(seconds);
        (self.owner, self.ttl_at_lease_end) = (owner, self.ttl - seconds);
    }

    fn unleased(value: Vec<u8>, ttl: u32) -> Self {
        Self { value, ttl, ..Self::default() }
    }

    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.owner == NOBODY && self.value.is_empty()
    }

    fn found(&self) -> Reply {
        let bytes = (!self.value.is_empty()).then(|| self.value.clone());
        Reply::Value(Found { bytes, incarnation: INCARNATION })
    }

    fn is_free_for(&self, owner: u128) -> bool {
        [NOBODY, owner].contains(&self.owner)
    }

    /// Carries out `op`. Gives the reply, and whether the item must be stored for it to hold.
    pub fn apply(&mut self, op: &Op) -> (Reply, bool) {
        let written = |value, keep| Self::unleased(value, seconds(keep));
        match *op {
            Op::Get => return (self.found(), false),
            Op::Claim(ref claim) => return self.claim(claim),
            Op::Seize { owner, lease } => {
                self.lease_to(owner, seconds(lease));
                return (Reply::of_claim(true, INCARNATION), true);
            }
            Op::Ensure { kind, keep, extends } => {
                let is_missing = self.value.is_empty();
                let is_due = is_missing || extends && self.ttl + LEAST_EXTENSION < seconds(keep);
                if is_due {
                    *self =
                        written(if is_missing { kind.fresh() } else { self.value.clone() }, keep);
                }
                return (self.found(), is_due);
            }
            Op::Acquire { owner, lease } if self.is_free_for(owner) => {
                self.lease_to(owner, seconds(lease));
            }
            Op::Renew { owner, lease } if self.owner == owner => {
                self.lease_to(owner, seconds(lease));
            }
            Op::Release { owner } if self.owner == owner => {
                (self.owner, self.ttl_at_lease_end) = (NOBODY, 0);
                if self.value == placeholder(owner) {
                    self.value.clear();
                }
            }
            Op::Publish { owner, ref value, keep, .. }
            | Op::Write { owner, ref value, keep, .. }
                if self.owner == owner =>
            {
                *self = written(value.clone(), keep);
            }
            Op::Publish { ref value, keep, ref witness, .. }
                if !witness.is_empty() && head(&self.value) == witness =>
            {
                // Whoever has the lease now began later, and keeps it.
                let (holder, left) = (self.owner, self.ttl.saturating_sub(self.ttl_at_lease_end));
                *self = written(value.clone(), keep);
                if holder != NOBODY {
                    self.lease_to(holder, left);
                }
                return (Reply::Late, true);
            }
            // Sent twice.
            Op::Publish { ref value, .. } | Op::Write { ref value, .. } => {
                return (Reply::Done(self.value == *value), false);
            }
            Op::Invalidate { .. } => *self = Self::default(),
            Op::Advance { keep } => *self = written(records::next_generation(&self.value), keep),
            Op::Log { tag, keep } if !self.value.is_empty() => {
                *self = written(records::appended(&self.value, tag), keep);
            }
            Op::Log { .. } | Op::Announce { .. } => return (Reply::Done(true), false),
            Op::Acquire { .. } | Op::Renew { .. } | Op::Release { .. } => {
                return (Reply::Done(false), false);
            }
        }
        (Reply::Done(true), true)
    }

    fn claim(&mut self, &Claim { owner, lease, ref seen, oust }: &Claim) -> (Reply, bool) {
        let has_value = !self.value.is_empty() && !is_blank(&self.value);
        if has_value && head(&self.value) != seen {
            return (self.found(), false);
        }
        if !self.is_free_for(owner) && oust != Some(self.owner) {
            return (Reply::Busy { holder: Some(self.owner) }, false);
        }
        if !has_value && self.value.len() != HEAD_LENGTH {
            self.value = placeholder(owner);
        }
        self.ttl = self.ttl.max(seconds(PLACEHOLDER_KEEP));
        self.lease_to(owner, seconds(lease));
        (Reply::Won { witness: head(&self.value).to_vec(), incarnation: INCARNATION }, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"hlm\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x07\0\0\0\x5eold";

    #[test]
    fn the_stored_form_does_not_change() {
        let mut item = StoredItem::unleased(b"old".to_vec(), 100);
        item.apply(&Op::Acquire { owner: 0x107, lease: Duration::from_secs(5) });
        assert_eq!(item.to_bytes(), STORED);
        assert_eq!(StoredItem::parse(STORED, 100), Some(item));
    }

    #[test]
    fn a_lease_ends_by_the_items_ttl() {
        assert_eq!(StoredItem::parse(STORED, 95).unwrap().owner, 0x107);
        assert_eq!(StoredItem::parse(STORED, 94).unwrap().owner, NOBODY);
    }

    #[test]
    fn ttls_round_up_and_never_become_unix_times() {
        assert_eq!(seconds(Duration::from_nanos(1)), 2);
        assert_eq!(seconds(Duration::from_millis(1001)), 3);
        assert_eq!(seconds(Duration::from_hours(30 * 24)), MAX_TTL);
        assert_eq!(seconds(Duration::MAX), MAX_TTL);
    }
}
