//! Records what racing threads see, and has the checker judge each key.

use std::hash::{Hash, Hasher};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures::executor::block_on;
use herdless::{Cache, Claim, LoadError, LoadOptions, MockClock, Previous, Source, Update};

use crate::checker::{Eviction, linearize, load_that_outlived_a_write};
use crate::history::{Event, History, Id, Step};

const THREADS: u64 = 4;
const KEYS: u64 = 3;
const CALLS: u64 = 1_000;

#[derive(Clone, Copy, Eq)]
struct Key {
    number: u64,
    hash: u64,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.hash.hash(hasher);
    }
}

/// The cache compares keys between reading a state word and changing it. Yielding there makes
/// races common even on one core.
impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        if fastrand::u8(..) < 4 {
            thread::yield_now();
        }
        self.number == other.number
    }
}

/// On the heap, so that a sanitizer sees a value that is used after its drop.
type Value = Box<Id>;

struct Round {
    cache: Cache<Key, Value>,
    hashes: u64,
    ticks: AtomicU64,
}

impl Round {
    fn tick(&self) -> u64 {
        // SeqCst: a call that ends before another starts happens before it.
        self.ticks.fetch_add(1, Ordering::SeqCst)
    }

    fn key(&self, number: u64) -> Key {
        Key { number, hash: number % self.hashes }
    }
}

struct Caller<'r> {
    round: &'r Round,
    rng: Rng,
    /// By key.
    events: [Vec<Event>; KEYS as usize],
}

impl Caller<'_> {
    fn record(&mut self, key: Key, start: u64, step: Step) {
        self.events[key.number as usize].push(Event { start, end: self.round.tick(), step });
    }

    /// `id` is new, for whatever the call stores.
    fn call(&mut self, id: Id) {
        let (round, cache) = (self.round, &self.round.cache);
        let (key, start) = (round.key(self.rng.u64(..KEYS)), round.tick());
        let unbox = |value: Value| *value;
        let step = match self.rng.u8(..100) {
            0..10 => Step::Read(cache.get(&key).map(unbox)),
            10..15 => Step::Read(cache.pin().get(&key).map(|value| **value)),
            15..18 => Step::Read(cache.get_many([&key]).remove(0).map(unbox)),
            18..28 => {
                cache.insert(key, id.into());
                Step::Insert(id)
            }
            28..31 if cache.try_insert(key, id.into()).is_ok() => Step::Insert(id),
            28..35 => match cache.insert_if_absent(key, id.into()) {
                None => Step::Swap { old: None, new: Some(id) },
                Some(present) => Step::Read(Some(*present)),
            },
            35..42 => {
                let mut old = None;
                cache.update(key, |current| {
                    old = current.map(|value| **value);
                    Update::Set(id.into())
                });
                Step::Swap { old, new: Some(id) }
            }
            42..46 => Step::Swap { old: cache.remove(&key).map(unbox), new: None },
            46..51 => Step::Invalidate { had_value: cache.invalidate(&key) },
            51..54 => {
                let removed = cache.invalidate_if(&key, |value| value.is_multiple_of(2));
                Step::InvalidateIfEven { removed }
            }
            54..60 => Step::MarkStale { had_value: cache.mark_stale(&key) },
            60..70 => return self.claim(key, start, id),
            70..85 => return self.load(key, start, id),
            // Other keys make the table grow, and the cache evict.
            85..99 => return cache.insert(round.key(KEYS + id), id.into()),
            _ if self.rng.u8(..4) > 0 => return cache.maintain(),
            _ => {
                cache.invalidate_all();
                let (end, steps) =
                    (round.tick(), [Step::Clearing(true), Step::Clear, Step::Clearing(false)]);
                let events = steps.map(|step| Event { start, end, step });
                return self.events.iter_mut().for_each(|own| own.extend(events));
            }
        };
        self.record(key, start, step);
    }

    fn claim(&mut self, key: Key, start: u64, id: Id) {
        let lease = match self.round.cache.claim(&key) {
            Claim::Lease(lease) => lease,
            Claim::Fresh(value) => return self.record(key, start, Step::Read(Some(*value))),
            Claim::Stale(value) => return self.record(key, start, Step::ReadStale(*value)),
            Claim::Wait(waiter) => {
                let step = waiter.wait().map_or(Step::Wait, |value| Step::Join(*value));
                return self.record(key, start, step);
            }
        };
        let start = self.lead(key, start, id, lease.previous());
        let step = if self.rng.u8(..4) > 0 {
            Step::Publish { lease: id, stored: Some(lease.publish(Box::new(id))) }
        } else {
            drop(lease);
            Step::Release(id)
        };
        self.record(key, start, step);
    }

    /// Records a claim, and returns the time at which its load is done.
    fn lead(&mut self, key: Key, start: u64, lease: Id, old: Option<&Previous<Value>>) -> u64 {
        self.record(key, start, Step::Claim { lease, previous: old.map(|old| **old.value()) });
        self.record(key, start, Step::Begin(lease));
        if self.rng.u8(..8) == 0 {
            thread::yield_now();
        }
        self.round.tick()
    }

    fn load(&mut self, key: Key, start: u64, id: Id) {
        let (cache, options) = (&self.round.cache, LoadOptions::new());
        let (blocks, fails, mut loaded_at) = (self.rng.bool(), self.rng.u8(..4) == 0, None);
        let mut load = |old: Option<Previous<Value>>| {
            loaded_at = Some(self.lead(key, start, id, old.as_ref()));
            if fails { Err(id) } else { Ok(Box::new(id).into()) }
        };
        let answer = if blocks {
            cache.get_or_load_with(&key, options, load)
        } else {
            block_on(cache.get_or_load_with_async(&key, options, async |old| load(old)))
        };
        let step = match answer.map(|served| (served.source, *served.value)) {
            Ok((Source::Fresh, value)) => Step::Read(Some(value)),
            Ok((Source::Stale, value)) => Step::ReadStale(value),
            Ok((_, value)) => Step::Join(value),
            Err(LoadError::Failed(load)) => Step::Join(*load),
            Err(other) => panic!("{other:?}"),
        };
        let Some(start) = loaded_at else { return self.record(key, start, step) };
        let ending = Step::Publish { lease: id, stored: None };
        self.record(key, start, if fails { Step::Release(id) } else { ending });
        match step {
            Step::Join(load) => assert_eq!(load, id, "a loader's caller gets its own result"),
            // After its error, the call took a stored value.
            read => self.record(key, start, read),
        }
    }
}

