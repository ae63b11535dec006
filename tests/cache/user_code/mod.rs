//! Keys, values and callbacks that behave badly. Nothing may be dropped twice or leaked, and
//! the cache must stay usable.

mod callbacks;
mod census;
mod forgotten;
mod hashing;
mod layouts;
mod progress;
mod threads;
mod wakers;

fn assert_sound<K: Eq, V, S>(cache: &herdless::Cache<K, V, S>) {
    #[cfg(feature = "internals")]
    cache.check_invariants(|_, _| ());
    assert!(cache.weight() <= cache.capacity(), "{cache:?}");
    assert_eq!(cache.stats().loads_in_flight, 0);
}
