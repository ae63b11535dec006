//! A value and its lease in one item, and what each request makes of it.
//!
//! memcached has no transaction across items, so only a single item lets a store be conditional
//! on a lease, and lets one `delete` both remove a value and supersede its load. The item
//! outlives the lease, so the lease's end is written as the TTL that the item will have left by
//! then. That measures it by the server's clock, whatever the clients' clocks say.

use std::time::Duration;

use crate::remote::envelope::{HEAD_LENGTH, head, is_blank, placeholder};
use crate::remote::stores::built_in::PLACEHOLDER_KEEP;
use crate::remote::transport::{Op, Reply};

/// The server reads a longer TTL as a Unix time.
const MAX_TTL: u32 = 30 * 24 * 60 * 60;
const NOBODY: u128 = 0;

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

    fn leased(self, owner: u128, lease: Duration) -> Self {
        let ttl = self.ttl.max(seconds(lease));
        Self { owner, ttl_at_lease_end: ttl - seconds(lease), ttl, value: self.value }
    }

    fn unleased(value: Vec<u8>, ttl: u32) -> Self {
        Self { value, ttl, ..Self::default() }
    }

    pub fn written(value: &[u8], keep: Duration) -> Self {
        Self::unleased(value.to_vec(), seconds(keep))
    }

    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.owner == NOBODY && self.value.is_empty()
    }

    /// The reply to `op`, and the item that must replace this one for the reply to hold.
    pub fn apply(mut self, op: &Op) -> (Reply, Option<Self>) {
        let is_free_for = |owner| [NOBODY, owner].contains(&self.owner);
        let done = |item| (Reply::Done(true), Some(item));
        match *op {
            Op::Get => (Reply::Value(Some(self.value).filter(|value| !value.is_empty())), None),
            Op::Claim { ref seen, .. }
                if !(self.value.is_empty()
                    || is_blank(&self.value)
                    || head(&self.value) == seen) =>
            {
                (Reply::Value(Some(self.value)), None)
            }
            Op::Claim { owner, lease, .. } if is_free_for(owner) => {
                if self.value.is_empty() || is_blank(&self.value) && self.value.len() != HEAD_LENGTH
                {
                    self.value = placeholder(owner);
                }
                self.ttl = self.ttl.max(seconds(PLACEHOLDER_KEEP));
                let witness = head(&self.value).to_vec();
                (Reply::Won { witness }, Some(self.leased(owner, lease)))
            }
            Op::Acquire { owner, lease } if is_free_for(owner) => done(self.leased(owner, lease)),
            Op::Renew { owner, lease } if self.owner == owner => done(self.leased(owner, lease)),
            Op::Release { owner } if self.owner == owner => {
                let value = if self.value == placeholder(owner) { Vec::new() } else { self.value };
                done(Self::unleased(value, self.ttl))
            }
            Op::Publish { owner, ref value, keep, .. } if self.owner == owner => {
                done(Self::written(value, keep))
            }
            Op::Publish { ref value, keep, ref witness, .. }
                if !witness.is_empty() && head(&self.value) == witness =>
            {
                (Reply::Late, Some(Self::written(value, keep)))
            }
            // Sent twice.
            Op::Publish { ref value, .. } => (Reply::Done(self.value == *value), None),
            Op::Invalidate { .. } => done(Self::default()),
            Op::Write { ref value, keep, .. } => done(Self::written(value, keep)),
            Op::Raise { ref mark, .. } if *self.value >= *mark.as_bytes() => {
                (Reply::Done(true), None)
            }
            Op::Raise { ref mark, .. } => done(Self::written(mark.as_bytes(), Duration::MAX)),
            Op::Claim { .. } | Op::Acquire { .. } | Op::Renew { .. } | Op::Release { .. } => {
                (Reply::Done(false), None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"hlm\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x07\0\0\0\x5eold";

    #[test]
    fn the_stored_form_does_not_change() {
        let item = StoredItem::unleased(b"old".to_vec(), 100).leased(0x107, Duration::from_secs(5));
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
