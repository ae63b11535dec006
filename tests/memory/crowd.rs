//! Freeing in a process with more threads than share one epoch collector.

use std::sync::{Barrier, mpsc};
use std::thread;

use herdless::Cache;

use crate::support::*;

/// Runs `work` beside `threads` that have read the cache and now sleep.
fn beside_sleepers(cache: &Cache<u32, Value>, threads: usize, work: impl FnOnce()) {
    let (have_read, gates) = (Barrier::new(threads + 1), vec![(); threads]);
    thread::scope(|scope| {
        let sleeper = |()| {
            let (wake, woken) = mpsc::channel::<()>();
            let have_read = &have_read;
            scope.spawn(move || {
                cache.contains_key(&0);
                have_read.wait();
                woken.recv()
            });
            wake
        };
        let _wakers: Vec<_> = gates.into_iter().map(sleeper).collect();
        have_read.wait();
        work();
    });
}

#[test]
fn sleeping_threads_keep_nothing_from_being_freed() {
    let _turn = turn();
    assert_peak("beside 200 sleepers", 151, || {
        let (cache, census) = (Cache::new(100), Census::default());
        beside_sleepers(&cache, 200, || {
            (0..2_000).for_each(|key| cache.insert(key, census.value()));
            until("the evicted values to go", || {
                cache.maintain();
                census.alive() == 100
            });
        });
        census.peak()
    });
}

#[test]
fn a_view_protects_its_value_from_whichever_group_its_thread_is_in() {
    let _turn = turn();
    for sleepers in [0, 8, 70] {
        let (cache, census, gate) = (Cache::new(100), Census::default(), Gate::default());
        cache.insert(0, census.value());
        beside_sleepers(&cache, sleepers, || {
            thread::scope(|scope| {
                let _opener = gate.opener();
                scope.spawn(|| cache.read(&0, |_| gate.pass()));
                until("the reader to pin", || gate.has_caught());
                cache.invalidate(&0);
                (0..10).for_each(|_| cache.maintain());
                assert_eq!(census.alive(), 1);
            });
        });
        // The group that the grace period waited for has no thread any more.
        until("the value to go", || {
            cache.maintain();
            census.alive() == 0
        });
    }
}
