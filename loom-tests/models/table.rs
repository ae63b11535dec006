//! The table as a map: every race must end as some order of its calls would.
//!
//! Keys in the same hundred have the same hash. Each race is explored twice: with
//! no pins, whose fences would hide a weak ordering, and with memory reused at once.

use std::collections::{BTreeMap, BTreeSet};

use herdless::Update;
use herdless_shim::{Pins, atomics_made_in_race, race};

use crate::Model;
use crate::fixture::{self, Cache};
use crate::orders::interleavings;
use crate::token::Token;

/// Small enough that each retired entry is a batch of its own.
const CAPACITY: u64 = 16;
const FIRST: u32 = 1;

/// One more key makes the table grow.
const NEARLY_FULL: &[u32] = &[0, 100, 200, 300];
/// One more makes it split into two shards.
const LARGE: &[u32] = &[0, 100, 200, 300, 500, 600, 700, 800, 900];
/// The first is alone in its shard, which will shrink. The others keep theirs as it is.
const SPARSE: &[u32] = &[0, 200, 400];
/// They fill their bucket.
const FULL_BUCKET: &[u32] = &[0, 1, 2, 3, 4, 5, 6];
/// The last of them does not fit the bucket.
const OVERFLOWING: &[u32] = &[0, 1, 2, 3, 4, 5, 6, 7];

#[derive(Clone, Copy, Debug)]
enum Op {
    Get(u32),
    Insert(u32, u32),
    InsertIfAbsent(u32, u32),
    Increment(u32),
    Remove(u32),
    Clear,
    /// Answers with the number of entries.
    Scan,
    Maintain,
}

type Map = BTreeMap<u32, u32>;
type Outcome = (Vec<Vec<Option<u32>>>, Map);
type Race = (&'static str, &'static [u32], &'static [&'static [Op]]);

use Op::*;

const RACES: &[Race] = &[
    ("admission", &[], &[&[Get(0), Get(0)], &[Insert(0, 2)]]),
    ("admission", &[1], &[&[Insert(0, 2)], &[Insert(0, 3)]]),
    ("admission", &[1], &[&[InsertIfAbsent(0, 2)], &[InsertIfAbsent(0, 3)]]),
    ("admission", &[], &[&[Insert(0, 2)], &[Insert(0, 3)]]),
    ("admission", &[], &[&[Insert(0, 2)], &[Insert(100, 3)]]),
    ("admission", &[], &[&[Insert(0, 2)], &[Insert(1, 3)]]),
    ("admission", &[], &[&[Increment(0)], &[Increment(0)]]),
    ("overwrite", &[0], &[&[Get(0), Get(0)], &[Insert(0, 2), Insert(0, 3)]]),
    ("overwrite", &[0], &[&[Increment(0)], &[Increment(0), Increment(0)]]),
    ("removal", &[0, 1], &[&[Get(1)], &[Remove(0), Remove(1)]]),
    ("removal", &[0], &[&[Remove(0)], &[Remove(0)]]),
    ("removal", &[0], &[&[Insert(0, 2), Get(0)], &[Remove(0)]]),
    ("removal", &[], &[&[Clear], &[Insert(0, 2)]]),
    ("slot reuse", &[0], &[&[Get(0)], &[Remove(0), Insert(1, 2)]]),
    ("slot reuse", &[0], &[&[Get(0), Get(0)], &[Remove(0), Insert(0, 2)]]),
    ("slot reuse", &[0], &[&[Remove(0)], &[Remove(0), Insert(0, 2)]]),
    ("slot reuse", &[0], &[&[Remove(0)], &[Insert(100, 2), Get(100)]]),
    ("overflow", OVERFLOWING, &[&[Get(7)], &[Remove(0), Insert(8, 2)]]),
    ("overflow", FULL_BUCKET, &[&[InsertIfAbsent(7, 2)], &[InsertIfAbsent(7, 3)]]),
    ("growth", NEARLY_FULL, &[&[Get(0)], &[Insert(400, 2)]]),
    ("growth", NEARLY_FULL, &[&[Get(400)], &[Insert(400, 2)]]),
    ("growth", NEARLY_FULL, &[&[Insert(0, 3)], &[Insert(400, 2)]]),
    ("growth", NEARLY_FULL, &[&[Scan], &[Insert(400, 2)]]),
];

/// Too long to explore without a bound.
const LONG_RACES: &[Race] = &[
    ("slot reuse", &[0], &[&[Insert(0, 3)], &[Remove(0), Insert(1, 2)]]),
    ("growth", NEARLY_FULL, &[&[Remove(0), Get(0)], &[Insert(400, 2)]]),
    ("overflow", OVERFLOWING, &[&[Insert(8, 3)], &[Remove(0), Insert(8, 2)]]),
    ("growth", NEARLY_FULL, &[&[Insert(500, 3)], &[Insert(400, 2)]]),
    ("split", LARGE, &[&[Get(0), Get(100), Get(200)], &[Insert(400, 2)]]),
    ("split", LARGE, &[&[Insert(0, 3)], &[Insert(400, 2)]]),
    ("split", LARGE, &[&[Remove(100)], &[Insert(400, 2)]]),
    ("shrinking", SPARSE, &[&[Get(0)], &[Maintain]]),
    ("shrinking", SPARSE, &[&[Insert(0, 3)], &[Maintain]]),
    ("shrinking", SPARSE, &[&[Remove(0)], &[Maintain]]),
    ("shrinking", SPARSE, &[&[Scan], &[Maintain]]),
    ("overflow", OVERFLOWING, &[&[Remove(7)], &[Insert(8, 2), Get(8)]]),
    ("growth", NEARLY_FULL, &[&[Insert(400, 3)], &[Insert(400, 2)]]),
];

