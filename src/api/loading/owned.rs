//! A `LoadingCache`'s loader, with what runs it.

use std::fmt;
use std::sync::Arc;

use super::Loader;
use crate::load::{Background, Batcher, OnFailure, OwnedLoad};
use crate::runtime::pool::Pool;
use crate::runtime::task::Task;
use crate::runtime::time::nanos;
use crate::runtime::util::contain_panic;
use crate::value::error::LoadError;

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

impl<K: Clone + Send + Sync + 'static, V: Send + 'static, E: 'static> Background<K, V, E>
    for &OwnedLoader<K, V, E>
{
    fn load(&self) -> OwnedLoad<K, V, E> {
        let (loader, pool) = (self.loader.clone(), self.pool.clone());
        OwnedLoad {
            timeout: nanos(loader.timeout),
            prepare: Box::new(|keys| {
                let keys = keys.into_iter().map(|(key, old)| (key.clone(), old)).collect();
                Box::pin(async move {
                    let load = || (loader.load)(keys, K::clone);
                    if let Some(pool) = pool { pool.load(load) } else { load() }.await
                })
            }),
        }
    }

    fn spawn(&self, task: Task) {
        OwnedLoader::spawn(self, task);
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
