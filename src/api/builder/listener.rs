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
    /// Calls `listen` once for each value that leaves, except when the cache is dropped.
    ///
    /// It runs on the thread that removed the value, after the removal and before that thread's
    /// call returns. For an expiry this is usually an upkeep thread. Its panic is caught.
    ///
    /// It may be slow or block. That delays the call that removed the value, and the waiters of a
    /// load that did. It can also delay this cache's upkeep, [`maintain`](crate::Cache::maintain)
    /// and drop. Other reads and writes, and other caches, do not wait for it.
    ///
    /// It may call the cache. What such a call removes is reported after `listen` has returned,
    /// so the stack does not grow.
    ///
    /// One thread's removals are reported in their order. Those of different threads may be
    /// reported in any order and at the same time, even for one key, and the key may already
    /// have a new value. So release what the *value* owns, never what the key names.
    pub fn removal_listener(
        mut self,
        listen: impl Fn(&K, &V, RemovalCause) + Send + Sync + 'static,
    ) -> Self {
        self.plan.removals.listener = Some(Box::new(listen));
        self
    }

    /// As [`removal_listener`](Self::removal_listener), which it replaces, but `listen` is async
    /// and gets clones. `spawner` must hand each [`Task`] to an executor without waiting for it.
    ///
    /// The calls for one key run one at a time, in the order in which `removal_listener` would
    /// have been called. Different keys run concurrently. No call of the cache waits for them,
    /// so the clones pile up, outside the capacity, while `listen` is slower than the removals.
    /// If the executor drops a task, the calls queued for that key are lost.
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
