//! What concerns a whole process: its threads, `fork`, and being stopped. These need the real
//! clock, and take turns.

#![cfg(target_os = "linux")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use futures::executor::block_on;
use herdless::{Cache, Clock, Item, LoadError, LoadOptions, Loader, MockClock};

const BRIEF: Duration = Duration::from_millis(20);
/// So long that a hit goes by the stored tick alone.
const LONGER: Duration = Duration::from_millis(400);

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let held = (0..60_000).inspect(|_| thread::sleep(Duration::from_millis(1))).any(|_| holds());
    assert!(held, "waited in vain for {what}");
}

struct Child(libc::pid_t);

impl Child {
    fn run(work: impl FnOnce()) -> Self {
        // SAFETY: the other tests are waiting for their turn, and the child ends here.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0);
            if pid == 0 {
                libc::alarm(100);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
            }
            Self(pid)
        }
    }

    /// Its status once it has ended or stopped.
    fn wait(&self) -> i32 {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, libc::WUNTRACED) }, self.0);
        status
    }

    fn assert_succeeds(self) {
        assert_eq!(self.wait(), 0, "the child failed; `--nocapture` shows why");
    }
}

/// Gets the tick going, and waits for it.
fn keep_reading(cache: &Cache<u32, u32>) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(5) {
        cache.insert(0, 0);
        cache.get(&0);
    }
}

fn times_out(cache: &Cache<u32, u32>) -> bool {
    let (_lease, options) = (cache.claim(&9), LoadOptions::new().timeout(BRIEF));
    let call = cache.get_or_load_with_async(&9, options, async |_| Err(()));
    block_on(call) == Err(LoadError::Timeout)
}

#[test]
fn values_expire_in_a_child_and_in_its_child() {
    fn check(inherited: &Cache<u32, u32>) {
        for ttl in [LONGER, BRIEF] {
            inherited.insert_with_ttl(1, 1, ttl);
            until("an inherited cache's value to expire", || inherited.get(&1).is_none());
            let new = Cache::builder(10).ttl(ttl).build().unwrap();
            new.insert(1, 1);
            until("a new cache's value to expire", || new.get(&1).is_none());
        }
    }
    let _turn = turn();
    let cache = Cache::new(10);
    keep_reading(&cache);
    cache.insert_with_ttl(2, 2, LONGER);
    let child = Child::run(|| {
        until("the parent's value to expire", || cache.get(&2).is_none());
        check(&cache);
        Child::run(|| check(&cache)).assert_succeeds();
    });
    child.assert_succeeds();
}

#[test]
fn a_child_has_upkeep_timeouts_and_background_loads() {
    let _turn = turn();
    let loader = Loader::blocking(|key: &u32, _| Ok::<_, ()>(Item::new(*key)));
    let (loading, cache) = (Cache::builder(10).build_loading(loader).unwrap(), Cache::new(10));
    let (values, value) = (Cache::builder(10).ttl(BRIEF).build().unwrap(), Arc::new(()));
    assert!(times_out(&cache) && loading.get(&1) == Ok(1));
    // The loader's thread must have left the cache.
    until("the load to end", || loading.cache().stats().loads_in_flight == 0);
    thread::sleep(BRIEF);
    let child = Child::run(|| {
        values.insert(1, value.clone());
        until("the upkeep", || Arc::strong_count(&value) == 1);
        assert!(times_out(&cache));
        assert_eq!(loading.get(&2), Ok(2));
    });
    child.assert_succeeds();
    assert!(times_out(&cache));
}

#[test]
fn a_fork_waits_for_an_upkeep_in_progress() {
    let _turn = turn();
    let (has_begun, is_first) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
    let in_listener = has_begun.clone();
    let builder = Cache::builder(10).ttl(BRIEF).removal_listener(move |_, _, _| {
        if is_first.swap(false, Ordering::Relaxed) {
            in_listener.wait();
            thread::sleep(BRIEF);
        }
    });
    let cache = builder.build().unwrap();
    cache.insert(1, 1);
    has_begun.wait();
    let child = Child::run(move || {
        // Each of these waits for an upkeep in progress.
        cache.maintain();
        drop(cache);
    });
    child.assert_succeeds();
}

#[test]
fn the_first_read_after_a_stop_misses() {
    type Hits = fn(&Cache<u32, u32>) -> bool;
    let reads: [Hits; 5] = [
        |cache| cache.get(&1).is_some(),
        |cache| cache.contains_key(&1),
        |cache| cache.iter().any(|(key, _)| key == 1),
        |cache| cache.get_or_load(&1, || Ok::<_, ()>(2)) == Ok(1),
        |cache| block_on(cache.get_or_load_async(&1, async || Err(()))) == Ok(1),
    ];
    let _turn = turn();
    for hits in reads.repeat(3) {
        let child = Child::run(|| {
            let cache = Cache::builder(10).ttl(BRIEF).build().unwrap();
            keep_reading(&cache);
            cache.insert(1, 1);
            // SAFETY: no memory is involved.
            unsafe { libc::raise(libc::SIGSTOP) };
            assert!(!hits(&cache));
        });
        assert!(libc::WIFSTOPPED(child.wait()));
        thread::sleep(2 * BRIEF);
        // SAFETY: no memory is involved.
        unsafe { libc::kill(child.0, libc::SIGCONT) };
        child.assert_succeeds();
    }
}

#[test]
fn ten_caches_that_expire_at_once_need_four_threads_at_most() {
    fn threads() -> usize {
        let names = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = names.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        names.filter(|name| name.starts_with("herdless")).count()
    }
    let _turn = turn();
    let child = Child::run(|| {
        let clock = MockClock::new();
        let build = || Cache::builder(30_000).ttl(BRIEF).clock(clock.clone()).build().unwrap();
        let caches = [(); 10].map(|()| build());
        caches.iter().for_each(|cache| (0..30_000).for_each(|key| cache.insert(key, key)));
        let _ticking = Clock::coarse();
        clock.advance(BRIEF);
        let mut most = 0;
        until("every value to go", || {
            most = most.max(threads());
            caches.iter().all(Cache::is_empty)
        });
        assert!((3..=4).contains(&most), "{most} threads");
    });
    child.assert_succeeds();
}
