//! The writes that are frozen, and the calls that must get past them.

use std::cell::Cell;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use herdless::{Cache, Claim, Lease, MockClock, Update};

const KEY: u32 = 0;
const EXPIRED_KEY: u32 = 1;
const NEW_KEY: u32 = 99;
/// One hand, and small enough that each retired entry is a batch of its own.
const CAPACITY: u32 = 16;
const TTL: Duration = Duration::from_secs(100);
const LEASE: Duration = Duration::from_secs(1);

const FIRST: u32 = 1;
const WRITTEN: u32 = 2;
const PROBED: u32 = 3;

thread_local! {
    static DROPPED: Cell<usize> = const { Cell::new(0) };
}

pub fn stored_values_dropped_here() -> usize {
    DROPPED.get()
}

/// On the heap, so that a sanitizer sees an early drop.
pub struct Value {
    number: Box<u32>,
    /// `None` in a copy.
    alive: Option<Arc<()>>,
}

impl Clone for Value {
    fn clone(&self) -> Self {
        Self { number: self.number.clone(), alive: None }
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        DROPPED.set(DROPPED.get() + usize::from(self.alive.is_some()));
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Fresh,
    Stale,
    /// The probe has the lease.
    Loading,
    Overdue,
}

type Held = Option<Lease<u32, Value>>;

pub struct Scene {
    cache: Cache<u32, Value, BuildHasherDefault<DefaultHasher>>,
    alive: Arc<()>,
}

impl Scene {
    pub fn new(phase: Phase, is_full: bool) -> (Self, Held) {
        let clock = MockClock::new();
        let builder = Cache::builder(CAPACITY.into()).hasher(BuildHasherDefault::default());
        let builder = builder.ttl(TTL).stale_while_revalidate(TTL).lease(LEASE);
        let cache = builder.clock(clock.clone()).build().unwrap();
        let scene = Self { cache, alive: Arc::default() };
        scene.insert(EXPIRED_KEY, FIRST);
        clock.advance(TTL * 2);
        scene.insert(KEY, FIRST);
        (2..CAPACITY).filter(|_| is_full).for_each(|key| scene.insert(key, FIRST));
        if phase >= Phase::Stale {
            clock.advance(TTL);
        }
        let lease = (phase >= Phase::Loading).then(|| scene.lease(KEY).unwrap());
        if phase == Phase::Overdue {
            clock.advance(LEASE);
        }
        (scene, lease)
    }

    pub fn check(self) {
        self.cache.check_invariants(|_, _| ());
        drop(self.cache);
        assert_eq!(Arc::strong_count(&self.alive), 1, "a value leaked");
    }

    fn value(&self, number: u32) -> Value {
        Value { number: number.into(), alive: Some(self.alive.clone()) }
    }

    fn insert(&self, key: u32, number: u32) {
        self.cache.insert(key, self.value(number));
    }

    fn get(&self, key: u32) -> Option<u32> {
        self.cache.get(&key).map(|value| *value.number)
    }

    fn lease(&self, key: u32) -> Held {
        if let Claim::Lease(lease) = self.cache.claim(&key) { Some(lease) } else { None }
    }

    fn refresh(&self, key: u32, end: impl FnOnce(Lease<u32, Value>)) {
        self.cache.mark_stale(&key);
        self.lease(key).map(end);
    }

