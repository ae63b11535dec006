//! One face for all the ways to call a cache.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use futures::executor::block_on;
use herdless::{
    Cache, Claim, Item, LoadError, LoadOptions, Loader, LoadingCache, MockClock, Served,
};

use super::backend::Backend;
use super::{
    Builder, Call, Down, Executor, KEY, Numbers, Query, Reply, TTL, Value, patiently, until,
};

/// Which loading call a mode makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// `get_or_load`.
    Own,
    /// `get_or_load_many_with`.
    Bulk,
    /// `claim`, in a loop.
    Manual,
    /// `get_or_spawn`.
    Spawned,
    /// A `LoadingCache`'s `get`.
    Owned,
    /// A `LoadingCache`'s `get_many`, with a batch loader.
    Batch,
    /// `get_or_load` on a cache that is shared through a store in memory.
    #[cfg(feature = "remote")]
    Fleet,
}

#[derive(Clone, Copy, Debug)]
pub struct Mode {
    pub executor: Executor,
    pub kind: Kind,
    /// Whether its loads run in the background.
    pub owns_loader: bool,
}

pub struct Rig {
    pub cache: Numbers,
    pub clock: MockClock,
    loading: Option<LoadingCache<u32, u32, Down>>,
    executor: Executor,
    mode: Mode,
    backend: Arc<Backend>,
    queries: Receiver<Query>,
}

type OwnedLoader = Loader<u32, u32, Down>;

impl Mode {
    pub fn new(executor: Executor, kind: Kind) -> Self {
        let owns_loader = matches!(kind, Kind::Spawned | Kind::Owned | Kind::Batch);
        Self { executor, kind, owns_loader }
    }

    pub fn rig(self, settings: impl FnOnce(Builder) -> Builder) -> Rig {
        // Most tests move the clock past a load, and are not about this timeout.
        self.rig_with_loader(settings, |loader| loader.timeout(Duration::MAX).on_failure(|_, _| {}))
    }

    pub fn rig_with_loader(
        self,
        settings: impl FnOnce(Builder) -> Builder,
        loader_settings: impl FnOnce(OwnedLoader) -> OwnedLoader,
    ) -> Rig {
        let (clock, (sender, queries)) = (MockClock::new(), channel());
        let backend = Arc::new(Backend::new(sender));
        let builder = settings(Cache::builder(20_000).clock(clock.clone()));
        let (cache, loading) = if matches!(self.kind, Kind::Owned | Kind::Batch) {
            let loading = builder.build_loading(loader_settings(self.loader(&backend))).unwrap();
            (loading.cache().clone(), Some(loading))
        } else {
            (builder.build().unwrap(), None)
        };
        #[cfg(feature = "remote")]
        if self.kind == Kind::Fleet {
            let store = Arc::new(super::memory::Memory::default());
            let fleet = herdless::remote::Fleet::builder().local_ttl(Duration::MAX);
            fleet.with_store(store).unwrap().share(&cache, "numbers").unwrap();
        }
        Rig { cache, clock, loading, executor: self.executor, mode: self, backend, queries }
    }

    fn loader(self, backend: &Arc<Backend>) -> OwnedLoader {
        let backend = backend.clone();
        // Batches of one key, since a test answers its keys in any order.
        if self.kind == Kind::Batch && self.has_threads() {
            return Loader::blocking_batch(1, TTL, move |keys| {
                block_on(items(backend.clone(), keys))
            });
        }
        if self.kind == Kind::Batch {
            let spawn = move |task| self.executor.spawn(task);
            return Loader::spawned_batch(spawn, 1, TTL, move |keys| items(backend.clone(), keys));
        }
        if self.has_threads() {
            return Loader::blocking(move |key, previous| block_on(backend.item(*key, previous)));
        }
        Loader::spawned(
            move |task| self.executor.spawn(task),
            move |key, previous| {
                let backend = backend.clone();
                async move { backend.item(key, previous).await }
            },
        )
    }

    pub fn has_threads(self) -> bool {
        self.executor == Executor::Threads
    }
}