/// One history for each key.
fn race(seed: u64, eviction: Eviction) -> Vec<History> {
    let mut rng = Rng::with_seed(seed);
    let capacity = if eviction == Eviction::Never { 1 << 14 } else { rng.u64(1..12) };
    // The clock stands still, so no lease runs out.
    let mut builder =
        Cache::builder(capacity).clock(MockClock::new()).backoff(Duration::ZERO, Duration::ZERO);
    if rng.bool() {
        builder = builder.weigher(|_, value: &Value| 1 + (**value % 2) as u32);
    }
    let hashes = rng.choice([2, 64, u64::MAX]).unwrap();
    let round = Round { cache: builder.build().unwrap(), hashes, ticks: AtomicU64::new(0) };
    let barrier = Barrier::new(THREADS as usize);

    let by_thread: Vec<_> = thread::scope(|scope| {
        let spawn = |thread: u64| {
            let mut caller = Caller { round: &round, rng: rng.fork(), events: Default::default() };
            let barrier = &barrier;
            scope.spawn(move || {
                fastrand::seed(caller.rng.u64(..));
                barrier.wait();
                (thread * CALLS..(thread + 1) * CALLS).for_each(|id| caller.call(id));
                caller.events
            })
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    #[cfg(feature = "internals")]
    round.cache.check_invariants(|_, _| ());
    (0..KEYS as usize).map(|key| by_thread.iter().map(|own| own[key].clone()).collect()).collect()
}

fn check_rounds(eviction: Eviction) {
    let (mut events, mut overlapped) = (0, 0);
    for seed in crate::seeds() {
        for history in race(seed, eviction) {
            if let Some(events) = load_that_outlived_a_write(&history) {
                panic!("seed {seed}: a load outlived a write: {events:#?}");
            }
            if let Err(stuck) = linearize(&history, eviction) {
                panic!("seed {seed}: none of these can come next: {stuck:#?}");
            }
            events += history.iter().flatten().count();
            overlapped += history.iter().flatten().filter(|e| e.end > e.start + 2).count();
        }
    }
    println!("eviction {eviction:?}: {events} events, {overlapped} overlapped by other threads");
    assert!(overlapped > 0, "the threads never raced");
}

#[test]
fn each_key_is_linearizable_while_the_contents_fit() {
    check_rounds(Eviction::Never);
}

#[test]
fn each_key_is_linearizable_but_for_eviction() {
    check_rounds(Eviction::AnyTime);
}
