//! moka: its blocking cache, and its async one for the async loading call.

use std::convert::Infallible;

use ahash::RandomState;
use futures::executor::block_on;
use moka::{future, sync};

use crate::common::driver::{Contender, Driver, Entrant, Op, TTL, each_async, load_async};
use crate::common::keys::Key;

pub const ENTRANT: Entrant = Entrant { name: "moka", numbers: build, text: build };

struct Blocking<K: Key>(sync::Cache<K, K::Value, RandomState>);

struct Async<K: Key>(future::Cache<K, K::Value, RandomState>);

fn build<K: Key>(capacity: usize, hasher: RandomState, op: Op) -> Box<dyn Driver<K>> {
    if op == Op::LoadAsync {
        let builder = future::Cache::builder().max_capacity(capacity as u64).time_to_live(TTL);
        return Box::new(Async(builder.build_with_hasher(hasher)));
    }
    let builder = sync::Cache::builder().max_capacity(capacity as u64).time_to_live(TTL);
    Box::new(Blocking(builder.build_with_hasher(hasher)))
}

impl<K: Key> Contender for Blocking<K> {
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
        self.0.try_get_with_by_ref(key.borrowed(), loader).ok()
    }

    fn finish_pending(&self) {
        self.0.run_pending_tasks();
    }
}

impl<K: Key> Driver<K> for Async<K> {
    fn run(&self, op: Op, keys: &[K]) -> usize {
        assert_eq!(op, Op::LoadAsync);
        each_async(keys, async |key, loads| {
            self.0.try_get_with_by_ref(key.borrowed(), load_async::<K>(loads)).await.ok()
        })
    }

    fn settle(&self) {
        block_on(self.0.run_pending_tasks());
    }
}
