//! The eviction policy of one shard: a probation FIFO, a main FIFO and ghosts.

mod access;
mod ghosts;
mod queue;

pub(crate) use access::{Access, Era};
use ghosts::Ghosts;
use queue::{Item, Pool, Queue};

/// Live entries that one call may pass over.
const MAX_STEPS: u32 = 64;
/// How far down a queue entries are prefetched.
const LOOKAHEAD: u32 = 2;

/// Names an entry without pointing to it, so it may outlive the entry.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Handle {
    pub hash: u32,
    pub id: u16,
}

/// The policy's view of the entries in its shard.
pub(crate) trait Residents {
    /// An entry that has been looked up.
    type Found: Copy;
    /// Looks up an entry. `None` means that it is gone, and the policy forgets the handle.
    fn find(&mut self, handle: Handle) -> Option<Self::Found>;
    fn access(&self, found: Self::Found) -> Access;
    fn set_access(&mut self, found: Self::Found, access: Access);
    /// Whether a reload is in flight, which makes the entry a victim of last resort.
    fn is_loading(&self, found: Self::Found) -> bool;
    /// Hints that `handle` will soon be looked up.
    fn prefetch(&self, handle: Handle);
}

#[repr(C)]
pub(crate) struct Policy {
    probation: Queue,
    main: Queue,
    target: u32,
    era_left: u32,
    calm: u32,
    era: Era,
    pool: Pool,
    ghosts: Ghosts,
}

impl Policy {
    pub(crate) fn new() -> Policy {
        Policy {
            probation: Queue::new(),
            main: Queue::new(),
            target: 0,
            era_left: 0,
            calm: u32::MAX,
            era: Era::FIRST,
            pool: Pool::new(),
            ghosts: Ghosts::new(),
        }
    }

    #[inline]
    pub(crate) fn era(&self) -> Era {
        self.era
    }

    /// Handles held, dead ones included.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.size() as usize
    }

    #[inline]
    fn size(&self) -> u32 {
        self.probation.len() + self.main.len()
    }

    fn set_target(&mut self, target: u32) {
        let size = self.size();
        self.target = target.min(size - size / 10).max(size / 100).max(2);
    }

    pub(crate) fn admit(&mut self, handle: Handle, residents: &mut impl Residents) {
        let size = self.size();
        let filling = self.calm > size / 32 + 8;
        self.calm = self.calm.saturating_add(1);
        let mut to_main = false;
        if let Some(ghost) = self.ghosts.take(handle.hash, self.era.number()) {
            if ghost.gone <= 3 {
                self.set_target(if ghost.from_main {
                    self.target.saturating_sub(3)
                } else {
                    self.target + 3
                });
            }
            to_main = filling
                || self.probation.len() > self.target
                || ghost.gone + ghost.idle < self.main_victim_age(residents);
        }
        let item = Item::new(handle, self.era.0);
        if to_main {
            self.main.push(&mut self.pool, item);
        } else {
            self.probation.push(&mut self.pool, item);
        }
        if filling
            && self.probation.len() > self.target.max(size / 50).max(2)
            && let Some(item) = self.probation.pop(&mut self.pool)
        {
            self.main.push(&mut self.pool, item);
        }
        if self.era_left == 0 {
            self.era = self.era.next();
            self.era_left = size / 64;
        } else {
            self.era_left -= 1;
        }
    }

    fn main_victim_age(&mut self, residents: &mut impl Residents) -> u32 {
        for _ in 0..32 {
            let Some(item) = self.main.peek(&self.pool, 0) else {
                break;
            };
            let Some(found) = residents.find(item.handle()) else {
                self.main.pop(&mut self.pool);
                continue;
            };
            let access = residents.access(found);
            if access.count() == 0 {
                return self.era.since(access.era());
            }
            residents.set_access(found, access.with_count(access.count() - 1));
            self.main.pop(&mut self.pool);
            self.main.push(&mut self.pool, item);
        }
        0
    }

    /// Chooses an entry to evict and forgets its handle. `None` only if no live handle is left.
    pub(crate) fn victim<R: Residents>(&mut self, residents: &mut R) -> Option<R::Found> {
        if self.calm > 8 || self.era_left == 0 {
            self.ghosts.fit(self.size());
            self.set_target(if self.target == 0 {
                self.size() / 50
            } else {
                self.target
            });
        }
        self.calm = 0;
        let mut steps = 0;
        loop {
            let from_main = self.probation.len() < self.target && self.main.len() > 0;
            let queue = if from_main {
                &mut self.main
            } else {
                &mut self.probation
            };
            let item = queue.pop(&mut self.pool)?;
            if let Some(soon) = queue.peek(&self.pool, LOOKAHEAD) {
                residents.prefetch(soon.handle());
            }
            let Some(found) = residents.find(item.handle()) else {
                continue;
            };
            let access = residents.access(found);
            steps += 1;
            if steps <= MAX_STEPS {
                if residents.is_loading(found) {
                    queue.push(&mut self.pool, item);
                    continue;
                }
                if access.count() > 0 {
                    let entered = Era(item.note);
                    if from_main || access.era().since(entered) >= self.era.since(entered) / 2 {
                        let count = if from_main { access.count() - 1 } else { 0 };
                        residents.set_access(found, access.with_count(count));
                        self.main.push(&mut self.pool, item);
                        continue;
                    }
                }
            }
            self.ghosts.record(
                item.handle().hash,
                self.era.number(),
                self.era.since(access.era()),
                from_main,
            );
            return Some(found);
        }
    }

    /// Drops dead handles and gives back spare memory.
    pub(crate) fn purge(&mut self, residents: &mut impl Residents) {
        for queue in [&mut self.probation, &mut self.main] {
            for _ in 0..queue.len() {
                if let Some(item) = queue.pop(&mut self.pool)
                    && residents.find(item.handle()).is_some()
                {
                    queue.push(&mut self.pool, item);
                }
            }
        }
        let mut pool = Pool::with_room_for(self.size());
        for queue in [&mut self.probation, &mut self.main] {
            let mut old = std::mem::replace(queue, Queue::new());
            while let Some(item) = old.pop(&mut self.pool) {
                queue.push(&mut pool, item);
            }
        }
        self.pool = pool;
        if self.ghosts.is_allocated() {
            self.ghosts.fit(self.size());
        }
    }
}