/// Too long even for that.
const LONGEST_RACE: Race = ("shrinking", &[0], &[&[Insert(100, 2)], &[Maintain]]);

pub fn models() -> Vec<Model> {
    let with_reuse = |race| model(race, ", reusing memory").with_pins(Pins::On);
    let long = LONG_RACES.iter().map(|&race| model(race, "").bounded(3));
    let reusing = RACES.iter().chain(LONG_RACES).map(|&race| with_reuse(race).bounded(2));
    let shards = Model::showing("table growth: one shard | another", [()], two_shards).bounded(1);
    let longest = [model(LONGEST_RACE, ""), with_reuse(LONGEST_RACE)].map(|it| it.bounded(2));
    let long = long.chain(longest);
    long.chain(reusing).chain(RACES.iter().map(|&race| model(race, ""))).chain([shards]).collect()
}

/// Each resize puts its generation in the directory, and keeps the other's.
fn two_shards() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    (0..18).for_each(|hundreds| fixture::insert(&cache, hundreds * 100, FIRST));
    let keys = [0, 1].map(|half| {
        let in_half = |&key: &u32| fixture::hash(key) >> 31 == half;
        (20..).map(|hundreds| hundreds * 100).find(in_half).unwrap()
    });
    race(2, |thread| fixture::insert(&cache, keys[thread], FIRST))?;
    // This also finds a shard whose resize came to nothing.
    cache.check_invariants(|_, _| ());
    assert!(cache.len() == 20 && atomics_made_in_race() > 2 * 3 * 8, "a shard kept its size");
    Some(())
}

fn model((topic, residents, threads): Race, variant: &str) -> Model {
    let calls = threads.iter().map(|ops| format!("{ops:?}").to_lowercase()).collect::<Vec<_>>();
    let name = format!("table {topic}{variant}: {}", calls.join(" | ").replace(['[', ']'], ""));
    Model::showing(name, specified(residents, threads), move || {
        let (cache, _) = fixture::warm(fixture::builder(CAPACITY), threads.len());
        residents.iter().for_each(|&key| fixture::insert(&cache, key, FIRST));
        if topic == "shrinking" {
            let is_apart = |&key| (fixture::hash(key) ^ fixture::hash(residents[0])) >> 31 == 1;
            assert!(residents[1..].iter().all(is_apart), "the key's own shard would not shrink");
            let passing = (10..22).map(|hundreds| hundreds * 100);
            passing.clone().for_each(|key| fixture::insert(&cache, key, FIRST));
            passing.for_each(|key| _ = cache.invalidate(&Token::new(key)));
        }
        let calls = |thread: usize| threads[thread].iter().map(|op| op.on_cache(&cache)).collect();
        let answers = race(threads.len(), calls)?;
        let mut map = Map::new();
        cache.check_invariants(|key, value| _ = map.insert(key.label(), value.unwrap().label()));
        // A bucket is eight atomics, and an entry two.
        let should_resize = topic == "shrinking"
            || (["growth", "split"].contains(&topic) && map.len() > residents.len());
        assert!(!should_resize || atomics_made_in_race() > 8, "the table kept its size");
        Some((answers, map))
    })
}

fn specified(residents: &[u32], threads: &[&[Op]]) -> BTreeSet<Outcome> {
    let outcome = |order: Vec<(usize, usize)>| {
        let mut map = residents.iter().map(|&key| (key, FIRST)).collect();
        let mut answers = vec![Vec::new(); threads.len()];
        for (thread, step) in order {
            answers[thread].push(threads[thread][step].on_map(&mut map));
        }
        (answers, map)
    };
    let steps: Vec<_> = threads.iter().map(|ops| ops.len()).collect();
    interleavings(&steps).into_iter().map(outcome).collect()
}

impl Op {
    fn on_map(self, map: &mut Map) -> Option<u32> {
        match self {
            Get(key) => map.get(&key).copied(),
            Insert(key, value) => map.insert(key, value).and(None),
            InsertIfAbsent(key, value) => map.get(&key).copied().or_else(|| map.insert(key, value)),
            Increment(key) => Some(*map.entry(key).and_modify(|value| *value += 1).or_insert(1)),
            Remove(key) => map.remove(&key),
            Clear => {
                map.clear();
                None
            }
            Scan => Some(map.len() as u32),
            Maintain => None,
        }
    }

    fn on_cache(self, cache: &Cache) -> Option<u32> {
        let next = |old: Option<&Token>| Update::Set(Token::new(old.map_or(0, Token::label) + 1));
        let value = match self {
            Get(key) => cache.get(&Token::new(key)),
            Insert(key, value) => {
                fixture::insert(cache, key, value);
                None
            }
            InsertIfAbsent(key, value) => {
                cache.insert_if_absent(Token::new(key), Token::new(value))
            }
            Increment(key) => cache.update(Token::new(key), next),
            Remove(key) => cache.remove(&Token::new(key)),
            Clear => {
                cache.invalidate_all();
                None
            }
            Scan => return Some(cache.iter().count() as u32),
            Maintain => {
                cache.maintain();
                None
            }
        };
        value.map(|value| value.label())
    }
}
