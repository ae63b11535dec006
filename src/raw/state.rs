//! The state word: one atomic in each entry that decides every race on its key.
//!
//! 1. The word changes only by compare-and-swap, through the transitions below.
//! 2. `Replaced` and `Removed` are terminal, and no transition leads to `Fresh`.
//! 3. `Loading` and `Stale` name a record that is stored in the word once and
//!    freed only after a grace period, so a word never repeats under a caller.
//!
//! A fresh word is its deadline and every other word is negative, so a hit is
//! one signed comparison. This module sees addresses as plain numbers.

use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::time::Nanos;

const NOT_FRESH: u64 = 1 << 63;
const KIND_SHIFT: u32 = 61;
const PAYLOAD: u64 = (1 << KIND_SHIFT) - 1;
/// Records are aligned to 8, so an address fits the payload whole.
const ALIGN_SHIFT: u32 = 3;

/// What a word says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Nobody has claimed or marked the value. Before `until` a hit checks nothing more.
    Fresh { until: Nanos },
    /// Marked, or left by a load that did not publish. Nobody holds a lease.
    Stale { history: usize },
    /// The holder of this flight has the lease.
    Loading { flight: usize },
    /// The key lives on in another entry.
    Replaced { successor: usize },
    /// The key left the cache.
    Removed,
}

/// A snapshot of a state word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(u64);

impl Word {
    #[inline]
    pub fn new(phase: Phase) -> Self {
        let tagged = |kind: u64, address: usize| {
            debug_assert_eq!(address % (1 << ALIGN_SHIFT), 0);
            NOT_FRESH | kind << KIND_SHIFT | address as u64 >> ALIGN_SHIFT
        };
        Self(match phase {
            // The mask keeps any deadline from reading as an address.
            Phase::Fresh { until } => until & !NOT_FRESH,
            Phase::Stale { history } => tagged(0, history),
            Phase::Loading { flight } => tagged(1, flight),
            Phase::Replaced { successor } => tagged(2, successor),
            Phase::Removed => tagged(3, 0),
        })
    }

    #[inline]
    pub fn phase(self) -> Phase {
        if self.0 & NOT_FRESH == 0 {
            return Phase::Fresh { until: self.0 };
        }
        let address = ((self.0 & PAYLOAD) << ALIGN_SHIFT) as usize;
        match self.0 >> KIND_SHIFT & 3 {
            0 => Phase::Stale { history: address },
            1 => Phase::Loading { flight: address },
            2 => Phase::Replaced { successor: address },
            _ => Phase::Removed,
        }
    }

    /// True only of a `Fresh` word, whatever `now` is.
    #[inline]
    pub fn is_fresh_at(self, now: Nanos) -> bool {
        ((now & !NOT_FRESH) as i64) < self.0 as i64
    }

    #[inline]
    pub fn is_terminal(self) -> bool {
        self.0 >= NOT_FRESH | 2 << KIND_SHIFT
    }
}

/// Another thread changed the word first; look again.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Raced;

pub(crate) struct StateWord(AtomicU64);

impl StateWord {
    #[inline]
    pub fn new(word: Word) -> Self {
        Self(AtomicU64::new(word.0))
    }

    #[inline]
    pub fn load(&self) -> Word {
        // Acquire: pairs with `swap`, so the record or successor named is whole.
        Word(self.0.load(Ordering::Acquire))
    }

    /// Claim, or take over: `flight` becomes the only valid lease.
    pub fn claim(&self, seen: Word, flight: usize) -> Result<(), Raced> {
        self.swap(seen, Phase::Loading { flight })
    }

    /// Fail, drop a lease, or mark stale: the value stays and no lease is valid.
    pub fn rest(&self, seen: Word, history: usize) -> Result<(), Raced> {
        self.swap(seen, Phase::Stale { history })
    }

    /// Publish or overwrite. This one step checks the lease, fences any other
    /// and makes the new value visible.
    #[inline]
    pub fn replace(&self, seen: Word, successor: usize) -> Result<(), Raced> {
        self.swap(seen, Phase::Replaced { successor })
    }

    /// Invalidate, evict or expire.
    #[inline]
    pub fn remove(&self, seen: Word) -> Result<(), Raced> {
        self.swap(seen, Phase::Removed)
    }

    #[inline]
    fn swap(&self, seen: Word, next: Phase) -> Result<(), Raced> {
        debug_assert!(!seen.is_terminal());
        // Release publishes the record or successor. `seen` was already
        // acquired, and a loser loads the word again.
        self.0
            .compare_exchange(seen.0, Word::new(next).0, Ordering::Release, Ordering::Relaxed)
            .map(drop)
            .map_err(|_| Raced)
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    const HIGH: usize = usize::MAX - 7;
    const LIVE: [Phase; 3] = [
        Phase::Fresh { until: i64::MAX as u64 },
        Phase::Stale { history: HIGH },
        Phase::Loading { flight: HIGH },
    ];
    const TERMINAL: [Phase; 2] = [Phase::Replaced { successor: HIGH }, Phase::Removed];

    #[test]
    fn every_phase_survives_encoding() {
        for phase in LIVE.into_iter().chain(TERMINAL) {
            assert_eq!(Word::new(phase).phase(), phase);
            assert_eq!(Word::new(phase).is_terminal(), TERMINAL.contains(&phase));
        }
    }

    #[test]
    fn only_a_fresh_word_before_its_deadline_is_a_hit() {
        let word = Word::new(Phase::Fresh { until: 10 });
        assert!(word.is_fresh_at(9) && !word.is_fresh_at(10));
        for phase in LIVE[1..].iter().chain(&TERMINAL) {
            for now in [0, 1 << 63, u64::MAX] {
                assert!(!Word::new(*phase).is_fresh_at(now));
            }
        }
    }

    #[test]
    fn each_transition_wins_once_from_each_live_phase() {
        type Transition = fn(&StateWord, Word) -> Result<(), Raced>;
        let transitions: [(Transition, Phase); 4] = [
            (|s, w| s.claim(w, 8), Phase::Loading { flight: 8 }),
            (|s, w| s.rest(w, 8), Phase::Stale { history: 8 }),
            (|s, w| s.replace(w, 8), Phase::Replaced { successor: 8 }),
            (|s, w| s.remove(w), Phase::Removed),
        ];
        for start in LIVE.map(Word::new) {
            for (winner, end) in transitions {
                let state = StateWord::new(start);
                assert_eq!(winner(&state, start), Ok(()));
                for (loser, _) in transitions {
                    assert_eq!(loser(&state, start), Err(Raced));
                }
                assert_eq!(state.load().phase(), end);
            }
        }
    }
}
