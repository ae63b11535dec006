//! The small shared structures, each by itself.

use herdless_shim::sync::{AtomicU64, Ordering};
use herdless_shim::{as_thread, exit_thread, race};

use crate::Model;
use crate::backlog::Backlog;
use crate::counters::{Count, Counters, thread_number};
use crate::lazy_array::LazyArray;
use crate::striped::Striped;

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("lazy array: create | create", [()], || created(0)),
        Model::showing("lazy array: create | create, in the second block", [()], || created(32)),
        Model::showing("striped: add | add", [1, 2], adders),
        Model::showing("striped: add | visit", [false, true], visitor),
        Model::showing("counters: two new threads", [[0, 1], [1, 0]], newcomers),
        Model::showing("counters: count, exit | a new thread", [0, 1], successor),
        Model::showing("counters: count | total", [0, 1], totalled),
        Model::showing("backlog: two waiting writers", [[true, false], [false, true]], turns),
        Model::showing("backlog: seal, free | seal, free", [()], totals),
    ]
}

/// Both threads get the one element, and use it only after its creation.
fn created(index: usize) -> Option<()> {
    let array = LazyArray::<AtomicU64>::default();
    race(2, |_| array.get(index).fetch_add(1, Ordering::Relaxed))?;
    assert!(array.iter().map(|element| element.load(Ordering::Relaxed)).eq([2]));
    Some(())
}

fn stripes(striped: &Striped<Vec<usize>>) -> Vec<Vec<usize>> {
    let mut stripes = Vec::new();
    striped.for_each(|stripe| stripes.push(stripe.clone()));
    stripes
}

/// Returns how many stripes they took.
fn adders() -> Option<usize> {
    let striped = Striped::<Vec<usize>>::default();
    race(2, |thread| striped.with_any(|stripe| stripe.push(thread)))?;
    let stripes = stripes(&striped);
    assert_eq!(stripes.concat().len(), 2, "an addition was lost");
    Some(stripes.len())
}

/// A visit finds what was there before it. Returns whether it found the addition too.
fn visitor() -> Option<bool> {
    let striped = Striped::<Vec<usize>>::default();
    striped.with_any(|stripe| stripe.push(0));
    let seen = race(2, |thread| {
        if thread == 0 {
            return stripes(&striped).concat();
        }
        striped.with_any(|stripe| stripe.push(1));
        Vec::new()
    })?;
    assert!(seen[0].contains(&0));
    assert_eq!(stripes(&striped).concat(), [0, 1]);
    Some(seen[0].contains(&1))
}

fn count(counters: &Counters) -> usize {
    counters.bump(Count::Hits);
    thread_number()
}

/// Returns the threads' numbers.
fn newcomers() -> Option<[usize; 2]> {
    let counters = Counters::default();
    // The shim does not order the making of a static, so that comes before the race.
    as_thread(2, || (count(&counters), exit_thread()));
    let numbers = race(2, |_| count(&counters))?;
    assert_eq!(counters.total(Count::Hits), 3, "a count was lost");
    numbers.try_into().ok()
}

/// Returns the new thread's number. With the old one's number it goes on from its counts.
fn successor() -> Option<usize> {
    let counters = Counters::default();
    as_thread(0, || count(&counters));
    let numbers = race(2, |thread| {
        let number = count(&counters);
        if thread == 0 {
            exit_thread();
        }
        number
    })?;
    assert_eq!(counters.total(Count::Hits), 3, "a count was lost");
    Some(numbers[1])
}

/// A total may be taken while a thread makes its row.
fn totalled() -> Option<u64> {
    let counters = Counters::default();
    let totals = race(2, |thread| {
        if thread == 1 {
            count(&counters);
        }
        counters.total(Count::Hits)
    })?;
    assert_eq!(totals[1], 1);
    Some(totals[0])
}

/// Returns which of them is to try to free.
fn turns() -> Option<[bool; 2]> {
    let backlog = Backlog::new();
    race(2, |_| backlog.takes_turn(&mut 0))?.try_into().ok()
}

/// Once everything is freed, a backlog that was given up on counts against the limit again.
fn totals() -> Option<()> {
    let backlog = Backlog::new();
    backlog.set_capacity::<String, String>(0);
    backlog.give_up();
    race(2, |_| {
        backlog.add_sealed(1);
        backlog.add_freed(1);
    })?;
    assert_eq!((backlog.sealed(), backlog.freed()), (2, 2));
    backlog.add_sealed(10);
    assert!(backlog.excess(backlog.sealed()) > 0, "writers would never wait again");
    Some(())
}
