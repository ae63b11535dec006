//! What stands between the clients and the backend: herdless by each of its routes, or nothing.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use herdless::{Cache, Item, LoadError, LoadOptions, Loader, LoadingCache, Stats};
use tokio::sync::Semaphore;

use super::Key;
use super::backend::Backend;
use super::plan::{GiveUp, Plan, Route, Settings, WriteKind, group_of};
use super::report::{Answer, Failure, Row};
use super::schedule::Request;

const UNUSED_KEY: Key = Key::MAX;

pub trait Front: Send + Sync {
    /// One answer for each key of the request.
    fn get<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Vec<Answer>>;

    /// Tells the cache that `row` has changed. False if a conditional write found nothing to do.
    fn write(&self, kind: WriteKind, row: Row) -> bool;

    /// Whether it ends a call with [`GiveUp::Timeout`] by itself.
    fn has_timeouts(&self) -> bool {
        false
    }

    fn maintain(&self) {}

    fn stats(&self) -> Option<Stats> {
        None
    }
}

/// Makes a front for a run.
pub type Build = fn(&Plan, Arc<Backend>) -> Arc<dyn Front>;

/// What the others have in place of herdless's load cap and its queue.
pub struct Pool {
    connections: Semaphore,
    /// For those that have a connection, and those that wait for one.
    places: Semaphore,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        let sizes = settings.max_concurrent_loads.map(|cap| [cap, cap + settings.max_queued_loads]);
        let [connections, places] =
            sizes.unwrap_or([Semaphore::MAX_PERMITS; 2]).map(Semaphore::new);
        Self { connections, places }
    }

    pub async fn run<T>(
        &self,
        query: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let _place = self.places.try_acquire().map_err(|_| Failure::Overloaded)?;
        let _connection = self.connections.acquire().await;
        query.await
    }
}

/// Sends every request to the backend.
pub struct NoCache {
    backend: Arc<Backend>,
    has_batch_loader: bool,
    pool: Pool,
}

impl NoCache {
    pub fn new(plan: &Plan, backend: Arc<Backend>, pool: Pool) -> Self {
        Self { backend, has_batch_loader: plan.clients.routes.contains(&Route::Batch), pool }
    }

    async fn query(&self, keys: Vec<Key>, request: usize) -> Vec<Answer> {
        let count = keys.len();
        match self.pool.run(self.backend.load(keys, Some(request))).await {
            Ok(rows) => rows.into_iter().map(Ok).collect(),
            Err(failure) => vec![Err(failure); count],
        }
    }
}

#[allow(dead_code, reason = "only the example runs it")]
pub fn no_cache(plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
    Arc::new(NoCache::new(plan, backend, Pool::new(&Settings::default())))
}

impl Front for NoCache {
    fn get<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Vec<Answer>> {
        let Request { keys, id, .. } = request;
        // It has the loader that the cache would have, which here takes one key.
        if request.route == Route::LoadingBulk && !self.has_batch_loader {
            let queries = join_all(keys.iter().map(|key| self.query(vec![*key], *id)));
            return Box::pin(async { queries.await.concat() });
        }
        Box::pin(self.query(keys.clone(), *id))
    }

    fn write(&self, _: WriteKind, _: Row) -> bool {
        true
    }
}

/// One cache serves every route, so that a plan can mix them.
pub struct Herdless {
    loading: LoadingCache<Key, Row, Failure, ahash::RandomState>,
    backend: Arc<Backend>,
    /// Makes a row into the item to store.
    item: fn(Row) -> Item<Row>,
}

/// The error type of every second loader, where a plan asks for two.
struct OtherError(Failure);

