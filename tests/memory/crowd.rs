//! Freeing in a process with more threads than a cache has slots.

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
fn a_reader_protects_its_value_whichever_slot_it_has() {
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
        until("the value to go", || {
            cache.maintain();
            census.alive() == 0
        });
    }
}

/// There are far more of them than there are slots at first.
#[test]
fn readers_that_are_all_pinned_at_once_each_protect_their_value() {
    const READERS: u32 = 300;
    let (cache, census) = (Cache::new(1_000), Census::default());
    thread::scope(|scope| {
        let (cache, gates) = (&cache, (0..READERS).map(|_| Gate::default()));
        let mut readers = Vec::new();
        for (key, gate) in (0..).zip(gates) {
            cache.insert(key, census.value());
            let (opener, passed) = (gate.opener(), gate.clone());
            let reader = scope.spawn(move || match key % 2 {
                0 => drop(cache.read(&key, |_| passed.pass())),
                _ => (cache.pin(), passed.pass()).1,
            });
            until("the reader to pin", || gate.has_caught());
            cache.invalidate(&key);
            readers.push((opener, reader));
        }
        for (left, (opener, reader)) in (1..=READERS as usize).rev().zip(readers) {
            cache.maintain();
            assert!(census.alive() >= left);
            drop(opener);
            reader.join().unwrap();
        }
    });
    cache.maintain();
    assert_eq!(census.alive(), 0);
}

#[test]
fn one_thread_may_hold_any_number_of_views() {
    let (cache, census) = (Cache::new(10), Census::default());
    cache.insert(0, census.value());
    let mut views: Vec<_> = (0..2_000).map(|_| cache.pin()).collect();
    cache.invalidate(&0);
    views.drain(..1_999);
    cache.maintain();
    assert_eq!(census.alive(), 1);
    drop(views);
    cache.maintain();
    assert_eq!(census.alive(), 0);
}
