//! User code that panics or calls the cache.
//!
//! Each call is run from each state of its key, once for every time that it enters user code,
//! and that one entry misbehaves.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use herdless::{Claim, Item, LoadOptions, MockClock, Update};

use super::assert_sound;
use super::census::{Census, Token};

const CAPACITY: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Site {
    Hash,
    Eq,
    CloneKey,
    CloneValue,
    DropKey,
    DropValue,
    Weigher,
    TtlFrom,
    Listener,
}

const SITES: usize = Site::Listener as usize + 1;

struct Trap {
    entries_to_skip: usize,
    misbehave: Box<dyn FnOnce(Site)>,
}

thread_local! {
    static TRAP: RefCell<Option<Trap>> = const { RefCell::new(None) };
}

fn enter(site: Site) {
    let is_due = |trap: &mut Trap| {
        trap.entries_to_skip = trap.entries_to_skip.wrapping_sub(1);
        trap.entries_to_skip == usize::MAX
    };
    if let Some(trap) = TRAP.with_borrow_mut(|trap| trap.take_if(is_due)) {
        (trap.misbehave)(site);
    }
}

struct Key(u32, Token);

/// Holds the number of its key.
struct Value(u32, Token);

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        enter(Site::Hash);
        // Pairs collide, so that admissions compare keys too.
        (self.0 / 2).hash(hasher);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        enter(Site::Eq);
        self.0 == other.0
    }
}

impl Eq for Key {}

impl Clone for Key {
    fn clone(&self) -> Self {
        enter(Site::CloneKey);
        Self(self.0, self.1.clone())
    }
}

impl Clone for Value {
    fn clone(&self) -> Self {
        enter(Site::CloneValue);
        Self(self.0, self.1.clone())
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        enter(Site::DropKey);
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        enter(Site::DropValue);
    }
}

#[derive(Clone)]
struct Scene {
    cache: herdless::Cache<Key, Value>,
    census: Census,
}

#[derive(Clone, Copy, Debug)]
enum Start {
    Absent,
    Fresh,
    Stale,
    Expired,
}

impl Scene {
    /// A full cache, with key 0 in the state `start`.
    fn new(start: Start) -> Self {
        let (clock, second) = (MockClock::new(), Duration::from_secs(1));
        let cache = herdless::Cache::builder(CAPACITY.into())
            .stale_while_revalidate(second)
            .weigher(|_, _| {
                enter(Site::Weigher);
                1
            })
            .ttl_from(|_, _| {
                enter(Site::TtlFrom);
                None
            })
            .removal_listener(|_, _, _| enter(Site::Listener))
            .clock(clock.clone());
        let scene = Self { cache: cache.build().unwrap(), census: Census::default() };
        (1..CAPACITY).for_each(|number| scene.insert(number));
        let (number, age) = match start {
            Start::Absent => (CAPACITY, 0),
            Start::Fresh => (0, 0),
            Start::Stale => (0, 1),
            Start::Expired => (0, 2),
        };
        scene.cache.insert_with_ttl(scene.key(number), scene.value(number), second);
        clock.advance(second * age);
        scene
    }

    fn key(&self, number: u32) -> Key {
        Key(number, self.census.token())
    }

    fn value(&self, number: u32) -> Value {
        Value(number, self.census.token())
    }

    fn insert(&self, number: u32) {
        self.cache.insert(self.key(number), self.value(number));
    }

    /// Gives up at once if another load holds the key.
    fn load(&self, number: u32) -> Option<u32> {
        let options = LoadOptions::new().timeout(Duration::ZERO).fresh_only();
        let load = |_| Ok::<_, ()>(self.value(number).into());
        Some(self.cache.get_or_load_with(&self.key(number), options, load).ok()?.value.0)
    }

    fn assert_usable(&self) {
        assert_sound(&self.cache);
        assert!(self.cache.iter().all(|(key, value)| key.0 == value.0));
        for number in [0, 1, 9] {
            assert_eq!(self.load(number), Some(number), "a lease was stranded");
        }
    }
}

