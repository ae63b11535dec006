//! Every call of a cache, under every setting, against a reference model.

mod loads;
mod reference;
mod setup;
mod updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::RemovalCause::{self, Evicted, Expired, Invalidated};
use herdless::{Lease, MockClock, Update};
use loads::{LoadStep, Waiting};
use reference::Reference;
pub use setup::Setup;
use setup::{Capacity, Nanos, Span, TAGS, Terms};
use updates::{RunningUpdate, UpdateStep};

use crate::{Cache, Key, Mint, Script, Value};

const KEYS: Key = 6;

#[derive(Arbitrary, Debug)]
pub enum Step {
    Read(u8, Read),
    Write(u8, Write, u8),
    Remove(u8, Remove),
    // Twice, since most states take several of these to reach.
    Load(u8, LoadStep),
    LoadSameKey(LoadStep),
    AsyncUpdate(UpdateStep),
    Whole(Whole),
    Advance(Span),
    AdvanceToDeadline { stop_short: bool },
}

#[derive(Arbitrary, Debug)]
pub enum Read {
    Get,
    Closure,
    Pinned,
    Many,
    Peek,
    Contains,
    Entry,
}

#[derive(Arbitrary, Debug)]
pub enum Write {
    Insert,
    WithTtl(Span),
    Item(Terms),
    Try,
    IfAbsent,
    Update { keeps_deadline: bool },
    UpdateToItem(Terms),
}

#[derive(Arbitrary, Debug)]
pub enum Remove {
    Invalidate,
    Take,
    If(bool),
    Update(bool),
    MarkStale,
}

#[derive(Arbitrary, Debug)]
pub enum Whole {
    Iterate,
    Hottest(u8),
    Clear,
    Retain { keys: u8 },
    InvalidateKeys { keys: u8 },
    InvalidateTag(bool),
    SetCapacity(Capacity),
    Maintain,
}

type Heard = Arc<Mutex<Vec<(u32, RemovalCause)>>>;

struct World<'c> {
    cache: &'c Cache,
    clock: MockClock,
    mint: &'c mut Mint,
    model: Reference,
    heard: Option<Heard>,
    leases: Vec<(usize, Lease<Key, Value>)>,
    waiters: Vec<Waiting>,
    updates: Vec<RunningUpdate<'c>>,
    last_key: Key,
    /// The evictions and expiries that the statistics should show.
    counted: [u64; 2],
}

pub fn run(Script { setup, steps }: Script<Setup, Step>) {
    let (clock, mut mint) = (MockClock::new(), Mint::default());
    let mut builder = setup.builder().clock(clock.clone());
    let heard = setup.listens.then(Heard::default);
    if let Some(heard) = heard.clone() {
        builder = builder
            .removal_listener(move |_, value, cause| heard.lock().unwrap().push((value.id, cause)));
    }
    let cache = builder.build().unwrap();
    cache.set_capacity(setup.capacity.get());
    let outliving = cache.without_upkeep(|| {
        let (leases, waiters, updates, last_key, counted) = Default::default();
        let (cache, mint, model) = (&cache, &mut mint, Reference::new(setup));
        let mut world =
            World { cache, clock, mint, model, heard, leases, waiters, updates, last_key, counted };
        for step in steps {
            world.step(step);
            if world.model.is_in_doubt() {
                break;
            }
            world.check();
        }
        (world.leases, world.waiters)
    });
    drop(cache);
    drop(outliving);
    mint.assert_all_dropped();
}

fn id(value: Option<Value>) -> Option<u32> {
    value.map(|value| value.id)
}

