//! The state word: one atomic in each entry that decides every race on its key.
//!
//! 1. The word changes only by compare-and-swap, through the transitions below.
//! 2. `Replaced` and `Removed` are terminal. Only a placeholder's first value leads
//!    to `Fresh`, so an entry is in that phase once at most.
//! 3. `Loading` and `Stale` name a record that is stored in the word once and
//!    freed only after a grace period, so a word never repeats under a caller.
//!
//! The word also says whether the entry is a placeholder, which has no value yet.
//!
//! A fresh word is its deadline and every other word is negative, so a hit is
//! one signed comparison. This module sees addresses as plain numbers.

use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::time::Nanos;

const NOT_FRESH: u64 = 1 << 63;
const TERMINAL: u64 = 1 << 62;
const PLACEHOLDER: u64 = 1 << 61;
const PAYLOAD: u64 = PLACEHOLDER - 1;
/// Entries are aligned to 8, so an address fits the payload whole.
const ALIGN_SHIFT: u32 = 3;
/// Records are aligned to 16, which leaves this bit of their address to tell them apart.
const LOADING: usize = 8;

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
    /// The word of an entry that has a value.
    #[inline(always)]
    pub fn new(phase: Phase) -> Self {
        let payload = |address: usize| {
            debug_assert_eq!(address % (1 << ALIGN_SHIFT), 0);
            NOT_FRESH | address as u64 >> ALIGN_SHIFT
        };
        Self(match phase {
            // The mask keeps any deadline from reading as an address.
            Phase::Fresh { until } => until & !NOT_FRESH,
            Phase::Stale { history } => payload(history),
            Phase::Loading { flight } => payload(flight | LOADING),
            Phase::Replaced { successor } => TERMINAL | payload(successor),
            Phase::Removed => TERMINAL | payload(0),
        })
    }

    /// The first word of an entry that has no value.
    #[inline(always)]
    pub fn placeholder(flight: usize) -> Self {
        Self(Self::new(Phase::Loading { flight }).0 | PLACEHOLDER)
    }

    #[inline(always)]
    pub fn phase(self) -> Phase {
        if self.0 & NOT_FRESH == 0 {
            return Phase::Fresh { until: self.0 };
        }
        match (self.is_terminal(), ((self.0 & PAYLOAD) << ALIGN_SHIFT) as usize) {
            (true, 0) => Phase::Removed,
            (true, successor) => Phase::Replaced { successor },
            (false, history) if history & LOADING == 0 => Phase::Stale { history },
            (false, flight) => Phase::Loading { flight: flight & !LOADING },
        }
    }

    #[inline(always)]
    pub fn is_placeholder(self) -> bool {
        self.0 & (NOT_FRESH | PLACEHOLDER) == NOT_FRESH | PLACEHOLDER
    }

    /// True only of a `Fresh` word, whatever `now` is.
    #[inline]
    pub fn is_fresh_at(self, now: Nanos) -> bool {
        ((now & !NOT_FRESH) as i64) < self.0 as i64
    }

    #[inline]
    pub fn is_terminal(self) -> bool {
        self.0 >= NOT_FRESH | TERMINAL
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

    /// A placeholder's first value, which has been written into the entry itself.
    #[inline]
    pub fn fill(&self, seen: Word, until: Nanos) -> Result<(), Raced> {
        debug_assert!(seen.is_placeholder());
        self.exchange(seen, Word::new(Phase::Fresh { until }))
    }

    /// A placeholder stays one.
    #[inline]
    fn swap(&self, seen: Word, next: Phase) -> Result<(), Raced> {
        let placeholder = if seen.is_placeholder() { PLACEHOLDER } else { 0 };
        self.exchange(seen, Word(Word::new(next).0 | placeholder))
    }

    #[inline]
    fn exchange(&self, seen: Word, next: Word) -> Result<(), Raced> {
        debug_assert!(!seen.is_terminal());
        // Release publishes the record, successor or value. `seen` was already
        // acquired, and a loser loads the word again.
        self.0
            .compare_exchange(seen.0, next.0, Ordering::Release, Ordering::Relaxed)
            .map(drop)
            .map_err(|_| Raced)
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    const HIGH: usize = usize::MAX - 15;
    const LIVE: [Phase; 3] = [
        Phase::Fresh { until: i64::MAX as u64 },
        Phase::Stale { history: HIGH },
        Phase::Loading { flight: HIGH },
    ];
    const FINAL: [Phase; 2] = [Phase::Replaced { successor: HIGH }, Phase::Removed];

    #[test]
    fn every_phase_survives_encoding() {
        for phase in LIVE.into_iter().chain(FINAL) {
            assert_eq!(Word::new(phase).phase(), phase);
            assert_eq!(Word::new(phase).is_terminal(), FINAL.contains(&phase));
        }
    }

    #[test]
    fn a_placeholder_stays_one_until_it_is_filled() {
        let state = StateWord::new(Word::placeholder(HIGH));
        assert_eq!(state.load().phase(), Phase::Loading { flight: HIGH });
        state.rest(state.load(), 16).unwrap();
        assert!(state.load().is_placeholder());
        state.fill(state.load(), i64::MAX as u64).unwrap();
        assert!(!state.load().is_placeholder());
        state.remove(state.load()).unwrap();
        assert!(!state.load().is_placeholder());
    }

    #[test]
    fn only_a_fresh_word_before_its_deadline_is_a_hit() {
        let word = Word::new(Phase::Fresh { until: 10 });
        assert!(word.is_fresh_at(9) && !word.is_fresh_at(10));
        for phase in LIVE[1..].iter().chain(&FINAL) {
            for now in [0, 1 << 63, u64::MAX] {
                assert!(!Word::new(*phase).is_fresh_at(now));
            }
        }
    }

    #[test]
    fn each_transition_wins_once_from_each_live_phase() {
        type Transition = fn(&StateWord, Word) -> Result<(), Raced>;
        let transitions: [(Transition, Phase); 4] = [
            (|s, w| s.claim(w, 16), Phase::Loading { flight: 16 }),
            (|s, w| s.rest(w, 16), Phase::Stale { history: 16 }),
            (|s, w| s.replace(w, 16), Phase::Replaced { successor: 16 }),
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