impl From<Failure> for OtherError {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl From<&OtherError> for Failure {
    fn from(error: &OtherError) -> Self {
        error.0
    }
}

impl From<&Failure> for Failure {
    fn from(failure: &Failure) -> Self {
        *failure
    }
}

pub fn herdless(plan: &Plan, backend: Arc<Backend>) -> Arc<dyn Front> {
    let (settings, millis) = (&plan.settings, Duration::from_millis);
    let mut builder = Cache::builder(settings.capacity)
        .clock(backend.executor.clock())
        .hasher(ahash::RandomState::with_seeds(plan.seed, 1, 2, 3))
        .jitter(settings.jitter)
        .refresh_ahead(settings.refresh_ahead)
        .stale_while_revalidate(millis(settings.stale_while_revalidate))
        .stale_if_error(millis(settings.stale_if_error))
        .backoff(millis(50), millis(settings.longest_backoff))
        .max_queued_loads(settings.max_queued_loads);
    if let Some(ttl) = settings.ttl {
        builder = builder.ttl(millis(ttl));
    }
    if let Some(lease) = settings.lease {
        builder = builder.lease(millis(lease));
    }
    if let Some(cap) = settings.max_concurrent_loads {
        builder = builder.max_concurrent_loads(cap);
    }
    let item = if settings.has_tags { tagged } else { Item::new };
    let (executor, source) = (backend.executor.clone(), backend.clone());
    let spawner = move |task| executor.spawn(task);
    let loader = if plan.clients.routes.contains(&Route::Batch) {
        let (largest, delay) = (settings.largest_batch, millis(settings.batch_delay));
        Loader::spawned_batch(spawner, largest, delay, move |keys| {
            let source = source.clone();
            async move { Ok(items(source.load(keys, None).await?, item)) }
        })
    } else {
        Loader::spawned(spawner, move |key, _| {
            let source = source.clone();
            async move { source.load_one(key, None).await.map(item) }
        })
    };
    let loader = loader.timeout(millis(settings.loader_timeout)).on_failure(|_, _| {});
    let loading = builder.build_loading(loader).expect("valid settings");
    Arc::new(Herdless { loading, backend, item })
}

fn items(rows: Vec<Row>, item: fn(Row) -> Item<Row>) -> Vec<(Key, Item<Row>)> {
    rows.into_iter().map(|row| (row.key, item(row))).collect()
}

fn tag_of(key: Key) -> String {
    format!("group {}", group_of(key))
}

fn tagged(row: Row) -> Item<Row> {
    Item::new(Row { is_tagged: true, ..row }).tag(tag_of(row.key))
}

fn options(request: &Request) -> LoadOptions {
    let options = match request.give_up {
        GiveUp::Drop => LoadOptions::new(),
        GiveUp::Timeout => LoadOptions::new().timeout(Duration::from_millis(request.timeout)),
    };
    if request.is_fresh_only { options.fresh_only() } else { options }
}

fn failure<E>(error: LoadError<E>) -> Failure
where
    Failure: for<'e> From<&'e E>,
{
    match error {
        LoadError::Failed(error) => Failure::from(&*error),
        LoadError::Timeout => Failure::Timeout,
        LoadError::Overloaded => Failure::Overloaded,
        LoadError::Recursive => Failure::Recursive,
        _ => Failure::Unexpected,
    }
}

fn bulk_answers<E>(results: Vec<Result<Option<Row>, LoadError<E>>>) -> Vec<Answer>
where
    Failure: for<'e> From<&'e E>,
{
    let answer =
        |result: Result<Option<Row>, _>| result.map_err(failure::<E>)?.ok_or(Failure::Unexpected);
    results.into_iter().map(answer).collect()
}

impl Herdless {
    /// Brings a loader with the error type `E`, if the route brings one.
    async fn get_by<E>(&self, route: Route, request: &Request) -> Vec<Answer>
    where
        E: From<Failure> + Send + Sync + 'static,
        Failure: for<'e> From<&'e E>,
    {
        let (cache, backend, item) = (self.loading.cache(), &self.backend, self.item);
        let (key, id, options) = (request.keys[0], Some(request.id), options(request));
        let served = match route {
            Route::Closure => {
                let load = |_| async { Ok(item(backend.load_one(key, id).await?)) };
                cache.get_or_load_with_async(&key, options, load).await.map_err(failure::<E>)
            }
            Route::Spawn => {
                let (spawner, source) = (|task| backend.executor.spawn(task), backend.clone());
                let load = move |_| async move { Ok(item(source.load_one(key, None).await?)) };
                cache.get_or_spawn(&key, options, spawner, load).await.map_err(failure::<E>)
            }
            Route::Loading | Route::Batch => {
                self.loading.get_with_async(&key, options).await.map_err(failure::<Failure>)
            }
            Route::Bulk => {
                let load = |keys| async move { Ok(items(backend.load(keys, id).await?, item)) };
                let results = cache.get_or_load_many_with_async(&request.keys, options, load);
                return bulk_answers::<E>(results.await);
            }
            Route::LoadingBulk => {
                return bulk_answers::<Failure>(self.loading.get_many_async(&request.keys).await);
            }
        };
        vec![served.map(|served| served.value)]
    }
}

impl Front for Herdless {
    fn get<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Vec<Answer>> {
        match (request.has_other_error_type, request.route) {
            (false, route) => Box::pin(self.get_by::<Failure>(route, request)),
            // The cache's own loader has one error type, so the other comes in a closure.
            (true, Route::Loading | Route::Batch) => {
                Box::pin(self.get_by::<OtherError>(Route::Closure, request))
            }
            (true, Route::LoadingBulk) => Box::pin(self.get_by::<OtherError>(Route::Bulk, request)),
            (true, route) => Box::pin(self.get_by::<OtherError>(route, request)),
        }
    }

    fn write(&self, kind: WriteKind, row: Row) -> bool {
        let (cache, key) = (self.loading.cache(), row.key);
        match kind {
            WriteKind::Insert => cache.insert_item(key, (self.item)(row)),
            WriteKind::Invalidate => _ = cache.invalidate(&key),
            WriteKind::Remove => _ = cache.remove(&key),
            WriteKind::InvalidateIf => return cache.invalidate_if(&key, |old| old.read < row.read),
            WriteKind::MarkStale => _ = cache.mark_stale(&key),
            WriteKind::Refresh => self.loading.refresh(&key),
            WriteKind::InvalidateTag => cache.invalidate_tag(&tag_of(key)),
            WriteKind::InvalidateKeys | WriteKind::UnusedPredicate => {
                cache.invalidate_keys_if(|other| kind.covers(key, *other))
            }
            WriteKind::Retain => cache.retain(|other, _| !kind.covers(key, *other)),
            WriteKind::InvalidateAll => cache.invalidate_all(),
            WriteKind::UnusedTag => cache.invalidate_tag(&format!("unused {}", row.read)),
            WriteKind::UnusedKey => _ = cache.invalidate(&UNUSED_KEY),
        }
        true
    }

    fn has_timeouts(&self) -> bool {
        true
    }

    fn stats(&self) -> Option<Stats> {
        Some(self.loading.cache().stats())
    }

    fn maintain(&self) {
        self.loading.cache().maintain();
    }
}
