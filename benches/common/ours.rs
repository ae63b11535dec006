//! herdless as a contender.

#[path = "settings.rs"]
pub mod settings;

use std::convert::Infallible;

use ahash::RandomState;
use herdless::Cache;

use crate::common::driver::{
    BATCH, Contender, Driver, Entrant, Op, TTL, each, each_async, load_async, missed,
};
use crate::common::keys::Key;

pub const ENTRANT: Entrant = Entrant { name: "herdless", numbers: build, text: build };

struct Herdless<K: Key>(Cache<K, K::Value, RandomState>);

/// Loading calls get the recommended settings, and plain calls a TTL alone.
fn build<K: Key>(capacity: usize, hasher: RandomState, op: Op) -> Box<dyn Driver<K>> {
    let builder = if op.is_loading() {
        settings::recommended(capacity as u64)
    } else {
        Cache::builder(capacity as u64).ttl(TTL).count_hits(op == Op::CountedGet)
    };
    Box::new(Herdless(builder.hasher(hasher).build().expect("the settings are valid")))
}

impl<K: Key> Contender for Herdless<K> {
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
        self.0.get_or_load(key.borrowed(), loader).ok()
    }

    fn finish_pending(&self) {
        self.0.maintain();
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        let batches = keys.chunks(BATCH);
        match op {
            Op::LoadAsync => each_async(keys, async |key, loads| {
                self.0.get_or_load_async(key.borrowed(), move || load_async::<K>(loads)).await.ok()
            }),
            Op::Closure => each(keys, |_, key| missed(self.0.read(key.borrowed(), Clone::clone))),
            Op::ViewEach => each(keys, |_, key| missed(self.0.pin().get(key.borrowed()).cloned())),
            Op::Pinned => batches
                .map(|batch| {
                    let view = self.0.pin();
                    each(batch, |_, key| missed(view.get(key.borrowed()).cloned()))
                })
                .sum(),
            Op::Batch => batches
                .map(|batch| {
                    let view = self.0.pin();
                    let found = view.get_many(batch.iter().map(K::borrowed));
                    found.map(|found| missed(found.cloned())).sum::<usize>()
                })
                .sum(),
            Op::BatchVec => batches
                .map(|batch| {
                    let found = self.0.get_many(batch.iter().map(K::borrowed));
                    found.into_iter().map(missed).sum::<usize>()
                })
                .sum(),
            _ => unreachable!("{op:?} has a shared loop"),
        }
    }
}
