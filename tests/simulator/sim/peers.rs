//! moka's and quick_cache's async loading calls, and no cache behind a pool of connections.
//!
//! Neither can run on a mock clock, so the adapter ends a value's TTL for them. Where the plan
//! caps herdless's loads, their loaders wait for a [`Pool`] with the same limits.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Once};

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::{BoxFuture, join_all};

use super::backend::Backend;
use super::front::{Front, NoCache, Pool};
use super::plan::{Plan, Settings, WriteKind};
use super::report::{Answer, Failure, Row};
use super::schedule::Request;
use super::{Key, Millis};

enum Library {
    Moka(moka::future::Cache<Key, Row>),
    QuickCache(Box<quick_cache::sync::Cache<Key, Row>>),
}

struct Peer {
    library: Library,
    backend: Arc<Backend>,
    settings: Settings,
    pool: Pool,
}

/// moka panics in a waiter that has seen 200 loads abandoned, which counts as a failed call.
fn hide_mokas_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.payload_as_str().is_some_and(|text| text.starts_with("Too many retries")) {
                hook(panic);
            }
        }));
    });
}

pub fn moka(plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
    hide_mokas_panics();
    let builder = moka::future::Cache::builder().max_capacity(plan.settings.capacity);
    Peer::front(Library::Moka(builder.support_invalidation_closures().build()), plan, backend)
}

pub fn quick_cache(plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
    let cache = quick_cache::sync::Cache::new(plan.settings.capacity as usize);
    Peer::front(Library::QuickCache(Box::new(cache)), plan, backend)
}

/// No cache, and as many connections as the plan's cap allows.
pub fn pool_alone(plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
    Arc::new(NoCache::new(plan, backend, Pool::new(&plan.settings)))
}

impl Peer {
    fn front(library: Library, plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
        let settings = plan.settings.clone();
        Arc::new(Self { library, backend, pool: Pool::new(&settings), settings })
    }

    /// The plan's TTL and jitter. The jitter is seeded by the row, so a row's expiry never changes.
    fn has_expired(&self, row: &Row) -> bool {
        let draw = 2.0 * fastrand::Rng::with_seed(row.read ^ (row.key << 32)).f64() - 1.0;
        self.settings.ttl.is_some_and(|ttl| {
            let ttl = (ttl as f64 * (1.0 + self.settings.jitter * draw)) as Millis;
            self.backend.executor.now() >= row.loaded_at + ttl
        })
    }

    async fn get_or_load(&self, key: Key, request: usize) -> Answer {
        let load = self.pool.run(self.backend.load_one(key, Some(request)));
        match &self.library {
            Library::Moka(cache) => {
                if cache.get(&key).await.is_some_and(|row| self.has_expired(&row)) {
                    cache.invalidate(&key).await;
                }
                cache.try_get_with(key, load).await.map_err(|failure| *failure)
            }
            Library::QuickCache(cache) => {
                cache.remove_if(&key, |row| self.has_expired(row));
                cache.get_or_insert_async(&key, load).await
            }
        }
    }
}

impl Front for Peer {
    fn get<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Vec<Answer>> {
        Box::pin(join_all(request.keys.iter().map(|key| {
            let answer = AssertUnwindSafe(self.get_or_load(*key, request.id)).catch_unwind();
            answer.map(|answer| answer.unwrap_or(Err(Failure::Unexpected)))
        })))
    }

    fn write(&self, kind: WriteKind, row: Row) -> bool {
        let covers = move |other: &Key| kind.covers(row.key, *other);
        match (&self.library, kind) {
            (Library::Moka(cache), WriteKind::Insert) => block_on(cache.insert(row.key, row)),
            // Neither can refresh in the background, and the old value may still be served.
            (_, WriteKind::Refresh) => {}
            _ if kind.is_unrelated() => {}
            (Library::Moka(cache), _) if !kind.is_wide() => block_on(cache.invalidate(&row.key)),
            // Neither has tags, so a wider write is an invalidation by predicate.
            (Library::Moka(cache), _) => {
                cache.invalidate_entries_if(move |key, _| covers(key)).expect("it is enabled");
            }
            (Library::QuickCache(cache), WriteKind::Insert) => cache.insert(row.key, row),
            (Library::QuickCache(cache), _) if !kind.is_wide() => _ = cache.remove(&row.key),
            (Library::QuickCache(cache), _) => cache.retain(|key, _| !covers(key)),
        }
        true
    }
}