    /// Whether the key has a value, fresh or not. If the frozen write has removed
    /// it, storing one is an admission, which may wait.
    fn is_present(&self) -> bool {
        let mut is_present = false;
        self.cache.invalidate_if(&KEY, |_| {
            is_present = true;
            false
        });
        is_present
    }
}

pub struct Write {
    pub name: &'static str,
    pub call: fn(&Scene),
    pub takes_the_lock: bool,
    pub fills_the_cache: bool,
}

const fn free(name: &'static str, call: fn(&Scene)) -> Write {
    Write { name, call, takes_the_lock: false, fills_the_cache: false }
}

const fn locking(name: &'static str, call: fn(&Scene)) -> Write {
    Write { takes_the_lock: true, ..free(name, call) }
}

pub const WRITES: &[Write] = &[
    free("overwrite", |scene| scene.insert(KEY, WRITTEN)),
    free("invalidate", |scene| _ = scene.cache.invalidate(&KEY)),
    free("invalidate_all", |scene| scene.cache.invalidate_all()),
    free("claim, renew and drop", |scene| _ = scene.lease(KEY).map(|lease| lease.renew())),
    free("refresh", |scene| scene.refresh(KEY, |lease| _ = lease.publish(scene.value(WRITTEN)))),
    free("failed refresh", |scene| scene.refresh(KEY, |lease| lease.fail(()))),
    locking("cold load", |scene| {
        scene.refresh(50, |lease| _ = lease.publish(scene.value(WRITTEN)))
    }),
    locking("admission and growth", |scene| (50..54).for_each(|key| scene.insert(key, WRITTEN))),
    locking("shrinking", |scene| scene.cache.set_capacity(1)),
    free("upkeep", |scene| scene.cache.maintain()),
    Write { fills_the_cache: true, ..locking("eviction", |scene| scene.insert(50, WRITTEN)) },
];

pub struct Probe {
    pub name: &'static str,
    pub phase: Phase,
    pub call: fn(&Scene, Held),
}

const fn probe(name: &'static str, phase: Phase, call: fn(&Scene, Held)) -> Probe {
    Probe { name, phase, call }
}

pub const READS: &[Probe] = &[probe("reads", Phase::Fresh, |scene, _| {
    let (cache, number) = (&scene.cache, scene.get(KEY));
    assert!(matches!(number, None | Some(FIRST | WRITTEN)));
    assert_eq!(cache.read(&KEY, |value| *value.number), number);
    assert_eq!(cache.pin().get(&KEY).map(|value| *value.number), number);
    assert_eq!(cache.peek(&KEY).map(|value| *value.number), number);
    assert_eq!(cache.contains_key(&KEY), number.is_some());
    assert_eq!(cache.get_many(&[KEY, NEW_KEY]).iter().flatten().count(), number.iter().count());
    if number.is_some() {
        let hit = cache.get_or_load(&KEY, || Err(()));
        assert_eq!(hit.ok().map(|value| *value.number), number);
    }
})];

pub const CHANGES: &[Probe] = &[
    probe("claim", Phase::Stale, |scene, _| claim(scene)),
    probe("takeover", Phase::Overdue, |scene, _overdue| claim(scene)),
    probe("renew and publish", Phase::Loading, |scene, lease| {
        let lease = lease.unwrap();
        let is_valid = lease.renew();
        // After a mark the lease is over, but its result is still stored, as stale.
        assert!(lease.publish(scene.value(PROBED)) || !is_valid);
        assert!(is_valid || scene.get(KEY) != Some(PROBED));
    }),
    probe("fail", Phase::Loading, |_, lease| lease.unwrap().fail(())),
    probe("overwrite", Phase::Fresh, |scene, _| {
        // Enough for batches to pile up behind the frozen thread's pin.
        for number in (PROBED..PROBED + 20).take_while(|_| scene.is_present()) {
            scene.insert(KEY, number);
            assert_eq!(scene.get(KEY), Some(number));
        }
    }),
    probe("update", Phase::Loading, |scene, _loading| {
        if scene.is_present() {
            assert!(scene.cache.update(KEY, |_| Update::Set(scene.value(PROBED))).is_some());
        }
    }),
    probe("mark stale and invalidate", Phase::Fresh, |scene, _| {
        let is_present = scene.is_present();
        assert_eq!(scene.cache.mark_stale(&KEY), is_present);
        assert_eq!(scene.get(KEY), None);
        assert_eq!(scene.cache.invalidate(&KEY), is_present);
        assert!(!scene.is_present());
    }),
];

/// A caller with a stale value gets the lease, unless the frozen thread has it.
fn claim(scene: &Scene) {
    if scene.is_present() {
        assert!(!matches!(scene.cache.claim(&KEY), Claim::Wait(_)));
    }
}

pub const TRY_INSERT: Probe = probe("try_insert", Phase::Fresh, |scene, _| {
    for key in [KEY, NEW_KEY] {
        let is_stored = scene.cache.try_insert(key, scene.value(PROBED)).is_ok();
        assert_eq!(scene.get(key) == Some(PROBED), is_stored);
    }
});

pub const ADMIT: Probe = probe("insert", Phase::Fresh, |scene, _| scene.insert(NEW_KEY, PROBED));
