//! What the fuzz targets have found.

use std::time::Duration;

use herdless::{Cache, MockClock};

#[test]
fn early_refresh_goes_by_the_ttl_and_not_by_the_idle_time() {
    let (clock, seconds) = (MockClock::new(), Duration::from_secs);
    let builder = Cache::builder(1).ttl(seconds(3600)).time_to_idle(seconds(10));
    let cache = builder.early_refresh(1.0).clock(clock.clone()).build().unwrap();
    for _ in 0..100 {
        let slow_load = || {
            clock.advance(seconds(4));
            Ok::<_, ()>(())
        };
        cache.get_or_load(&1, slow_load).unwrap();
        clock.advance(seconds(9));
    }
    assert_eq!(cache.stats().loads, 1);
}
