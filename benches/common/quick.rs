//! quick_cache, which every ratio is taken against.

use std::convert::Infallible;
use std::hash::BuildHasher;

use ahash::RandomState;
use quick_cache::sync::Cache;
use quick_cache::{DefaultHashBuilder, UnitWeighter};

use super::driver::{Contender, Driver, Entrant, Op, each, each_async, load_async, missed};
use super::keys::Key;

pub const QUICK_CACHE: &str = "quick_cache";
/// With its default hasher. It runs beside the other, and only the faster of the two is reported.
pub const OWN_HASHER: &str = "quick_cache with its own hasher";

pub const ENTRANT: Entrant = Entrant { name: QUICK_CACHE, numbers: build, text: build };

pub const WITH_OWN_HASHER: Entrant =
    Entrant { name: OWN_HASHER, numbers: build_with_own_hasher, text: build_with_own_hasher };

struct QuickCache<K: Key, S>(Cache<K, K::Value, UnitWeighter, S>);

fn build<K: Key>(capacity: usize, hasher: RandomState, _: Op) -> Box<dyn Driver<K>> {
    let cache = Cache::with(capacity, capacity as u64, UnitWeighter, hasher, Default::default());
    Box::new(QuickCache(cache))
}

fn build_with_own_hasher<K: Key>(capacity: usize, _: RandomState, _: Op) -> Box<dyn Driver<K>> {
    Box::new(QuickCache::<K, DefaultHashBuilder>(Cache::new(capacity)))
}

impl<K: Key, S: BuildHasher + Clone + Send + Sync + 'static> Contender for QuickCache<K, S> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        self.0.get(key.borrowed())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.insert(key, value);
    }

    #[inline(always)]
    fn load(
        &self,
        key: &K,
        loader: impl FnOnce() -> Result<K::Value, Infallible>,
    ) -> Option<K::Value> {
        self.0.get_or_insert_with(key.borrowed(), loader).ok()
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        match op {
            Op::LoadAsync => each_async(keys, async |key, loads| {
                self.0.get_or_insert_async(key.borrowed(), load_async::<K>(loads)).await.ok()
            }),
            _ => each(keys, |_, key| missed(self.get(key))),
        }
    }
}
