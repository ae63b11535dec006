//! Judges the history of one key.

use std::collections::{HashMap, HashSet};

use crate::history::{Event, History, State, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eviction {
    Never,
    /// A value may vanish at any moment, and its refreshes with it.
    AnyTime,
}

/// Searches for one order of all events that keeps to real time and to [`State::after`].
/// The error is each thread's next event at the furthest point that any order reached.
pub fn linearize(history: &History, eviction: Eviction) -> Result<(), Vec<Event>> {
    let upcoming = |done: &[usize]| -> Vec<(usize, Event)> {
        let next = |thread: usize| Some((thread, *history[thread].get(done[thread])?));
        (0..history.len()).filter_map(next).collect()
    };
    let mut furthest = vec![0; history.len()];
    let (mut to_try, mut tried) = (vec![(furthest.clone(), State::default())], HashSet::new());
    while let Some((done, state)) = to_try.pop() {
        if !tried.insert((done.clone(), state.clone())) {
            continue;
        }
        let mut events = upcoming(&done);
        // Last on the stack, and so tried first, is the event that ended first.
        events.sort_by_key(|(_, event)| std::cmp::Reverse(event.end));
        let Some(&(_, first_to_end)) = events.last() else { return Ok(()) };
        let drifts = state.drifts(eviction == Eviction::AnyTime);
        to_try.extend(drifts.into_iter().map(|state| (done.clone(), state)));
        for (thread, event) in events {
            if let Some(next) = state.after(event.step).filter(|_| event.start < first_to_end.end) {
                let mut done = done.clone();
                done[thread] += 1;
                to_try.push((done, next));
            }
        }
        if done.iter().sum::<usize>() > furthest.iter().sum() {
            furthest = done;
        }
    }
    Err(upcoming(&furthest).into_iter().map(|(_, event)| event).collect())
}

/// Finds a claim, a write that began after it, and a call that began after that write
/// returned and still saw the claim's load.
pub fn load_that_outlived_a_write(history: &History) -> Option<[Event; 3]> {
    let events = || history.iter().flatten().copied();
    let writes: Vec<_> = events().filter(|event| event.step.outdates()).collect();
    let superseded_claims: HashMap<_, _> = events()
        .filter_map(|claim| {
            let Step::Claim { lease, .. } = claim.step else { return None };
            let later = writes.iter().filter(|write| write.start > claim.end);
            Some((lease, (claim, *later.min_by_key(|write| write.end)?)))
        })
        .collect();
    events().find_map(|call| {
        let (claim, write) = *superseded_claims.get(&call.step.seen()?)?;
        (call.start > write.end).then_some([claim, write, call])
    })
}

mod tests {
    use super::*;
    use crate::history::Step::*;

    /// Each event on a thread of its own.
    fn history(events: &[(u64, u64, Step)]) -> History {
        events.iter().map(|&(start, end, step)| vec![Event { start, end, step }]).collect()
    }

    /// Whether the history passes without eviction, and whether it does with it.
    fn passes(events: &[(u64, u64, Step)]) -> [bool; 2] {
        [Eviction::Never, Eviction::AnyTime].map(|rule| linearize(&history(events), rule).is_ok())
    }

    const CLAIM: Step = Claim { lease: 7, previous: None };

    #[test]
    fn an_old_value_passes_only_while_its_overwrite_is_under_way() {
        let with_read_at =
            |start| [(0, 1, Insert(1)), (2, 5, Insert(2)), (start, 7, Read(Some(1)))];
        assert_eq!(passes(&with_read_at(4)), [true; 2]);
        assert_eq!(passes(&with_read_at(6)), [false; 2]);
    }

    #[test]
    fn two_readers_may_not_see_a_write_and_then_its_past() {
        let flicker =
            [(0, 1, Insert(1)), (2, 9, Insert(2)), (3, 4, Read(Some(2))), (5, 6, Read(Some(1)))];
        assert_eq!(passes(&flicker), [false; 2]);
    }

    #[test]
    fn eviction_excuses_a_loss_but_not_a_return() {
        let events = [(0, 1, Insert(1)), (2, 3, Read(None)), (4, 5, Read(Some(1)))];
        assert_eq!(passes(&events[..2]), [false, true]);
        assert_eq!(passes(&events), [false; 2]);
    }

    #[test]
    fn a_lost_update_is_rejected() {
        let swap = |new| Swap { old: Some(1), new: Some(new) };
        assert_eq!(passes(&[(0, 1, Insert(1)), (2, 4, swap(2)), (3, 5, swap(3))]), [false; 2]);
    }

    #[test]
    fn a_second_lease_is_rejected() {
        let second = Claim { lease: 8, previous: None };
        assert_eq!(passes(&[(0, 2, CLAIM), (1, 3, second)]), [false; 2]);
    }

    #[test]
    fn an_earlier_result_may_not_replace_a_later_one() {
        let (mark, later) = (MarkStale { had_value: false }, Claim { lease: 8, previous: None });
        let both_stored = |[first, second]: [_; 2]| {
            let stored = |lease| Publish { lease, stored: Some(true) };
            [
                (0, 1, CLAIM),
                (2, 3, mark),
                (4, 5, later),
                (6, 7, stored(first)),
                (8, 9, stored(second)),
            ]
        };
        assert_eq!(passes(&both_stored([7, 8])), [true; 2]);
        assert_eq!(passes(&both_stored([8, 7])), [false; 2]);
    }

    #[test]
    fn a_load_that_survives_an_invalidation_is_rejected_by_both_checks() {
        let with_clear_until = |end| {
            let publish = Publish { lease: 7, stored: None };
            [(0, 1, CLAIM), (2, end, Clear), (4, 5, publish), (6, 7, Read(Some(7)))]
        };
        for (end, is_good) in [(3, false), (8, true)] {
            assert_eq!(passes(&with_clear_until(end)), [is_good; 2]);
            assert_eq!(
                load_that_outlived_a_write(&history(&with_clear_until(end))).is_none(),
                is_good
            );
        }
    }
}
