//! `EvictionPolicy::LoadTime` keeps what saves the backend most.

use std::time::Duration;

use fastrand::Rng;
use futures::executor::block_on;
use herdless::{EvictionPolicy, Item, MockClock};

use super::workloads::*;

/// Asks for a key, and spends `cost` on the clock if it is missing.
type Ask = fn(&Cache, &MockClock, u64, u32, Duration);

const ASKS: [Ask; 4] = [
    |cache, clock, key, value, cost| {
        cache.get_or_load(&key, || Ok::<_, ()>(value).inspect(|_| clock.advance(cost))).unwrap();
    },
    |cache, clock, key, value, cost| {
        let load = || async { Ok::<_, ()>(value).inspect(|_| clock.advance(cost)) };
        block_on(cache.get_or_load_async(&key, load)).unwrap();
    },
    |cache, _, key, value, cost| {
        if cache.get(&key).is_none() {
            cache.insert_item(key, Item::new(value).cost(cost));
        }
    },
    |cache, _, key, value, cost| {
        cache.entry(&key).get_or_load_with(|_| Ok::<_, ()>(Item::new(value).cost(cost))).unwrap();
    },
];

fn build(builder: Builder, policy: EvictionPolicy) -> (Cache, MockClock) {
    let clock = MockClock::new();
    (builder.eviction_policy(policy).clock(clock.clone()).build().unwrap(), clock)
}

/// One key in twenty is a hundred times as slow.
fn cost(key: u64) -> Duration {
    Duration::from_millis(if Rng::with_seed(key).u32(..20) == 0 { 200 } else { 2 })
}

#[test]
fn slow_keys_are_kept_whether_their_cost_is_timed_or_stated() {
    let keys = zipf(5_000, 20_000);
    let spent = |(builder, value): (Builder, u32), policy, ask: Ask| -> Duration {
        let (cache, clock) = build(builder, policy);
        let spend = |&key: &u64| {
            let spent = if cache.contains_key(&key) { Duration::ZERO } else { cost(key) };
            ask(&cache, &clock, key, value, cost(key));
            spent
        };
        let spent = keys.iter().map(spend).sum();
        check_books(&cache);
        spent
    };
    let blind = spent((counted(300, 2), 1), EvictionPolicy::Adaptive, ASKS[2]);
    let counts = ASKS.map(|ask| ((counted(300, 2), 1), ask));
    for (kind, ask) in counts.into_iter().chain([((weighted(300_000, 2), KB), ASKS[0])]) {
        let aware = spent(kind, EvictionPolicy::LoadTime, ask);
        assert!(aware < blind * 7 / 10, "{aware:?} against {blind:?}");
    }
}

#[test]
fn values_with_no_cost_or_the_same_hit_as_by_default() {
    let keys = zipf(10_000, 20_000);
    let default = hit_ratio(&counted(250, 2).build().unwrap(), &keys, |_| 1);
    let same: Store =
        |cache, key, value| cache.insert_item(key, Item::new(value).cost(Duration::MAX));
    for store in [INSERT, same] {
        let (cache, _) = build(counted(250, 2), EvictionPolicy::LoadTime);
        let ratio = percent(keys.iter().map(|&key| request(&cache, key, 1, store)));
        assert!(ratio > default - 1.0, "{ratio} against {default}");
    }
}

#[test]
fn one_slow_load_does_not_keep_a_cold_value_for_ever() {
    let (cache, clock) = build(counted(100, 2), EvictionPolicy::LoadTime);
    let (ask, usual) = (ASKS[0], Duration::from_millis(2));
    let mut keys = zipf(1_000, 200_000).into_iter();
    for key in keys.by_ref().take(1_000) {
        ask(&cache, &clock, key, 1, usual);
        ask(&cache, &clock, u64::MAX, 1, Duration::from_secs(3_600));
    }
    assert!(cache.contains_key(&u64::MAX));
    assert!(keys.any(|key| {
        ask(&cache, &clock, key, 1, usual);
        !cache.contains_key(&u64::MAX)
    }));
}
