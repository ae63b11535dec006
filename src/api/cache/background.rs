//! Loads that run on the user's executor, and waiting for them at shutdown.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Cache;
use crate::api::key::BorrowedKey;
use crate::engine::LoadKey;
use crate::load::{Answer, AnswerOrFuture, Background, Call, LoadOptions, OwnedLoad, Target};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::task::Task;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::item::{Item, Previous, Served};

/// A spawned load may run for at least this long, as that of a `Loader` may by default.
const SHORTEST_LOAD_TIMEOUT: Nanos = 30_000_000_000;

impl<K, V, S> Cache<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    S: BuildHasher,
{
    /// As [`get_or_load_with_async`](Self::get_or_load_with_async), but the load runs in the
    /// background, as a [`Task`] that `spawner` hands to your executor.
    ///
    /// The load goes on when its caller gives up, so even callers with short timeouts fill the
    /// cache. A caller that may take a stale value returns with it at once, while the task
    /// refreshes it.
    ///
    /// `load` is called once at most, so it may own what it needs, such as a request. It may run
    /// for 30 s, or for the call's timeout if that is longer. It is then cancelled, and fails with
    /// [`LoadError::Timeout`].
    ///
    /// If `load` panics, every caller gets [`LoadError::Panicked`]. A failed refresh may go unseen
    /// by callers, so the cache prints a line on standard error for it, at most once a minute. If
    /// the `tracing` feature is on and there is a subscriber, that gets a warning instead.
    ///
    /// ```
    /// use herdless::{Cache, LoadOptions};
    ///
    /// # #[tokio::main] async fn main() {
    /// let names = Cache::new(10);
    /// let spawner = |task| drop(tokio::spawn(task));
    /// let load = |_previous| async { Ok::<_, String>("Ann".into()) };
    /// let name = names.get_or_spawn(&7, LoadOptions::new(), spawner, load).await;
    /// assert_eq!(name.map(|served| served.value), Ok("Ann"));
    /// # }
    /// ```
    pub async fn get_or_spawn<Q, E, F>(
        &self,
        key: &Q,
        options: LoadOptions,
        spawner: impl Fn(Task),
        load: impl FnOnce(Option<Previous<V>>) -> F + Send + 'static,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>> + Send + 'static,
    {
        finish!(self.spawn_load(self.target(key), options, spawner, load))
    }

    pub(crate) fn spawn_load<Q, E, F>(
        &self,
        target: Target<'_, Q>,
        options: LoadOptions,
        spawner: impl Fn(Task),
        load: impl FnOnce(Option<Previous<V>>) -> F + Send + 'static,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>> + Send + 'static,
    {
        let wait = options.timeout.unwrap_or(self.engine().settings.wait_timeout);
        let (load, shared) = (Mutex::new(Some(load)), OnceLock::new());
        let spawning = Spawning { spawner, load, shared, timeout: wait.max(SHORTEST_LOAD_TIMEOUT) };
        Call::new(self.core(), Caller::Task, options).get_in_background(target, spawning)
    }
}

impl<K, V, S> Cache<K, V, S> {
    /// Stops new background loads, and blocks until those that are running have ended. Call it
    /// before you close the runtime or the connections that the loaders use. A shutdown cannot be
    /// undone.
    ///
    /// Background loads are those of a [`LoadingCache`](crate::LoadingCache) and of
    /// [`get_or_spawn`](Self::get_or_spawn). From now on, those calls return a stored value if they
    /// may, and otherwise [`LoadError::ShutDown`]. So do calls whose load had not begun yet. A
    /// loader that is already running may still load the other keys that it needs.
    ///
    /// All other calls work as before. It does not wait for an [async removal
    /// listener](crate::Builder::async_removal_listener).
    ///
    /// Do not call it from a loader, which would wait for itself. In async code, use
    /// [`shut_down_async`](Self::shut_down_async).
    ///
    /// ```
    /// use herdless::{Cache, LoadError, Loader};
    ///
    /// let loader = Loader::blocking(|n: &u32, _previous| Ok::<_, String>((n * n).into()));
    /// let squares = Cache::builder(100).build_loading(loader)?;
    /// assert_eq!(squares.get(&3), Ok(9));
    /// squares.cache().shut_down();
    /// assert_eq!((squares.get(&3), squares.get(&4)), (Ok(9), Err(LoadError::ShutDown)));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn shut_down(&self) {
        block_on(self.shut_down_async());
    }

    /// As [`shut_down`](Self::shut_down), for async code. The shutdown begins when the future is
    /// first polled. Dropping the future after that ends the wait, but not the shutdown.
    pub async fn shut_down_async(&self) {
        self.core().shutdown.begin().finished().await;
    }
}

struct Spawning<P, L> {
    spawner: P,
    /// Stays here on a hit, which must not allocate.
    load: Mutex<Option<L>>,
    /// A load that is stopped before it begins leaves it there for the next.
    shared: OnceLock<Arc<Mutex<Option<L>>>>,
    timeout: Nanos,
}

impl<K, V: Send + 'static, E, P: Fn(Task), L, F> Background<K, V, E> for Spawning<P, L>
where
    L: FnOnce(Option<Previous<V>>) -> F + Send + 'static,
    F: Future<Output = Result<Item<V>, E>> + Send + 'static,
{
    fn load(&self) -> OwnedLoad<K, V, E> {
        let load = self.shared.get_or_init(|| Arc::new(self.load.lock().take().into())).clone();
        OwnedLoad {
            timeout: self.timeout,
            prepare: Box::new(move |mut keys| {
                let load = load.lock().take().expect("only one load begins");
                let previous = keys.pop().and_then(|(_, previous)| previous);
                Box::pin(async { load(previous).await.map(|item| vec![item]) })
            }),
        }
    }

    fn runs_once(&self) -> bool {
        true
    }

    fn spawn(&self, task: Task) {
        (self.spawner)(task);
    }
}