/// One query for each key, all at once. Each fails by itself.
async fn items(backend: Arc<Backend>, keys: Vec<u32>) -> Result<Vec<(u32, Item<u32>)>, Down> {
    let row = async |key| (key, backend.item(key, None).await.unwrap_or_else(Item::failed));
    Ok(futures::future::join_all(keys.into_iter().map(row)).await)
}

fn only(mut results: Vec<Result<Option<u32>, LoadError<Down>>>) -> Value {
    results.remove(0)?.ok_or(LoadError::NotFound)
}

/// What a user of `claim` writes.
async fn by_hand(cache: Numbers, backend: Arc<Backend>, key: u32, blocks: bool) -> Value {
    loop {
        match cache.claim(&key) {
            Claim::Fresh(value) | Claim::Stale(value) => return Ok(value),
            Claim::Lease(lease) => {
                let value = backend.value(key).await;
                match value {
                    Ok(value) => _ = lease.publish(value),
                    Err(Down) => lease.fail(Down),
                }
                return value.map_err(|error| LoadError::Failed(error.into()));
            }
            Claim::Wait(waiter) => {
                let value = if blocks { waiter.wait() } else { waiter.wait_async().await };
                if let Some(answer) =
                    value.map(Ok).or(waiter.error().map(LoadError::Failed).map(Err))
                {
                    return answer;
                }
            }
        }
    }
}

impl Rig {
    /// Starts a plain loading call.
    pub fn call(&self, key: u32) -> Call<Value> {
        let [(cache, backend), twin] = self.two_handles();
        match (self.mode.kind, self.loading.clone()) {
            (Kind::Manual, _) => self.executor.start(
                move || block_on(by_hand(cache, backend, key, true)),
                by_hand(twin.0, twin.1, key, false),
            ),
            (Kind::Batch, Some(cache)) => {
                let twin = cache.clone();
                let task = async move { only(twin.get_many_async(&[key]).await) };
                self.executor.start(move || only(cache.get_many(&[key])), task)
            }
            (Kind::Bulk | Kind::Spawned, _) => self.value_with(key, LoadOptions::new()),
            _ => self.call_for_one(key),
        }
    }

    /// As `call`, with options. A claim takes none, so its mode makes a call with a loader.
    pub fn value_with(&self, key: u32, options: LoadOptions) -> Call<Value> {
        if self.mode.kind != Kind::Bulk {
            return self.call_with(key, options).map(|served| Ok(served?.value));
        }
        let [(cache, backend), twin] = self.two_handles();
        let load = move |keys| block_on(items(backend.clone(), keys));
        self.executor.start(
            move || only(cache.get_or_load_many_with(&[key], options, load)),
            async move {
                let load = |keys| items(twin.1.clone(), keys);
                only(twin.0.get_or_load_many_with_async(&[key], options, load).await)
            },
        )
    }

    fn call_for_one(&self, key: u32) -> Call<Value> {
        if let Some(cache) = self.loading.clone() {
            let twin = cache.clone();
            let task = async move { twin.get_async(&key).await };
            return self.executor.start(move || cache.get(&key), task);
        }
        let [(cache, backend), twin] = self.two_handles();
        self.executor
            .start(move || cache.get_or_load(&key, || block_on(backend.value(key))), async move {
                twin.0.get_or_load_async(&key, || twin.1.value(key)).await
            })
    }

    /// Starts a loading call in its full form.
    pub fn call_with(
        &self,
        key: u32,
        options: LoadOptions,
    ) -> Call<Result<Served<u32>, LoadError<Down>>> {
        if let Some(cache) = self.loading.clone() {
            let twin = cache.clone();
            let task = async move { twin.get_with_async(&key, options).await };
            return self.executor.start(move || cache.get_with(&key, options), task);
        }
        let [(cache, backend), twin] = self.two_handles();
        if self.mode.kind == Kind::Spawned {
            let executor = self.executor;
            let load = move |old| async move { backend.item(key, old).await };
            let spawn = move |task| executor.spawn(task);
            let task = async move { cache.get_or_spawn(&key, options, spawn, load).await };
            return executor.start(|| unreachable!("it has no blocking form"), task);
        }
        self.executor.start(
            move || cache.get_or_load_with(&key, options, |old| block_on(backend.item(key, old))),
            async move {
                twin.0.get_or_load_with_async(&key, options, |old| twin.1.item(key, old)).await
            },
        )
    }

