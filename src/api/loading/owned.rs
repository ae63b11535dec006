//! A `LoadingCache`'s loader, with what runs it.

use std::fmt;
use std::sync::Arc;

use super::Loader;
use crate::load::{Background, Batcher, Load, Loading, OnFailure};
use crate::runtime::pool::Pool;
use crate::runtime::task::Task;
use crate::runtime::time::{Nanos, nanos};
use crate::runtime::util::contain_panic;
use crate::value::error::LoadError;
use crate::value::item::Previous;

pub(super) struct OwnedLoader<K, V, E> {
    loader: Arc<Loader<K, V, E>>,
    /// `Some` for a blocking loader.
    pool: Option<Arc<Pool>>,
    batcher: Option<Arc<Batcher<K, V, E>>>,
}

impl<K, V, E> OwnedLoader<K, V, E> {
    pub fn new(loader: Loader<K, V, E>, threads: Option<usize>) -> Self {
        Self {
            // One more thread, for the tasks that only keep time.
            pool: threads.map(|threads| Pool::new(threads.saturating_add(1))),
            batcher: loader.batching.map(|(largest, delay)| Batcher::new(largest, nanos(delay))),
            loader: Arc::new(loader),
        }
    }

    pub fn spawn(&self, task: Task) {
        if let Some(pool) = &self.pool {
            pool.spawn(task);
        } else if let Some(spawner) = &self.loader.spawner {
            spawner(task);
        }
    }
}

impl<K: Clone + Send + Sync + 'static, V: 'static, E: 'static> Background<K, V, E>
    for &OwnedLoader<K, V, E>
{
    type Loader = Arc<Loader<K, V, E>>;

    fn loader(&self) -> Self::Loader {
        self.loader.clone()
    }

    fn spawn(&self, task: Task) {
        OwnedLoader::spawn(self, task);
    }

    fn blocks(&self) -> bool {
        self.pool.is_some()
    }

    fn on_failure(&self, key: &K) -> Option<OnFailure<E>> {
        self.loader.on_failure.as_ref()?;
        let (loader, key) = (self.loader.clone(), key.clone());
        Some(Arc::new(move |error: &LoadError<E>| {
            loader.on_failure.iter().for_each(|report| contain_panic(|| report(&key, error)));
        }))
    }

    fn batcher(&self) -> Option<&Arc<Batcher<K, V, E>>> {
        self.batcher.as_ref()
    }
}

impl<K: Clone + 'static, V: 'static, E: 'static> Load<K, V, E> for Arc<Loader<K, V, E>> {
    fn timeout(&self) -> Nanos {
        nanos(self.timeout)
    }

    fn load(self, keys: Vec<(&K, Option<Previous<V>>)>) -> Loading<V, E> {
        (self.load)(keys, K::clone)
    }
}

impl<K, V, E> Clone for OwnedLoader<K, V, E> {
    fn clone(&self) -> Self {
        Self { loader: self.loader.clone(), pool: self.pool.clone(), batcher: self.batcher.clone() }
    }
}

impl<K, V, E> fmt::Debug for OwnedLoader<K, V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.loader.fmt(f)
    }
}