impl World<'_> {
    fn step(&mut self, step: Step) {
        if let Step::Read(key, _)
        | Step::Write(key, ..)
        | Step::Remove(key, _)
        | Step::Load(key, _) = step
        {
            self.last_key = Key::from(key) % KEYS;
        }
        let key = self.last_key;
        match step {
            Step::Read(_, read) => self.read(key, read),
            Step::Write(_, write, weight) => self.write(key, write, weight),
            Step::Remove(_, remove) => self.remove(key, remove),
            Step::Load(_, step) | Step::LoadSameKey(step) => self.load_step(key, step),
            Step::AsyncUpdate(step) => self.update_step(key, step),
            Step::Whole(whole) => self.whole(whole),
            Step::Advance(span) => self.advance(span.nanos()),
            Step::AdvanceToDeadline { stop_short } => {
                self.advance(self.model.until_next_deadline().saturating_sub(stop_short.into()));
            }
        }
    }

    fn advance(&mut self, span: Nanos) {
        self.clock.advance(Duration::from_nanos(self.model.advance(span)));
    }

    fn read(&mut self, key: Key, read: Read) {
        let Self { cache, model, .. } = self;
        match read {
            Read::Get => assert_eq!(id(cache.get(&key)), model.get(key)),
            Read::Closure => assert_eq!(cache.read(&key, |value| value.id), model.get(key)),
            Read::Pinned => assert_eq!(id(cache.pin().get(&key).cloned()), model.get(key)),
            Read::Peek => assert_eq!(id(cache.peek(&key)), model.fresh(key)),
            Read::Contains => assert_eq!(cache.contains_key(&key), model.fresh(key).is_some()),
            Read::Entry => assert_eq!(id(cache.entry(key).get()), model.get(key)),
            Read::Many => {
                let keys: Vec<_> = (0..key * 7).map(|n| n % (key + 1)).collect();
                let got: Vec<_> = cache.get_many(&keys).into_iter().map(id).collect();
                assert_eq!(got, keys.iter().map(|key| model.get(*key)).collect::<Vec<_>>());
            }
        }
    }

    fn write(&mut self, key: Key, write: Write, weight: u8) {
        let value = self.mint.value(if weight == u8::MAX { u32::MAX } else { (weight % 6).into() });
        let (cache, fresh) = (self.cache, self.model.fresh(key));
        let mut terms = Terms::default();
        let update = |answer: Update<Value>| {
            id(cache.update(key, |current| {
                assert_eq!(id(current.cloned()), fresh);
                answer.clone()
            }))
        };
        match write {
            Write::Insert => cache.insert(key, value.clone()),
            Write::WithTtl(ttl) => {
                terms = Terms::with_ttl(ttl);
                cache.insert_with_ttl(key, value.clone(), ttl.duration());
            }
            Write::Item(own) => {
                terms = own;
                cache.insert_item(key, terms.apply(value.clone().into()));
            }
            Write::Try => {
                // It makes room first, and its victim could be the value that it is about to
                // replace. The model cannot tell that from a replacement.
                let old = self.model.value(key).map(|old| old.weight);
                let growth = old.map_or(0, |old| u64::from(value.weight).saturating_sub(old));
                if self.model.weight() + growth > self.model.capacity {
                    return;
                }
                cache.try_insert(key, value.clone()).expect("no lock is held");
            }
            Write::IfAbsent => {
                assert_eq!(id(cache.insert_if_absent(key, value.clone())), self.model.get(key));
                if fresh.is_some() {
                    return;
                }
            }
            Write::Update { keeps_deadline } => {
                let set = if keeps_deadline { Update::SetKeepingDeadline } else { Update::Set };
                assert_eq!(update(set(value.clone())), Some(value.id));
                return self.model.update(key, self.model.fresh_entry(key), &value, keeps_deadline);
            }
            Write::UpdateToItem(own) => {
                terms = own;
                let after = update(Update::SetItem(own.apply(value.clone().into())));
                assert_eq!(after, (!own.is_absent()).then_some(value.id));
            }
        }
        self.model.insert(key, &value, terms);
    }

    fn remove(&mut self, key: Key, remove: Remove) {
        let Self { cache, model, .. } = self;
        let (fresh, is_servable) = (model.fresh(key), model.is_servable(key));
        // Half the keys go through an entry.
        let entry = key.is_multiple_of(2).then(|| cache.entry(key));
        match remove {
            Remove::Invalidate => {
                let had_value = entry.map_or_else(|| cache.invalidate(&key), |e| e.invalidate());
                assert_eq!(had_value, is_servable);
            }
            Remove::Take => {
                assert_eq!(id(entry.map_or_else(|| cache.remove(&key), |e| e.remove())), fresh);
            }
            Remove::Update(true) => assert_eq!(id(cache.update(key, |_| Update::Remove)), None),
            Remove::Update(false) => {
                return assert_eq!(id(cache.update(key, |_| Update::Keep)), model.get(key));
            }
            Remove::If(matches) => {
                let had_value = match entry {
                    Some(entry) => entry.invalidate_if(|_| matches),
                    None => cache.invalidate_if(&key, |_| matches),
                };
                assert_eq!(had_value, matches && is_servable);
                if !matches || model.value(key).is_none() {
                    return;
                }
            }
            Remove::MarkStale => {
                let had_value = entry.map_or_else(|| cache.mark_stale(&key), |e| e.mark_stale());
                assert_eq!(had_value, is_servable);
                return model.mark_stale(key);
            }
        }
        model.remove(key, Invalidated);
    }

    fn whole(&mut self, whole: Whole) {
        let Self { cache, model, .. } = self;
        match whole {
            Whole::Retain { keys } => {
                cache.retain(|key, _| keys >> key & 1 == 1);
                for key in 0..KEYS {
                    match model.value(key) {
                        Some(_) if keys >> key & 1 == 0 => model.remove(key, Invalidated),
                        _ => model.void_loads(key),
                    }
                }
            }
            Whole::InvalidateKeys { keys } => {
                let matches = |key: &Key| keys >> key & 1 == 1;
                cache.invalidate_keys_if(matches);
                (0..KEYS).filter(matches).for_each(|key| model.remove(key, Invalidated));
            }
            Whole::InvalidateTag(tag) => {
                let tag = usize::from(tag);
                cache.invalidate_tag(TAGS[tag]);
                model.invalidated_tags.push(tag);
                for key in 0..KEYS {
                    if model.value(key).is_some_and(|value| value.terms.tags[tag]) {
                        model.remove(key, Invalidated);
                    }
                }
            }
            Whole::Clear => {
                cache.invalidate_all();
                (0..KEYS).for_each(|key| model.remove(key, Invalidated));
            }
            Whole::Iterate => {
                let mut listed: Vec<_> = cache.iter().map(|(key, value)| (key, value.id)).collect();
                listed.sort_unstable();
                let fresh = (0..KEYS).filter_map(|key| Some((key, model.fresh(key)?)));
                assert_eq!(listed, fresh.collect::<Vec<_>>());
            }
            Whole::Hottest(limit) => {
                let limit = usize::from(limit % 8);
                let servable: BTreeSet<_> =
                    (0..KEYS).filter(|key| model.is_servable(*key)).collect();
                let hottest = cache.hottest_keys(limit);
                assert_eq!(hottest.len(), limit.min(servable.len()));
                assert_eq!(
                    servable.iter().filter(|key| hottest.contains(key)).count(),
                    hottest.len()
                );
            }
            Whole::SetCapacity(capacity) => {
                cache.set_capacity(capacity.get());
                model.capacity = capacity.get();
            }
            Whole::Maintain => {
                cache.maintain();
                model.sweep();
            }
        }
    }

    /// The cache must hold just what the model does, less victims that it had to evict.
    fn check(&mut self) {
        let Self { cache, model, .. } = self;
        let mut held = BTreeMap::new();
        cache.check_invariants(|key, value| _ = held.insert(*key, value.map(|value| value.id)));

        let (mut heaviest_victim, mut heaviest_missed) = (None, None);
        for key in (0..KEYS).filter(|key| !held.contains_key(key)) {
            // A full cache first clears out what the upkeep would.
            if model.is_spent(key) {
                if model.has_just_expired(key) {
                    heaviest_missed = heaviest_missed.max(model.value(key).map(|old| old.weight));
                }
                model.remove(key, Expired);
            } else if let Some(victim) = model.value(key) {
                assert!(!victim.terms.is_pinned, "a pinned value was evicted");
                heaviest_victim = heaviest_victim.max(Some(victim.weight));
                model.remove(key, Evicted);
            }
        }
        let expected = model.slots.keys().map(|&key| (key, model.value(key).map(|value| value.id)));
        assert_eq!(held, expected.collect());
        assert_eq!(cache.len(), held.values().flatten().count());
        assert_eq!((cache.weight(), cache.capacity()), (model.weight(), model.capacity));
        let is_all_pinned = (0..KEYS).filter_map(|key| model.value(key)).all(|v| v.terms.is_pinned);
        assert!(model.weight() <= model.capacity || is_all_pinned, "over capacity");
        if let Some(victim) = heaviest_victim {
            // A value that the search for expired ones missed may be evicted after a live one.
            let victim = victim.max(heaviest_missed.unwrap_or(0));
            assert!(model.weight() + victim > model.capacity, "evicted while the contents fit");
        }

        let mut departures = std::mem::take(&mut model.departures);
        for (_, cause) in &departures {
            match *cause {
                Evicted => self.counted[0] += 1,
                Expired => self.counted[1] += 1,
                _ => {}
            }
        }
        let stats = cache.stats();
        assert_eq!([stats.evictions, stats.expiries], self.counted);
        assert_eq!(stats.loads, model.loads_begun);
        assert_eq!(stats.loads_in_flight, self.leases.len() as u64);
        if let Some(heard) = &self.heard {
            let mut heard = std::mem::take(&mut *heard.lock().unwrap());
            heard.sort_by_key(|(id, _)| *id);
            departures.sort_by_key(|(id, _)| *id);
            assert_eq!(heard, departures, "the listener");
        }
        self.check_waiters();
    }
}
