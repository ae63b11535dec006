//! Lines up the async updates of each key, so that they run one at a time and in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use equivalent::Equivalent;

use crate::runtime::signal::Signal;
use crate::runtime::sync::Mutex;

/// The key's hash, and the number of the update that began its queue.
type QueueId = (u32, u64);

/// Holds a key only while one of its updates runs or waits.
pub(crate) struct UpdateQueues<K>(Mutex<QueueMap<K>>);

struct QueueMap<K> {
    queues: BTreeMap<QueueId, UpdateQueue<K>>,
    last_number: u64,
}

struct UpdateQueue<K> {
    key: K,
    /// The first is running. Each other's signal is set when it becomes the first.
    updates: BTreeMap<u64, Arc<Signal<()>>>,
}

impl<K> Default for UpdateQueues<K> {
    fn default() -> Self {
        Self(Mutex::new(QueueMap { queues: BTreeMap::new(), last_number: 0 }))
    }
}

impl<K> UpdateQueues<K> {
    /// Goes to the back of the key's queue. `owned` is the same key, kept if the queue is new.
    pub fn join(&self, hash: u32, key: &impl Equivalent<K>, owned: K) -> QueuedUpdate<'_, K> {
        let turn = Arc::new(Signal::new());
        let mut waiting = self.0.lock();
        waiting.last_number += 1;
        let number = waiting.last_number;
        let mut same_hash = waiting.queues.range_mut((hash, 0)..=(hash, u64::MAX));
        let id = if let Some((id, queue)) = same_hash.find(|(_, queue)| key.equivalent(&queue.key))
        {
            queue.updates.insert(number, turn.clone());
            *id
        } else {
            turn.finish(());
            let updates = BTreeMap::from([(number, turn.clone())]);
            waiting.queues.insert((hash, number), UpdateQueue { key: owned, updates });
            (hash, number)
        };
        QueuedUpdate { queues: self, id, number, turn }
    }
}

/// One update's place in its key's queue. Dropping it lets the next one run.
pub(crate) struct QueuedUpdate<'q, K> {
    queues: &'q UpdateQueues<K>,
    id: QueueId,
    number: u64,
    /// Set when this update may run.
    pub turn: Arc<Signal<()>>,
}

impl<K> Drop for QueuedUpdate<'_, K> {
    fn drop(&mut self) {
        let mut waiting = self.queues.0.lock();
        let Some(queue) = waiting.queues.get_mut(&self.id) else { return };
        queue.updates.remove(&self.number);
        let first = queue.updates.values().next().cloned();
        // A key's destructor and a waker are user code, so they run after the lock.
        let _ended = first.is_none().then(|| waiting.queues.remove(&self.id));
        drop(waiting);
        if let Some(first) = first {
            first.finish(());
        }
    }
}
