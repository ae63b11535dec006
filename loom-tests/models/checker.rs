//! Small races whose outcomes are known, which show that the shim loses none.

use std::collections::BTreeSet;

use herdless_shim::race;
use herdless_shim::sync::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use herdless_shim::sync::{AtomicU64, Mutex, fence};

use crate::Model;
use crate::orders::interleavings;

pub fn models() -> Vec<Model> {
    let any = || [[0, 0], [0, 1], [1, 0], [1, 1]].map(Vec::from).into_iter();
    let all_but = |outcome: [u64; 2]| any().filter(move |seen| *seen != outcome);
    vec![
        Model::showing("checker: relaxed message", any(), || message(Relaxed, Relaxed)),
        Model::showing("checker: released message", all_but([1, 0]), || message(Release, Acquire)),
        Model::showing("checker: store buffers", any(), || store_buffers(false)),
        Model::showing("checker: fenced store buffers", all_but([0, 0]), || store_buffers(true)),
        Model::showing("checker: load, then CAS", [[0, 1], [1, 0], [1, 1]].map(Vec::from), cas),
        Model::showing("checker: try_lock", [vec![0, 0], vec![0, 1]], try_lock),
        Model::showing("checker: every order of 3 x 2 additions", orders(), additions),
        Model::showing("checker: every order of 3 x 2 locks", orders(), locks),
        Model::showing("checker: 2 x 2 additions, 1 preemption", few_orders(), few).bounded(1),
    ]
}

fn message(send: Ordering, receive: Ordering) -> Option<Vec<u64>> {
    let (flag, data) = (AtomicU64::new(0), AtomicU64::new(0));
    let seen = race(2, |thread| {
        if thread == 0 {
            return vec![flag.load(receive), data.load(Relaxed)];
        }
        data.store(1, Relaxed);
        flag.store(1, send);
        Vec::new()
    });
    seen.map(|seen| seen.concat())
}

fn store_buffers(is_fenced: bool) -> Option<Vec<u64>> {
    let words = [AtomicU64::new(0), AtomicU64::new(0)];
    race(2, |thread| {
        words[thread].store(1, Release);
        if is_fenced {
            fence(SeqCst);
        }
        words[1 - thread].load(Acquire)
    })
}

fn cas() -> Option<Vec<u64>> {
    let word = AtomicU64::new(0);
    race(2, |_| {
        let seen = word.load(Relaxed);
        word.compare_exchange(seen, seen + 1, Relaxed, Relaxed).is_ok().into()
    })
}

fn try_lock() -> Option<Vec<u64>> {
    let lock = Mutex::new(0);
    race(2, |thread| if thread == 0 { *lock.lock() } else { lock.try_lock().is_some().into() })
}

/// For each order, the place in it of each thread's first and second step.
fn orders() -> BTreeSet<Vec<u64>> {
    let places = |order: Vec<(usize, usize)>| {
        let mut places: Vec<u64> = (0..6).collect();
        places.sort_by_key(|&place| order[place as usize]);
        places
    };
    interleavings(&[2, 2, 2]).into_iter().map(places).collect()
}

fn additions() -> Option<Vec<u64>> {
    count_twice(3)
}

fn locks() -> Option<Vec<u64>> {
    let count = Mutex::new(0);
    let next = |()| {
        let mut count = count.lock();
        *count += 1;
        *count - 1
    };
    race(3, |_| [(); 2].map(next)).map(|seen| seen.concat())
}

/// Strict alternation would take two preemptions.
fn few_orders() -> [Vec<u64>; 4] {
    [[0, 1, 2, 3], [2, 3, 0, 1], [0, 3, 1, 2], [1, 2, 0, 3]].map(Vec::from)
}

fn few() -> Option<Vec<u64>> {
    count_twice(2)
}

fn count_twice(threads: usize) -> Option<Vec<u64>> {
    let count = AtomicU64::new(0);
    race(threads, |_| [(); 2].map(|()| count.fetch_add(1, Relaxed))).map(|seen| seen.concat())
}
