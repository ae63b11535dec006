//! The settings for who is told of removals.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::Builder;
use crate::engine::RemovalCause;
use crate::runtime::task::Task;
use crate::runtime::util::contain_panic;

impl<K, V, S> Builder<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher,
{
    /// Calls `listen` once for each value that leaves the cache, with its key and the cause. It is
    /// not called for the values that are left when the cache is dropped.
    ///
    /// ```
    /// use herdless::{Cache, RemovalCause};
    ///
    /// let (log, logged) = std::sync::mpsc::channel();
    /// let cache = Cache::<u32, &str>::builder(100)
    ///     .removal_listener(move |_key, value, cause| _ = log.send((*value, cause)))
    ///     .build()?;
    /// cache.insert(1, "old");
    /// cache.insert(1, "new");
    /// assert_eq!(logged.try_recv(), Ok(("old", RemovalCause::Replaced)));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    ///
    /// `listen` runs on the thread that removed the value, after the removal and before that
    /// thread's call returns. For an expired value this is usually the background thread that does
    /// the [upkeep](crate::Cache::maintain). If `listen` panics, the panic is caught.
    ///
    /// It may be slow or block. That delays the call that removed the value, and if that was a
    /// load, the callers that wait for it. It can also delay this cache's upkeep and its drop.
    /// Other reads and writes, and other caches, do not wait for it.
    ///
    /// It may call the cache. What such a call removes is reported after `listen` has returned, so
    /// the stack does not grow.
    ///
    /// One thread's removals are reported in the order in which it made them. Those of different
    /// threads may be reported in any order and at the same time, even for one key. By then the key
    /// may have a new value. So clean up only what belongs to the removed *value*: deleting a file
    /// that is named after the key could delete the new value's file.
    pub fn removal_listener(
        mut self,
        listen: impl Fn(&K, &V, RemovalCause) + Send + Sync + 'static,
    ) -> Self {
        self.plan.removals.listener = Some(Box::new(listen));
        self
    }

    /// As [`removal_listener`](Self::removal_listener), but `listen` is async and gets clones of
    /// the key and value. `spawner` must hand each [`Task`] to an executor without waiting for it.
    /// A cache has only one listener, so the later of the two settings counts.
    ///
    /// The calls for one key run one at a time, in the order in which `removal_listener` would have
    /// been called. Those for different keys run concurrently. If the executor drops a task, the
    /// calls that were queued for that key are lost.
    ///
    /// The cache never waits for `listen`. While it is slower than the removals, the clones pile up
    /// in memory, and the capacity does not limit them.
    ///
    /// ```
    /// use herdless::{Cache, RemovalCause};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BuildError> {
    /// let runtime = tokio::runtime::Handle::current();
    /// let (log, mut logged) = tokio::sync::mpsc::channel(16);
    /// let sessions = Cache::<u32, String>::builder(100)
    ///     .async_removal_listener(
    ///         move |task| drop(runtime.spawn(task)),
    ///         move |_id, user, cause| {
    ///             let log = log.clone();
    ///             async move { _ = log.send((user, cause)).await }
    ///         },
    ///     )
    ///     .build()?;
    /// sessions.insert(1, "ada".into());
    /// sessions.invalidate(&1);
    /// assert_eq!(logged.recv().await, Some(("ada".into(), RemovalCause::Invalidated)));
    /// # Ok(()) }
    /// ```
    pub fn async_removal_listener<F>(
        self,
        spawner: impl Fn(Task) + Send + Sync + 'static,
        listen: impl Fn(K, V, RemovalCause) -> F + Send + Sync + 'static,
    ) -> Self
    where
        K: Clone,
        V: Clone,
        F: Future<Output = ()> + Send + 'static,
    {
        let hasher = ahash::RandomState::new();
        let listener = Arc::new(AsyncListener { listen, queues: Mutex::default() });
        self.removal_listener(move |key, value, cause| {
            let hash = hasher.hash_one(key);
            if listener.enqueue(hash, (key.clone(), value.clone(), cause)) {
                let queue = KeyQueue { listener: listener.clone(), hash, is_open: true };
                spawner(Task::new(queue.drain()));
            }
        })
    }
}

type Removal<K, V> = (K, V, RemovalCause);

struct AsyncListener<K, V, L> {
    listen: L,
    /// Each has a task. By hash, so that no user code runs under the lock.
    queues: Mutex<HashMap<u64, VecDeque<Removal<K, V>>>>,
}

impl<K, V, L> AsyncListener<K, V, L> {
    /// True if the queue is new, and needs its task.
    fn enqueue(&self, hash: u64, removal: Removal<K, V>) -> bool {
        let mut queues = self.queues.lock();
        let queue = queues.entry(hash);
        let is_new = matches!(queue, Entry::Vacant(_));
        queue.or_default().push_back(removal);
        is_new
    }
}

/// A task's right to one key's queue.
struct KeyQueue<K, V, L> {
    listener: Arc<AsyncListener<K, V, L>>,
    hash: u64,
    is_open: bool,
}

impl<K, V, L> KeyQueue<K, V, L> {
    async fn drain<F: Future<Output = ()>>(mut self)
    where
        L: Fn(K, V, RemovalCause) -> F,
    {
        while let Some((key, value, cause)) = self.next_or_close() {
            let mut call = pin!(async { (self.listener.listen)(key, value, cause).await });
            let contained = poll_fn(|context| {
                let mut poll = Poll::Ready(());
                contain_panic(|| poll = call.as_mut().poll(context));
                poll
            });
            contained.await;
        }
    }

    fn next_or_close(&mut self) -> Option<Removal<K, V>> {
        let mut queues = self.listener.queues.lock();
        let next = queues.get_mut(&self.hash).and_then(VecDeque::pop_front);
        if next.is_none() {
            queues.remove(&self.hash);
            self.is_open = false;
        }
        next
    }
}

/// A task that was given up must not leave a queue that nobody drains.
impl<K, V, L> Drop for KeyQueue<K, V, L> {
    fn drop(&mut self) {
        if self.is_open {
            // Bound to a name so that the values are dropped after the lock.
            let _lost = self.listener.queues.lock().remove(&self.hash);
        }
    }
}
