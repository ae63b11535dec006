//! The stored forms of a generation and of the tag log. `docs/fleet-format.md` specifies them.
//!
//! A *generation* is a number that a tag or a namespace has until it is invalidated, and never has
//! again. The *tag log* lists a namespace's latest invalidations of tags, for loads that learn
//! their value's tags only when they end.

use sha2::{Digest, Sha256};

use super::envelope::{UnixNanos, unix_now};
use super::lease::random_bits;

/// Version 0.2 reads a generation as the time of an invalidation. One that no invalidation made is
/// below this, which it takes for a time before 2002.
const FIRST_TIME: u64 = 1_000_000_000_000_000_000;
/// The last four digits of an invalidation's generation are random.
const RANDOM_PART: u64 = 10_000;
/// Version 0.2 writes one digit less. It compares as text, so it always replaces a longer one.
const DIGITS: usize = 21;

const LOG_ENTRY: usize = 8;
pub(super) const LOG_BYTES: usize = 256 * LOG_ENTRY;

/// The kind of record that a request creates if it is missing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Generation,
    Log,
}

impl Kind {
    /// A record that no value and no running load has seen.
    pub fn fresh(self) -> Vec<u8> {
        match self {
            Self::Generation => digits(random_bits() % FIRST_TIME),
            Self::Log => random_bits().to_be_bytes().into(),
        }
    }
}

fn digits(number: u64) -> Vec<u8> {
    format!("{number:0DIGITS$}").into()
}

/// The generation that an invalidation puts in the place of `stored`. It is always another one,
/// whatever this host's clock says. The time in it is for values and readers of version 0.2.
pub(super) fn next_generation(stored: &[u8]) -> Vec<u8> {
    let step = unix_now().max(time_of(stored)) / RANDOM_PART + 1;
    digits(step.wrapping_mul(RANDOM_PART).wrapping_add(random_bits() % RANDOM_PART))
}

/// What version 0.2 makes of a generation: values whose load began by then are invalid.
pub(super) fn time_of(generation: &[u8]) -> UnixNanos {
    str::from_utf8(generation).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

/// Whether an invalidation by version 0.2 made it, and so left no entry in the log.
pub(super) fn is_unlogged(generation: &[u8]) -> bool {
    generation.len() != DIGITS
}

/// What stands for a tag in the log.
pub(super) type TagHash = [u8; 3];

pub(super) fn tag_hash(tag: &str) -> TagHash {
    *Sha256::digest(tag).first_chunk().expect("a digest is longer")
}

/// The tag's hash, and random bytes that make the entry a place in the log.
pub(super) fn log_entry(tag: TagHash) -> Vec<u8> {
    [&tag, &random_bits().to_be_bytes()[tag.len()..]].concat()
}

pub(super) fn appended(log: &[u8], tag: TagHash) -> Vec<u8> {
    [&log[log.len().saturating_sub(LOG_BYTES - LOG_ENTRY)..], &log_entry(tag)].concat()
}

/// Whether `tag` was invalidated between two readings of the log. `None` if the later one does not
/// reach back to the earlier.
pub(super) fn was_logged(earlier: &[u8], later: &[u8], tag: TagHash) -> Option<bool> {
    let place = earlier.last_chunk::<LOG_ENTRY>()?;
    let mut entries = later.as_chunks::<LOG_ENTRY>().0.iter();
    entries.find(|entry| *entry == place)?;
    Some(entries.any(|entry| entry.starts_with(&tag)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_from_the_future_is_still_replaced_by_a_later_one() {
        let mut stored = b"09000000000000000000".to_vec();
        assert!(is_unlogged(&stored));
        for _ in 0..100 {
            let next = next_generation(&stored);
            assert!(time_of(&next) > time_of(&stored) && !is_unlogged(&next));
            stored = next;
        }
    }

    #[test]
    fn version_0_2_takes_a_fresh_generation_for_no_invalidation_and_replaces_any() {
        let (fresh, its_own) = (Kind::Generation.fresh(), format!("{:020}", FIRST_TIME));
        assert!(time_of(&fresh) < FIRST_TIME);
        assert!(*fresh < *its_own.as_bytes() && *next_generation(b"") < *its_own.as_bytes());
    }

    #[test]
    fn the_log_answers_only_as_far_back_as_it_reaches() {
        // printf a | sha256sum
        let [a, b] = [tag_hash("a"), tag_hash("b")];
        assert_eq!(a, [0xca, 0x97, 0x81]);
        let earlier = appended(&Kind::Log.fresh(), a);
        assert_eq!(was_logged(&earlier, &earlier, a), Some(false));
        assert_eq!(was_logged(&earlier, &Kind::Log.fresh(), a), None);
        let full = (1..LOG_BYTES / LOG_ENTRY).fold(earlier.clone(), |log, _| appended(&log, b));
        assert_eq!([a, b].map(|tag| was_logged(&earlier, &full, tag)), [Some(false), Some(true)]);
        assert_eq!(was_logged(&earlier, &appended(&full, b), a), None);
    }
}