type Call = (&'static str, fn(&Scene));

const CALLS: &[Call] = &[
    ("get", |s| drop(s.cache.get(&s.key(0)))),
    ("get_many", |s| drop(s.cache.get_many(&[s.key(0), s.key(1)]))),
    ("iter", |s| s.cache.iter().for_each(drop)),
    ("hottest_keys", |s| drop(s.cache.hottest_keys(2))),
    ("insert", |s| s.insert(0)),
    ("insert a few", |s| (5..9).for_each(|number| s.insert(number))),
    ("insert_item", |s| s.cache.insert_item(s.key(0), Item::new(s.value(0)).tag("tag"))),
    ("a transient item", |s| s.cache.insert_item(s.key(0), Item::new(s.value(0)).transient())),
    ("try_insert", |s| drop(s.cache.try_insert(s.key(0), s.value(0)))),
    ("insert_if_absent", |s| drop(s.cache.insert_if_absent(s.key(0), s.value(0)))),
    ("update", |s| drop(s.cache.update(s.key(0), |_| Update::Set(s.value(0))))),
    ("remove", |s| drop(s.cache.remove(&s.key(0)))),
    ("mark_stale", |s| _ = s.cache.mark_stale(&s.key(0))),
    ("invalidate_all", |s| s.cache.invalidate_all()),
    ("retain", |s| s.cache.retain(|key, _| *key == s.key(1))),
    ("set_capacity", |s| s.cache.set_capacity(1)),
    ("maintain", |s| s.cache.maintain()),
    ("get_or_load", |s| _ = s.load(0)),
    ("a failed load", |s| drop(s.cache.get_or_load(&s.key(0), || Err("down")))),
    ("get_or_load_many", |s| {
        let row = |key: Key| (s.key(key.0), s.value(key.0));
        let load = |keys: Vec<Key>| Ok::<_, ()>(keys.into_iter().map(row).collect::<Vec<_>>());
        drop(s.cache.get_or_load_many(&[s.key(0), s.key(9)], load));
    }),
    ("publish to a waiter", |s| {
        if let (Claim::Lease(lease), _waiter) = (s.cache.claim(&s.key(0)), s.cache.claim(&s.key(0)))
        {
            lease.publish(s.value(0));
        }
    }),
    ("publish too late", |s| {
        if let Claim::Lease(lease) = s.cache.claim(&s.key(0)) {
            s.insert(0);
            lease.publish(s.value(0));
        }
    }),
];

struct PlannedPanic;

/// Its destructor panics too.
struct ExplodingPanic;

impl Drop for ExplodingPanic {
    fn drop(&mut self) {
        resume_unwind(Box::new(PlannedPanic));
    }
}

/// Runs `work` with a trap set. If it got that far, returns the site that misbehaved and
/// whether `work` unwound.
fn trapped(
    entries_to_skip: usize,
    misbehave: impl FnOnce() + 'static,
    work: impl FnOnce(),
) -> Option<(Site, bool)> {
    let (sender, sprung) = std::sync::mpsc::channel();
    let misbehave = Box::new(move |site| {
        sender.send(site).unwrap();
        misbehave();
    });
    TRAP.set(Some(Trap { entries_to_skip, misbehave }));
    let result = catch_unwind(AssertUnwindSafe(work));
    TRAP.take();
    let has_unwound = result.is_err();
    if let Err(panic) = result {
        assert!(panic.is::<PlannedPanic>() || panic.is::<ExplodingPanic>(), "the cache panicked");
        let _ = catch_unwind(AssertUnwindSafe(|| drop(panic)));
    }
    Some((sprung.try_recv().ok()?, has_unwound))
}

fn at_every_entry(misbehave: fn(&Scene)) {
    let (mut sites, mut cases) = (BTreeSet::new(), 0);
    for (name, call) in CALLS {
        for start in [Start::Absent, Start::Fresh, Start::Stale, Start::Expired] {
            for skipped in 0.. {
                let scene = Scene::new(start);
                let (inner, census) = (scene.clone(), scene.census.clone());
                let sprung = trapped(skipped, move || misbehave(&inner), || call(&scene));
                let Some((site, has_unwound)) = sprung else { break };
                let checked = catch_unwind(AssertUnwindSafe(|| {
                    scene.assert_usable();
                    drop(scene);
                    census.assert_none_dropped_twice();
                    // Rust leaks what a function was about to return if a local's destructor
                    // panics. These calls return two values at most.
                    let may_leak = has_unwound && matches!(site, Site::DropKey | Site::DropValue);
                    assert!(census.alive() <= if may_leak { 2 } else { 0 }, "leaked");
                }));
                assert!(checked.is_ok(), "{name} from {start:?}, at entry {skipped}: {site:?}");
                sites.insert(site);
                cases += 1;
            }
        }
    }
    println!("{cases} cases");
    assert_eq!(sites.len(), SITES, "only {sites:?} were reached");
}

// `resume_unwind` is a panic that prints nothing.
#[test]
fn user_code_panics() {
    at_every_entry(|_| resume_unwind(Box::new(PlannedPanic)));
}

#[test]
fn user_code_panics_with_a_payload_that_panics_when_dropped() {
    at_every_entry(|_| resume_unwind(Box::new(ExplodingPanic)));
}

#[test]
fn user_code_writes_the_same_key() {
    at_every_entry(|scene| {
        scene.load(0);
        scene.cache.invalidate(&scene.key(0));
        scene.insert(0);
        scene.cache.maintain();
    });
}

/// An admission from under the shard's lock would deadlock.
#[test]
fn user_code_grows_the_table_and_empties_it() {
    at_every_entry(|scene| {
        let capacity = scene.cache.capacity();
        scene.cache.set_capacity(100);
        (10..22).for_each(|number| scene.insert(number));
        scene.cache.invalidate_all();
        scene.cache.set_capacity(capacity);
        scene.cache.maintain();
    });
}

#[test]
fn a_destructor_panics_while_the_cache_is_dropped() {
    for skipped in 0.. {
        let scene = Scene::new(Start::Fresh);
        let view = scene.cache.pin();
        // Retired under a pin, so these are still waiting when the cache goes.
        (0..3).for_each(|number| scene.insert(number));
        drop(view);
        let census = scene.census.clone();
        let sprung = trapped(skipped, || resume_unwind(Box::new(ExplodingPanic)), || drop(scene));
        census.assert_each_dropped_once();
        if sprung.is_none() {
            return assert!(skipped >= 2 * CAPACITY as usize);
        }
    }
}