    /// Starts a bulk call. Its loader sends one query for each key, all at once.
    pub fn call_many(&self, keys: &[u32]) -> Call<Vec<Result<Option<u32>, LoadError<Down>>>> {
        async fn rows(backend: &Backend, keys: Vec<u32>) -> Result<Vec<(u32, u32)>, Down> {
            let row = |key| async move { Ok((key, backend.value(key).await?)) };
            futures::future::try_join_all(keys.into_iter().map(row)).await
        }
        let [(cache, backend), twin] = self.two_handles();
        let (keys, same_keys) = (keys.to_vec(), keys.to_vec());
        self.executor.start(
            move || cache.get_or_load_many(&keys, |keys| block_on(rows(&backend, keys))),
            async move { twin.0.get_or_load_many_async(&same_keys, |keys| rows(&twin.1, keys)).await },
        )
    }

    fn two_handles(&self) -> [(Numbers, Arc<Backend>); 2] {
        std::array::from_fn(|_| (self.cache.clone(), self.backend.clone()))
    }

    pub fn loading(&self) -> &LoadingCache<u32, u32, Down> {
        self.loading.as_ref().expect("this mode has no loader of its own")
    }

    /// Starts a call, and waits for the load that it causes.
    #[track_caller]
    pub fn lead(&self, key: u32) -> (Call<Value>, Query) {
        let (call, query) = (self.call(key), self.query());
        assert_eq!(query.key, key);
        (call, query)
    }

    /// Waits for the load that follows a lease's end. A `LoadingCache`'s waiting caller starts that,
    /// and otherwise it takes another call.
    #[track_caller]
    pub fn take_over(&self, key: u32) -> (Option<Call<Value>>, Query) {
        (self.loading.is_none().then(|| self.call(key)), self.query())
    }

    /// Starts calls, and waits until each has joined the load in flight.
    #[track_caller]
    pub fn follow(&self, key: u32, callers: u64) -> Vec<Call<Value>> {
        self.joining(callers, || (0..callers).map(|_| self.call(key)).collect())
    }

    /// Runs `start`, and waits until so many more calls have joined a load.
    #[track_caller]
    pub fn joining<T>(&self, callers: u64, start: impl FnOnce() -> T) -> T {
        let (before, calls) = (self.cache.stats().coalesced, start());
        until("callers to join a load", || self.cache.stats().coalesced == before + callers);
        calls
    }

    /// Runs `start`, and waits until one more load is queued at the cap.
    #[track_caller]
    pub fn queueing<T>(&self, start: impl FnOnce() -> T) -> T {
        let (before, call) = (self.cache.stats().loads_queued, start());
        until("a load to queue", || self.cache.stats().loads_queued == before + 1);
        call
    }

    /// Asserts that so many calls at once all return `expected` without the test's help.
    #[track_caller]
    pub fn expect_all(&self, key: u32, callers: usize, expected: Value) {
        let calls: Vec<_> = (0..callers).map(|_| self.call(key)).collect();
        Self::expect(calls, expected);
    }

    #[track_caller]
    pub fn expect(calls: impl IntoIterator<Item = Call<Value>>, expected: Value) {
        for call in calls {
            assert_eq!(call.join(), expected);
        }
    }

    /// Gives `KEY` the value 1, and moves to the end of its TTL.
    pub fn expire_a_value(&self) {
        self.cache.insert(KEY, 1);
        self.clock.advance(TTL);
    }

    #[track_caller]
    pub fn query(&self) -> Query {
        patiently("a load to begin", |pause| self.queries.recv_timeout(pause).ok())
    }

    /// From now on the backend answers by itself, or with `None` stops doing so.
    pub fn always(&self, reply: impl Into<Option<Reply>>) {
        *self.backend.standing_reply.lock() = reply.into();
    }

    /// Waits for every load that has begun to end.
    #[track_caller]
    pub fn settle(&self) {
        until("the loads to end", || self.cache.stats().loads_in_flight == 0);
    }

    pub fn queries(&self) -> usize {
        self.backend.count.load(SeqCst)
    }

    pub fn most_at_once(&self) -> usize {
        self.backend.most_at_once.load(SeqCst)
    }
}
