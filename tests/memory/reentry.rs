//! Listeners and destructors that write to their own cache.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use herdless::RemovalCause;

use crate::support::*;

type Cache = herdless::Cache<u32, Value>;

const CHAIN: u32 = 5_000;

/// Each step is run by a removal that the step before it caused.
#[derive(Default)]
struct Chain {
    caches: OnceLock<Vec<Cache>>,
    census: Census,
    steps: AtomicU32,
    deepest: AtomicU32,
}

impl Chain {
    fn step(chain: &Weak<Self>, write: impl Fn(&Arc<Self>, &[Cache], u32)) {
        thread_local! {
            static DEPTH: Cell<u32> = const { Cell::new(0) };
        }
        let Some(chain) = chain.upgrade() else { return };
        if let Ok(step) = chain.steps.try_update(SeqCst, SeqCst, |n| (n < CHAIN).then_some(n + 1)) {
            DEPTH.set(DEPTH.get() + 1);
            chain.deepest.fetch_max(DEPTH.get(), SeqCst);
            write(&chain, chain.caches.get().unwrap(), step);
            DEPTH.set(DEPTH.get() - 1);
        }
    }

    /// Full caches of 100, whose listeners all call `write`.
    fn run_listeners(caches: u32, write: fn(&Arc<Self>, &[Cache], u32)) -> Arc<Self> {
        let chain = Arc::new(Self::default());
        let cache = |_| {
            let weak = Arc::downgrade(&chain);
            let builder =
                Cache::builder(100).removal_listener(move |_, _, _| Self::step(&weak, write));
            let cache = builder.build().unwrap();
            (0..100).for_each(|key| cache.insert(key, chain.census.value()));
            cache
        };
        chain.caches.get_or_init(|| (0..caches).map(cache).collect())[0]
            .insert(100, chain.census.value());
        assert_eq!(chain.steps.load(SeqCst), CHAIN, "the chain ends within the first call");
        chain
    }
}

#[test]
fn a_listener_that_evicts_or_overwrites_takes_one_frame_and_bounded_memory() {
    let _turn = turn();
    type Write = fn(&Arc<Chain>, &[Cache], u32);
    let writes: [Write; 3] = [
        |chain, caches, step| caches[0].insert(1_000 + step, chain.census.value()),
        |chain, caches, _| caches[0].insert(100, chain.census.value()),
        |chain, caches, step| {
            caches[0].get_or_load(&(1_000 + step), || Ok::<_, ()>(chain.census.value())).unwrap();
        },
    ];
    for write in writes {
        assert_peak("a listener's chain", 152, || {
            let chain = Chain::run_listeners(1, write);
            assert_eq!(chain.deepest.load(SeqCst), 1);
            chain.census.peak()
        });
    }
}

#[test]
fn a_listener_that_evicts_two_for_one_takes_one_frame() {
    let _turn = turn();
    let chain = Chain::run_listeners(1, |chain, caches, step| {
        (0..2).for_each(|half| caches[0].insert(1_000 + 2 * step + half, chain.census.value()));
    });
    assert_eq!(chain.deepest.load(SeqCst), 1);
}

#[test]
fn two_caches_that_evict_into_each_other_take_one_frame_each() {
    let _turn = turn();
    let chain = Chain::run_listeners(2, |chain, caches, step| {
        caches[(step as usize + 1) % 2].insert(1_000 + step, chain.census.value());
    });
    assert_eq!(chain.deepest.load(SeqCst), 2);
}

#[test]
fn a_destructor_that_inserts_takes_one_frame() {
    fn insert(chain: &Arc<Chain>, caches: &[Cache], key: u32) {
        let weak = Arc::downgrade(chain);
        caches[0].insert(key, chain.census.value_that_runs(move || Chain::step(&weak, insert)));
    }
    let _turn = turn();
    let chain = Arc::new(Chain::default());
    let caches = chain.caches.get_or_init(|| vec![Cache::new(4)]);
    for key in CHAIN.. {
        insert(&chain, caches, key);
        if chain.steps.load(SeqCst) == CHAIN {
            break;
        }
    }
    assert_eq!(chain.deepest.load(SeqCst), 1);
}

#[test]
fn what_a_listener_removes_is_reported_after_it_and_in_order() {
    let itself = Arc::new(OnceLock::<herdless::Cache<u32, u32>>::new());
    let (weak, log) = (Arc::downgrade(&itself), Arc::new(Mutex::new(Vec::new())));
    let heard = log.clone();
    let listen = move |key: &u32, _: &u32, _| {
        if *key == 0 {
            (1..4).for_each(|key| _ = weak.upgrade().unwrap().get().unwrap().invalidate(&key));
        }
        heard.lock().unwrap().push(*key);
    };
    let cache = herdless::Cache::builder(10).removal_listener(listen).build().unwrap();
    let cache = itself.get_or_init(|| cache);
    (0..4).for_each(|key| cache.insert(key, key));
    cache.invalidate(&0);
    assert_eq!(*log.lock().unwrap(), [0, 1, 2, 3]);
}

#[test]
fn a_removal_is_reported_though_its_call_then_panics() {
    struct Unclonable;
    impl Clone for Unclonable {
        fn clone(&self) -> Self {
            resume_unwind(Box::new("a panic that the test asked for"))
        }
    }
    let (tell, heard) = std::sync::mpsc::channel();
    let listen = move |key: &u32, _: &Unclonable, cause| _ = tell.send((*key, cause));
    let cache = herdless::Cache::builder(10).removal_listener(listen).build().unwrap();
    cache.insert(1, Unclonable);
    assert!(catch_unwind(AssertUnwindSafe(|| cache.remove(&1))).is_err());
    assert!(heard.try_iter().eq([(1, RemovalCause::Invalidated)]));
}

/// A load's record is retired while the load runs, and only then gets a copy for its waiter.
#[test]
fn a_record_that_is_kept_for_reuse_holds_no_value() {
    let (cache, census) = (herdless::Cache::new(10), Census::default());
    let churn = || (0..5).for_each(|_| cache.insert(1, Census::default().value()));
    let herdless::Claim::Lease(lease) = cache.claim(&0) else { panic!("the key is new") };
    let herdless::Claim::Wait(waiter) = cache.claim(&0) else { panic!("the key is loading") };
    cache.mark_stale(&0);
    churn();
    lease.publish(census.value());
    drop(waiter);
    cache.invalidate(&0);
    churn();
    assert_eq!(census.alive(), 0);
}
