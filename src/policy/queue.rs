//! FIFO queues that share one pool of small chunks.
//!
//! Entries move between the queues all the time, so a ring buffer each would need room for both
//! extremes. Here a chunk that one queue has drained is the next that either fills.

use super::node::Node;

/// Slots in a chunk. The last holds no node: its `hash` is the index of the next chunk.
const CHUNK: u32 = 32;
const LINK: u32 = CHUNK - 1;
const NO_CHUNK: u32 = u32::MAX;

/// The storage behind the [`Queue`]s.
pub(super) struct Chunks {
    /// The first of a linked list of unused chunks.
    free: u32,
    slots: Vec<Node>,
}

impl Chunks {
    pub(super) const fn new() -> Chunks {
        Chunks { free: NO_CHUNK, slots: Vec::new() }
    }

    /// Moves `queues`, which must be all that use this pool, to a smaller one if a third is idle.
    pub(super) fn shrink(&mut self, queues: [&mut Queue; 2]) {
        let nodes = queues[0].len + queues[1].len;
        // Either end of either queue may leave most of a chunk unused.
        let count = if nodes == 0 { 0 } else { nodes / LINK + 4 };
        let needed = count as usize * CHUNK as usize;
        if self.slots.capacity() <= needed + needed / 2 {
            return;
        }
        let smaller = Chunks { free: NO_CHUNK, slots: Vec::with_capacity(needed) };
        let mut old_pool = std::mem::replace(self, smaller);
        for queue in queues {
            let mut old_queue = std::mem::replace(queue, Queue::new());
            while let Some(node) = old_queue.pop(&mut old_pool) {
                queue.push(self, node);
            }
        }
    }

    #[inline]
    fn link(&mut self, slot: u32) -> &mut u32 {
        &mut self.slots[(slot | LINK) as usize].hash
    }

    #[cold]
    fn take_chunk(&mut self) -> u32 {
        if self.free != NO_CHUNK {
            let chunk = self.free;
            self.free = *self.link(chunk);
            return chunk;
        }
        let used = self.slots.len();
        let chunk = u32::try_from(used).expect("a shard holds fewer than 2^32 entries");
        if used == self.slots.capacity() {
            // Growing by an eighth leaves little slack in a full cache.
            let chunks = used / CHUNK as usize / 8 + 1;
            self.slots.reserve_exact(chunks * CHUNK as usize);
        }
        self.slots.resize(used + CHUNK as usize, Node::default());
        chunk
    }

    /// Links a new chunk after the one that holds `slot`, and returns it.
    #[cold]
    fn append_chunk(&mut self, slot: u32) -> u32 {
        let chunk = self.take_chunk();
        *self.link(slot) = chunk;
        chunk
    }

    /// Frees the chunk that holds `slot`, and returns the chunk that followed it.
    #[cold]
    fn release_chunk(&mut self, slot: u32) -> u32 {
        let free = std::mem::replace(&mut self.free, slot & !LINK);
        std::mem::replace(self.link(slot), free)
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.slots.capacity() * size_of::<Node>()
    }
}

/// A FIFO of nodes. Every call takes the same [`Chunks`].
pub(super) struct Queue {
    /// Neither end rests on a link slot. Both are `NO_CHUNK` before the first push.
    head: u32,
    /// The slot to fill next.
    tail: u32,
    len: u32,
}

impl Queue {
    pub(super) const fn new() -> Queue {
        Queue { head: NO_CHUNK, tail: NO_CHUNK, len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn push(&mut self, pool: &mut Chunks, node: Node) {
        let Some(slot) = pool.slots.get_mut(self.tail as usize) else {
            return self.push_first(pool, node);
        };
        *slot = node;
        self.tail += 1;
        self.len += 1;
        if self.tail & LINK == LINK {
            self.tail = pool.append_chunk(self.tail);
        }
    }

    #[cold]
    fn push_first(&mut self, pool: &mut Chunks, node: Node) {
        let head = pool.take_chunk();
        pool.slots[head as usize] = node;
        *self = Queue { head, tail: head + 1, len: 1 };
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn front(&self, pool: &Chunks) -> Option<Node> {
        if self.len == 0 { None } else { pool.slots.get(self.head as usize).copied() }
    }

    /// Removes the node that [`front`](Self::front) has just returned.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn drop_front(&mut self, pool: &mut Chunks) {
        self.head += 1;
        self.len -= 1;
        if self.head & LINK == LINK {
            self.head = pool.release_chunk(self.head);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(&mut self, pool: &mut Chunks) -> Option<Node> {
        self.front(pool).inspect(|_| self.drop_front(pool))
    }

    #[cfg(feature = "internals")]
    pub(super) fn iter(&self, pool: &Chunks) -> impl Iterator<Item = Node> {
        let mut next = self.head;
        (0..self.len).map(move |_| {
            if next & LINK == LINK {
                next = pool.slots[next as usize].hash;
            }
            next += 1;
            pool.slots[next as usize - 1]
        })
    }

    /// The node `ahead` places behind the front, for `ahead` less than a chunk.
    #[inline]
    pub(super) fn peek(&self, pool: &Chunks, ahead: u32) -> Option<Node> {
        debug_assert!(ahead < LINK);
        if ahead >= self.len {
            return None;
        }
        let slot = match ((self.head & LINK) + ahead).checked_sub(LINK) {
            None => self.head + ahead,
            Some(beyond) => pool.slots[(self.head | LINK) as usize].hash + beyond,
        };
        Some(pool.slots[slot as usize])
    }
}
