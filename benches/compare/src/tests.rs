//! Tests of the measuring code itself. None depends on speed.

use std::collections::HashSet;

use crate::common::distance::Distance;
use crate::common::driver::{Op, hasher};
use crate::common::figures::{Figure, median, medians};
use crate::common::keys::{CHUNK, Key, Stream};
use crate::common::paired::{BASELINE, FAR, NEAR, Turns, ratios, ratios_by_distance};
use crate::common::{quick, workload};
use crate::parts::{hit_ratio, replay};
use crate::roster::QUICK_CACHE;
use crate::trace_file::Trace;
use crate::weighted::{Setup, WeightedCache, exact_lru};

fn lru(capacity: u64) -> Box<dyn WeightedCache> {
    exact_lru(Setup { capacity, mean_weight: 1, cores: 2, hasher: hasher(0) })
}

#[test]
fn each_cell_gets_its_own_median() {
    assert_eq!(median([9.0, 1.0, 2.0, 4.0]), 3.0);
    let samples = [("a", 9.0), ("b", 5.0), ("a", 1.0), ("a", 2.0)];
    let samples = samples.map(|(column, value)| Figure::new("row", column, value));
    assert_eq!(medians(&samples), [Figure::new("row", "a", 2.0), Figure::new("row", "b", 5.0)]);
}

#[test]
fn a_ratio_is_taken_within_each_turn() {
    // The ratio of the two medians would be 1.
    let rates = [("ours", vec![2e6, 4e6, 1e6]), (QUICK_CACHE, vec![1e6, 2e6, 4e6])];
    let expected = [Figure::new("row", "ours", 2.0), Figure::new("row", BASELINE, 2.0)];
    assert_eq!(ratios("row", &rates), expected);
}

#[test]
fn unique_streams_repeat_no_key() {
    fn distinct<K: Key>() -> usize {
        let mut streams = [0, 1].map(Stream::<K>::unique);
        let chunks = (0..6).flat_map(|turn| streams[turn % 2].next_chunk().to_vec());
        chunks.collect::<HashSet<_>>().len()
    }
    assert_eq!([distinct::<u64>(), distinct::<String>()], [6 * CHUNK; 2]);
    assert_eq!(Stream::<String>::unique(0).next_chunk()[0].len(), 24);
}

#[test]
fn a_workload_that_does_not_do_as_named_fails() {
    let miss = workload::loading().into_iter().find(|one| one.name == "miss").unwrap();
    assert!(miss.check("cache", 10, 10).is_ok() && miss.check("cache", 10, 9).is_err());
    assert!(workload::READ.check("cache", 10, 1).is_err());
}

#[test]
fn quick_cache_counts_with_its_faster_hasher() {
    for (with_ahash, with_its_own) in [(1e6, 2e6), (2e6, 1e6)] {
        let rates = [("ours", 4e6), (QUICK_CACHE, with_ahash), (quick::OWN_HASHER, with_its_own)];
        let expected = [Figure::new("row", "ours", 2.0), Figure::new("row", BASELINE, 2.0)];
        assert_eq!(ratios("row", &rates.map(|(name, rate)| (name, vec![rate]))), expected);
    }
}

#[test]
fn a_turn_is_near_or_far_only_if_it_was_for_both_caches() {
    let (near, far) = (Some(Distance::Near), Some(Distance::Far));
    let turns = |rates: [f64; 4], distances: [_; 4]| Turns {
        rates: rates.into(),
        distances: distances.into(),
        ..Turns::default()
    };
    let ours = turns([2.0, 3.0, 50.0, 60.0], [near, far, near, None]);
    let baseline = turns([1.0; 4], [near, far, far, far]);
    let expected = [Figure::new("row", NEAR, 2.0), Figure::new("row", FAR, 3.0)];
    assert_eq!(ratios_by_distance("row", &ours, &baseline), expected);
}

#[test]
fn a_replay_sends_every_request_to_every_cache() {
    let requests: Vec<u64> = (0..70_000).map(|request| request / 2).collect();
    let outcomes = replay::replay(&[quick::ENTRANT; 2], &requests, 1 << 17, Op::LOAD, 2, 0);
    assert_eq!([outcomes[0].loads, outcomes[1].loads], [35_000; 2]);
}

#[test]
fn the_mean_of_speeds_is_geometric() {
    let figures = [("a", 0.5), ("b", 8.0)];
    let figures = figures.map(|(trace, value)| Figure::new(&replay::row(trace, 2, 2), "x", value));
    let mean = Figure::new(&replay::row(replay::ALL_TRACES, 2, 2), "x", 2.0);
    assert_eq!(replay::with_means(figures.into())[2..], [mean]);
}

#[test]
fn the_exact_lru_evicts_by_weight_and_recency() {
    // Key 3 pushes out key 2, which was read less recently than key 1.
    let trace = Trace { keys: vec![1, 2, 1, 3, 1, 2], sizes: vec![4; 6], distinct_keys: 3 };
    assert_eq!(hit_ratio::replay(&*lru(10), &trace), 100.0 * 2.0 / 6.0);
    // Between a write and its read come 20 other writes and 20 other reads.
    assert_eq!([41, 20].map(|capacity| hit_ratio::redeem(&*lru(capacity), 20)), [100.0, 0.0]);
}

#[test]
fn capacities_are_shares_of_the_distinct_keys() {
    assert_eq!(hit_ratio::capacities(2_529), [250, 505]);
    assert_eq!(hit_ratio::capacities(30_000), [300, 1_500, 6_000]);
}
