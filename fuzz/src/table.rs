//! Churn under a colliding hasher, against a map.
//!
//! Some steps churn from inside another call's closure. That call then goes on
//! with an entry that was replaced or moved, as it would after losing a race.

use std::collections::BTreeMap;
use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::{Claim, Lease, MockClock, Update};

use crate::{Cache, Collider, Key, Mint, Script, Value};

/// Enough for an overflow count to stick when all collide, and for a fuzzer's shards to split.
const KEYS: Key = 384;
/// Bounds the time of one input.
const MOST_STEPS: usize = 48;

#[derive(Arbitrary, Debug)]
pub struct Setup {
    hasher: Collider,
    weighted: bool,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Keys {
    first: Key,
    count: u8,
}

impl Keys {
    /// Mostly a few, and now and then some hundreds.
    fn iter(self) -> impl Iterator<Item = Key> {
        let count = Key::from(self.count);
        let count = if count < 240 { count % 24 } else { (count - 239) * 20 };
        (0..count).map(move |offset| (self.first % KEYS + offset) % KEYS)
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Churn {
    Insert { keys: Keys, weight: u8 },
    InsertWithTtl { keys: Keys, seconds: u8 },
    TryInsert(Keys),
    Load(Keys),
    Remove(Keys),
    Read(Keys),
    Claim(Keys),
    Publish,
    Fail,
    Advance { seconds: u8 },
    Maintain,
    SetCapacity(Option<u8>),
    Clear,
}

#[derive(Arbitrary, Debug)]
pub enum Step {
    Plain(Churn),
    UnderPin(Keys, Churn, Churn),
    InsideUpdate(Key, Churn, Churn),
    InsideInvalidateIf(Key, Churn),
    InsideRetain(Churn),
    InsideIter(Churn),
}

#[derive(Clone, Copy)]
struct Held {
    id: u32,
    expires: u64,
    ttl: u64,
}

impl Held {
    fn for_ever(value: &Value) -> Self {
        Self { id: value.id, expires: u64::MAX, ttl: u64::MAX }
    }
}

struct World<'c> {
    cache: &'c Cache,
    clock: MockClock,
    now: u64,
    mint: &'c mut Mint,
    /// What the cache may hold. It must hold all that is fresh, unless it `was_bounded`.
    map: BTreeMap<Key, Held>,
    was_bounded: bool,
    leases: Vec<Lease<Key, Value>>,
}

pub fn run(Script { setup, steps }: Script<Setup, Step>) {
    let (clock, mut mint) = (MockClock::new(), Mint::default());
    let builder = crate::builder(setup.hasher, setup.weighted).clock(clock.clone());
    let cache = builder.build().unwrap();
    cache.set_capacity(u64::MAX);
    cache.without_upkeep(|| {
        let (cache, mint, map, leases) = (&cache, &mut mint, BTreeMap::new(), Vec::new());
        let mut world = World { cache, clock, now: 0, mint, map, was_bounded: false, leases };
        for step in steps.into_iter().take(MOST_STEPS) {
            world.step(step);
            world.check();
        }
    });
    drop(cache);
    mint.assert_all_dropped();
}

impl World<'_> {
    fn step(&mut self, step: Step) {
        let cache = self.cache;
        match step {
            Step::Plain(churn) => self.churn(churn),
            Step::UnderPin(keys, first, second) => {
                let view = cache.pin();
                let values = keys.iter().filter_map(|key| view.get(&key));
                let seen: Vec<_> = values.map(|value| (value, value.id)).collect();
                self.churn(first);
                self.churn(second);
                cache.maintain();
                assert!(seen.iter().all(|(value, id)| value.id == *id), "a pinned value changed");
            }
            Step::InsideUpdate(key, first, second) => {
                let (key, value) = (key % KEYS, self.mint.value(1));
                let (mut churns, mut ttl) = ([first, second].into_iter(), u64::MAX);
                cache.update(key, |current| {
                    ttl = current.map_or(u64::MAX, |_| self.map[&key].ttl);
                    churns.next().into_iter().for_each(|churn| self.churn(churn));
                    Update::Set(value.clone())
                });
                self.map
                    .insert(key, Held { id: value.id, expires: self.now.saturating_add(ttl), ttl });
            }
            Step::InsideInvalidateIf(key, churn) => {
                let (key, mut churn) = (key % KEYS, Some(churn));
                cache.invalidate_if(&key, |_| {
                    churn.take().into_iter().for_each(|churn| self.churn(churn));
                    true
                });
                self.map.remove(&key);
            }
            Step::InsideRetain(churn) => {
                let (mut churn, newest_before) = (Some(churn), self.mint.last_id);
                let keeps = |key: Key, id| key.is_multiple_of(2) || id > newest_before;
                cache.retain(|key, value| {
                    churn.take().into_iter().for_each(|churn| self.churn(churn));
                    keeps(*key, value.id)
                });
                self.map.retain(|key, held| keeps(*key, held.id));
            }
            Step::InsideIter(churn) => {
                let (mut entries, newest_before) = (cache.iter(), self.mint.last_id);
                let first = entries.next();
                self.churn(churn);
                let mut listed = BTreeMap::new();
                for (key, value) in first.into_iter().chain(entries) {
                    assert!(listed.insert(key, value.id).is_none(), "{key} was listed twice");
                }
                for (key, held) in &self.map {
                    if held.id <= newest_before && cache.contains_key(key) {
                        assert_eq!(listed.get(key), Some(&held.id), "{key} was there throughout");
                    }
                }
            }
        }
    }

