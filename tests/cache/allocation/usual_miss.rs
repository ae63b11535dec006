//! What a miss asks of the allocator.

use std::time::Duration;

use herdless::Cache;

const CAPACITY: usize = 4_096;
const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_usual_miss_allocates_only_its_key() {
    let builder = Cache::<String, u32>::builder(CAPACITY as u64).ttl(HOUR).jitter(0.1);
    let builder = builder.stale_while_revalidate(HOUR).stale_if_error(HOUR);
    let cache = builder.max_concurrent_loads(32).build().unwrap();
    let mut misses = (0..).map(|number| {
        let key = format!("key {number}");
        let miss = || assert_eq!(cache.get_or_load(key.as_str(), || Ok::<_, ()>(1)), Ok(1));
        allocation_counter::measure(miss).count_total
    });
    misses.by_ref().take(2 * CAPACITY).for_each(drop);
    // A few misses in a hundred also seal a batch of retired entries. The upkeep thread may take
    // the spare memory away during one run.
    let runs: Vec<_> = (0..10)
        .map(|_| misses.by_ref().take(1_000).filter(|blocks| *blocks == 1).count())
        .collect();
    println!("misses in 1,000 that allocated only their key: {runs:?}");
    assert!(runs.iter().any(|usual| *usual >= 950));
}
