//! Threads that are exiting, and threads that do not last.

use std::cell::RefCell;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use herdless::{Cache, LoadOptions};

use super::assert_sound;
use super::census::{Census, Token};

struct AtExit(Option<Box<dyn FnOnce()>>);

impl Drop for AtExit {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|work| work());
    }
}

thread_local! {
    static FIRST: RefCell<AtExit> = const { RefCell::new(AtExit(None)) };
    static LAST: RefCell<AtExit> = const { RefCell::new(AtExit(None)) };
}

fn use_all_thread_state(cache: &Cache<u32, Token>, census: &Census) {
    (0..300).for_each(|key| cache.insert(key, census.token()));
    assert!(cache.get(&299).is_some() && cache.pin().get(&299).is_some());
    cache.invalidate_all();
    assert!(cache.get_or_load(&1, || Ok::<_, ()>(census.token())).is_ok());
    // Parks behind a lease.
    let (_lease, brief) = (cache.claim(&2), LoadOptions::new().timeout(Duration::from_millis(1)));
    assert!(cache.get_or_load_with(&2, brief, |_| Err(())).is_err());
    cache.maintain();
}

/// Whichever way the platform orders destructors, one of ours runs after the cache's own.
#[test]
fn a_thread_local_destructor_uses_the_cache_and_drops_it() {
    for is_used_before_exit in [true, false] {
        let (census, (report, reports)) = (Census::default(), mpsc::channel());
        let builder = Cache::builder(50).ttl(Duration::from_secs(3600)).jitter(0.1);
        let (cache, in_thread) = (builder.count_hits(true).build().unwrap(), census.clone());
        let exiting = thread::spawn(move || {
            let at_exit = || {
                let (cache, census, report) = (cache.clone(), in_thread.clone(), report.clone());
                AtExit(Some(Box::new(move || {
                    let before = cache.stats().hits;
                    use_all_thread_state(&cache, &census);
                    report.send(cache.stats().hits - before).unwrap();
                })))
            };
            FIRST.set(at_exit());
            if is_used_before_exit {
                use_all_thread_state(&cache, &in_thread);
            }
            LAST.set(at_exit());
        });
        exiting.join().unwrap();
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [2, 2]);
        census.assert_each_dropped_once();
    }
}

#[test]
fn thousands_of_short_lived_threads_strand_nothing() {
    const THREADS: u32 = 3_000;
    const AT_ONCE: u32 = 50;
    let (cache, census) =
        (Cache::builder(10_000).count_hits(true).build().unwrap(), Census::default());
    for _ in 0..THREADS / AT_ONCE {
        thread::scope(|scope| {
            for key in 0..AT_ONCE {
                let (cache, census) = (&cache, &census);
                scope.spawn(move || {
                    cache.insert(key, census.token());
                    assert!(cache.read(&key, |_| ()).is_some());
                });
            }
        });
    }
    assert_eq!(cache.stats().hits, u64::from(THREADS));
    // The upkeep may hold a stripe for a moment.
    let is_collected = (0..1_000_000).any(|_| {
        cache.maintain();
        thread::yield_now();
        census.alive() == AT_ONCE as usize
    });
    assert!(is_collected, "{} values are alive", census.alive());
    assert_sound(&cache);
    drop(cache);
    census.assert_each_dropped_once();
}

#[test]
fn a_listener_drops_the_last_handle() {
    let (census, (hand_over, handle)) = (Census::default(), mpsc::channel());
    let handle = std::sync::Mutex::new(handle);
    let listen = move |_: &u32, _: &Token, _| drop(handle.lock().unwrap().try_recv());
    let cache = Cache::builder(10).removal_listener(listen).build().unwrap();
    cache.insert(1, census.token());
    cache.insert(2, census.token());
    cache.mark_stale(&1);
    let herdless::Claim::Lease(lease) = cache.claim(&1) else { panic!("the key is due") };
    hand_over.send(Box::new(cache) as Box<dyn Send>).unwrap();
    assert!(lease.publish(census.token()));
    // The upkeep thread may be visiting, and is then the one to drop the values.
    assert!((0..1_000_000).inspect(|_| thread::yield_now()).any(|_| census.alive() == 0));
    census.assert_each_dropped_once();
}