    fn churn(&mut self, churn: Churn) {
        let cache = self.cache;
        match churn {
            Churn::Insert { keys, weight } => keys.iter().for_each(|key| {
                let value = self.mint.value((weight % 8).into());
                self.map.insert(key, Held::for_ever(&value));
                cache.insert(key, value);
            }),
            Churn::InsertWithTtl { keys, seconds } => keys.iter().for_each(|key| {
                let (value, ttl) = (self.mint.value(1), u64::from(seconds) + u64::from(key % 4));
                self.map.insert(key, Held { id: value.id, expires: self.now + ttl, ttl });
                cache.insert_with_ttl(key, value, Duration::from_secs(ttl));
            }),
            Churn::TryInsert(keys) => keys.iter().for_each(|key| {
                let value = self.mint.value(1);
                self.map.insert(key, Held::for_ever(&value));
                assert!(
                    cache.try_insert(key, value).is_ok(),
                    "it gave up with no other thread about"
                );
            }),
            Churn::Load(keys) => keys.iter().for_each(|key| {
                // It would wait for a lease of our own, or for a backoff.
                if self.leases.iter().all(|lease| *lease.key() != key) {
                    cache.invalidate(&key);
                    let value = self.mint.value(1);
                    self.map.insert(key, Held::for_ever(&value));
                    assert!(cache.get_or_load(&key, || Ok::<_, ()>(value)).is_ok());
                }
            }),
            Churn::Remove(keys) => keys.iter().for_each(|key| {
                self.expect(key, cache.remove(&key));
                self.map.remove(&key);
            }),
            Churn::Read(keys) => {
                let keys: Vec<_> = keys.iter().collect();
                for (key, value) in keys.iter().zip(cache.get_many(&keys)) {
                    self.expect(*key, value);
                }
            }
            Churn::Claim(keys) => keys.iter().for_each(|key| match cache.claim(&key) {
                Claim::Lease(lease) => {
                    self.expect(key, None);
                    self.leases.push(lease);
                }
                Claim::Fresh(value) => self.expect(key, Some(value)),
                _ => self.expect(key, None),
            }),
            Churn::Publish => {
                for lease in self.leases.drain(..) {
                    let (key, value) = (*lease.key(), self.mint.value(1));
                    let held = Held::for_ever(&value);
                    if lease.publish(value) {
                        self.map.insert(key, held);
                    }
                }
            }
            Churn::Fail => self.leases.drain(..).for_each(|lease| lease.fail(())),
            Churn::Advance { seconds } => {
                self.now += u64::from(seconds);
                self.clock.advance(Duration::from_secs(seconds.into()));
            }
            Churn::Maintain => cache.maintain(),
            Churn::SetCapacity(capacity) => {
                self.was_bounded |= capacity.is_some();
                cache.set_capacity(capacity.map_or(u64::MAX, u64::from));
            }
            Churn::Clear => {
                cache.invalidate_all();
                self.map.clear();
            }
        }
    }

    fn expect(&self, key: Key, read: Option<Value>) {
        let fresh = self.map.get(&key).filter(|held| self.now < held.expires);
        if read.is_some() || !self.was_bounded {
            assert_eq!(read.map(|value| value.id), fresh.map(|held| held.id), "key {key}");
        }
    }

    fn check(&mut self) {
        let mut found = BTreeMap::new();
        self.cache.check_invariants(|key, value| found.extend(value.map(|value| (*key, value.id))));
        self.map.retain(|key, held| match found.remove(key) {
            Some(id) => {
                assert_eq!(id, held.id, "key {key} has an old value");
                true
            }
            None => {
                assert!(self.was_bounded || held.expires <= self.now, "key {key} was lost");
                false
            }
        });
        assert!(found.is_empty(), "removed keys are back: {found:?}");
        assert!(self.cache.weight() <= self.cache.capacity());
        self.was_bounded = self.cache.capacity() < u64::MAX;
    }
}
