//! Real threads that load, change and invalidate a few rows as fast as they can.
//!
//! The clock stands still, so no lease runs out, and a lost wake-up or permit is a hang.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

use futures::FutureExt;
use futures::executor::block_on;
use herdless::{Cache, Item, LoadOptions, Loader, LoadingCache, MockClock};

use crate::support::*;

const KEYS: u32 = 3;
const THREADS: u32 = 6;
const CALLS: u32 = 400;

#[derive(Default)]
struct Rows {
    versions: [AtomicU32; KEYS as usize],
    /// The latest version of each whose invalidation has returned.
    invalidated: [AtomicU32; KEYS as usize],
    loaders: [AtomicU32; KEYS as usize],
    most_loaders: AtomicU32,
}

impl Rows {
    fn read(&self, key: u32) -> Item<u32> {
        let loaders = &self.loaders[key as usize];
        self.most_loaders.fetch_max(loaders.fetch_add(1, SeqCst) + 1, SeqCst);
        let version = self.versions[key as usize].load(SeqCst);
        thread::yield_now();
        loaders.fetch_sub(1, SeqCst);
        Item::new(version).tag(key.to_string())
    }

    fn change(&self, cache: &Numbers, key: u32, way: u32) {
        let version = self.versions[key as usize].fetch_add(1, SeqCst) + 1;
        match way {
            0 => _ = cache.invalidate(&key),
            1 => cache.invalidate_tag(&key.to_string()),
            2 => cache.invalidate_keys_if(|other| *other == key),
            3 => cache.retain(|other, _| *other != key),
            _ => cache.invalidate_all(),
        }
        self.invalidated[key as usize].fetch_max(version, SeqCst);
    }

    fn load(&self, loading: &LoadingCache<u32, u32, Down>, key: u32, way: u32) -> u32 {
        let (cache, options) = (loading.cache(), LoadOptions::new());
        let load = |_| ok(self.read(key));
        let keys = [key, (key + 1) % KEYS];
        let many = |keys: Vec<u32>| ok(keys.into_iter().map(|key| (key, self.read(key))));
        match way {
            0 => cache.get_or_load_with(&key, options, load).unwrap().value,
            1 => cache.get_or_load_with(&key, options.timeout(secs(1)), load).unwrap().value,
            2 => {
                let call = cache.get_or_load_with_async(&key, options, |old| async { load(old) });
                block_on(call).unwrap().value
            }
            3 => cache.get_or_load_many_with(&keys, options, many).remove(0).unwrap().unwrap(),
            _ => loading.get(&key).unwrap(),
        }
    }
}

fn hammer(loading: &LoadingCache<u32, u32, Down>, rows: &Rows, seed: u32) {
    let mut random = fastrand::Rng::with_seed(seed.into());
    for _ in 0..CALLS {
        let (key, way) = (random.u32(..KEYS), random.u32(..5));
        match random.u32(..8) {
            0..3 => rows.change(loading.cache(), key, way),
            3 => drop(
                loading.cache().get_or_load_async(&key, pending::<Result<_, Down>>).now_or_never(),
            ),
            _ => {
                let least = rows.invalidated[key as usize].load(SeqCst);
                assert!(rows.load(loading, key, way) >= least, "a row outlived its invalidation");
            }
        }
    }
}

#[test]
fn no_row_outlives_its_invalidation_and_no_key_has_three_loaders() {
    for cap in [1, 2, 8] {
        let rows = Arc::new(Rows::default());
        let source = rows.clone();
        let builder = Cache::builder(100).clock(MockClock::new()).max_concurrent_loads(cap);
        // With no backoff, since a pause would never end.
        let loading = builder
            .backoff(millis(0), millis(0))
            .build_loading(Loader::blocking(move |key, _| ok(source.read(*key))))
            .unwrap();
        let start = |seed| {
            let (loading, rows) = (loading.clone(), rows.clone());
            Executor::Threads.start(move || hammer(&loading, &rows, seed), pending())
        };
        (0..THREADS).map(start).collect::<Vec<_>>().into_iter().for_each(Call::join);
        assert!(rows.most_loaders.load(SeqCst) <= 2);

        loading.cache().shut_down();
        let keys: Vec<_> = (KEYS..).take(cap + 1).collect();
        let hang =
            |key| Box::pin(loading.cache().get_or_load_async(key, pending::<Result<_, Down>>));
        let mut calls: Vec<_> = keys.iter().map(hang).collect();
        calls.iter_mut().for_each(|call| assert_eq!(call.now_or_never(), None));
        let stats = loading.cache().stats();
        assert_eq!(
            (stats.loads_in_flight, stats.loads_queued),
            (cap as u64, 1),
            "a place was lost or made"
        );
    }
}
