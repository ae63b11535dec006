//! The eviction policy of one shard. It runs under the shard's lock and sees entries only through
//! [`Handle`]s. A hit touches nothing here: it updates the [`Access`] in the entry.
//!
//! The layout is that of S3-FIFO (Yang et al., SOSP 2023): two FIFO queues and a memory of evicted
//! keys. The budget belongs to the whole cache, so sizes are shares of the shard's current length.
//!
//! - **Time** is counted in [`Era`]s, 64 for each shard's worth of admissions.
//! - **Probation** takes new keys, and supplies the victims while it holds its target size. An
//!   entry leaves it for main only if it was hit some time after it came: hits that follow the
//!   miss at once are one burst, and say little about the future. A scan never gets further.
//! - **Main** is a clock. The hand turns an entry's hits into as many laps of credit, kept in the
//!   queue, so a busy entry is looked up only every third lap. With neither it is evicted.
//! - **Ghosts** remember when evicted keys were last used. A key that returns enters main only if
//!   it was used more recently than the entry it would push out. In a loop larger than the cache
//!   it never was, so the resident part of the loop stays and hits.
//! - **The target** follows the ghosts. A key that returns soon after its eviction shows that its
//!   queue was too short, and moves the boundary. Where only recency counts, probation grows to
//!   most of the shard. It shrinks again when all of main is in use.
//! - **While the cache has room**, probation overflows into main.

mod access;
mod ghosts;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use access::{Access, Era};
use ghosts::{FULL_DEPTH, Ghost, Ghosts};
use queue::{Item, Pool, Queue};

const ERAS_PER_TURNOVER: u32 = 64;
/// Hits within this many eras of admission are a burst, unless probation is shorter than twice that.
const BURST_ERAS: u16 = 4;

/// Steps after which a search for a victim stops sparing entries for their hits. After twice as
/// many it stops sparing those that are loading.
const PATIENCE: u32 = if cfg!(herdless_loom) { 1 } else { 64 };
/// Steps that a returning ghost may move main's hand in search of its rival.
const RIVAL_STEPS: u32 = 8;
/// How far down a queue entries are prefetched.
const LOOKAHEAD: u32 = 2;
/// A smaller shard is likely to be in the processor's caches already.
const LARGE_MAIN: u32 = 4096;

/// The target is kept in eighths of an entry.
const TARGET_UNIT: u32 = 8;
/// A ghost no deeper than this was a near miss, and moves the target by three entries.
const NEAR_DEPTH: u32 = FULL_DEPTH / 32;
const NEAR_STEP: u32 = 3 * TARGET_UNIT;
/// A ghost no deeper than this moves it a little, so that reuse far beyond the target is found too.
const FAR_DEPTH: u32 = FULL_DEPTH * 3 / 4;
const FAR_STEP_UP: u32 = 2;
const FAR_STEP_DOWN: u32 = 3;
/// What probation yields when a ghost finds no idle entry in main.
const BUSY_MAIN_STEP: u32 = TARGET_UNIT;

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

/// Decides which entry of a shard goes next.
// What every eviction writes is in the first 52 bytes, so it can share a line with the lock.
#[repr(C)]
pub(crate) struct Policy {
    probation: Queue,
    main: Queue,
    /// The size that probation should have, in `TARGET_UNIT`s.
    target: u32,
    admissions_left_in_era: u32,
    admissions_since_eviction: u32,
    era: Era,
    ghosts: Ghosts,
    pool: Pool,
}

impl Policy {
    /// An empty policy. Allocates nothing.
    pub(crate) fn new() -> Policy {
        Policy {
            probation: Queue::new(),
            main: Queue::new(),
            target: 2 * TARGET_UNIT,
            admissions_left_in_era: 0,
            admissions_since_eviction: u32::MAX,
            era: Era::FIRST,
            ghosts: Ghosts::none(),
            pool: Pool::new(),
        }
    }

    /// The current era. Only [`admit`](Self::admit) changes it.
    #[inline]
    pub(crate) fn era(&self) -> Era {
        self.era
    }

    /// Handles held, dead ones included.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.size() as usize
    }

    #[cfg(feature = "internals")]
    pub(crate) fn handles(&self) -> impl Iterator<Item = Handle> {
        self.probation.iter(&self.pool).chain(self.main.iter(&self.pool)).map(Item::handle)
    }

    /// Starts to fetch what admitting `hash` will write, and names the likely victim.
    #[inline(always)]
    pub(crate) fn prefetch_for(&self, hash: u32) -> Option<Handle> {
        self.ghosts.prefetch(hash);
        let victim = self.probation.peek(&self.pool, 0)?.handle();
        self.ghosts.prefetch(victim.hash);
        Some(victim)
    }

    /// Takes charge of a new entry. If the cache is full, evict first.
    #[inline(always)]
    pub(crate) fn admit(&mut self, handle: Handle, residents: &mut impl Residents) {
        // With weights, a full cache too admits a few entries in a row without evicting.
        let has_room = self.admissions_since_eviction > self.size() / 32 + 8;
        self.admissions_since_eviction = self.admissions_since_eviction.saturating_add(1);
        // Before the entry is stamped, or an immediate hit could seem to come an era later.
        match self.admissions_left_in_era.checked_sub(1) {
            Some(left) => self.admissions_left_in_era = left,
            None => self.begin_era(),
        }

        match self.ghosts.take(handle.hash, self.era) {
            Some(ghost) => self.readmit(handle, ghost, residents),
            None => {
                self.probation.push(&mut self.pool, Item::new(handle, self.era.number(), false))
            }
        }
        if has_room
            && self.probation.len() > self.target()
            && let Some(item) = self.probation.pop(&mut self.pool)
        {
            self.main.push(&mut self.pool, item.with_stamp(0));
        }
    }

    /// Chooses an entry to evict and forgets its handle. `None` only if no live handle is left.
    ///
    /// It passes over a bounded number of live entries, whatever readers do meanwhile.
    #[inline(always)]
    pub(crate) fn victim<R: Residents>(&mut self, residents: &mut R) -> Option<R::Found> {
        // While admissions and evictions alternate, the length stands still.
        let is_steady = self.admissions_since_eviction == 1 && self.admissions_left_in_era > 0;
        if !is_steady && !self.ghosts.suit(self.size()) && self.size() > 0 {
            self.resize();
        }
        self.admissions_since_eviction = 0;

        let mut steps = 0;
        loop {
            let patient = steps < PATIENCE;
            // When all of main seems busy, an unproven entry is the smaller loss.
            let keep_in_probation = if patient { self.target() } else { 1 };
            let from_main = self.probation.len() < keep_in_probation && self.main.len() > 0;
            let item =
                if from_main { self.pop_main(residents) } else { self.pop_probation(residents) }?;

            let survivor = if from_main && patient && item.stamp() > 0 {
                item.with_stamp(item.stamp() - 1)
            } else {
                let Some(found) = residents.find(item.handle()) else {
                    continue;
                };
                let access = residents.access(found);
                if patient && access.count() > 0 && (from_main || self.outlived_burst(item, access))
                {
                    residents.set_access(found, access.with_count(0));
                    if from_main { credited(item, access) } else { item.with_stamp(0) }
                } else if steps < 2 * PATIENCE && residents.is_loading(found) {
                    item.with_stamp(0)
                } else {
                    let (hash, idle) = (item.handle().hash, access.idle(self.era));
                    self.ghosts.record(hash, self.era, idle, from_main, item.is_veteran());
                    return Some(found);
                }
            };
            self.main.push(&mut self.pool, survivor);
            steps += 1;
        }
    }

    /// Drops dead handles and gives back spare memory. Looks up every handle.
    pub(crate) fn purge(&mut self, residents: &mut impl Residents) {
        for queue in [&mut self.probation, &mut self.main] {
            for _ in 0..queue.len() {
                // Lookups follow each other closely here, so the hint must run further ahead.
                if let Some(soon) = queue.peek(&self.pool, 4 * LOOKAHEAD) {
                    residents.prefetch(soon.handle());
                }
                if let Some(item) = queue.pop(&mut self.pool)
                    && residents.find(item.handle()).is_some()
                {
                    queue.push(&mut self.pool, item);
                }
            }
        }
        self.pool.shrink([&mut self.probation, &mut self.main]);
        if self.size() == 0 || !self.ghosts.suit(self.size()) {
            self.ghosts = Ghosts::none();
        }
    }

    #[inline]
    fn size(&self) -> u32 {
        self.probation.len() + self.main.len()
    }

    #[inline]
    fn target(&self) -> u32 {
        self.target / TARGET_UNIT
    }

    /// Sets the target, within 1% to 90% of the shard and to two entries at least.
    fn set_target(&mut self, target: u32) {
        let size = self.size();
        let least = (size / 100).max(2).saturating_mul(TARGET_UNIT);
        let most = (size - size / 10).saturating_mul(TARGET_UNIT);
        self.target = target.min(most).max(least);
    }

    #[cold]
    fn begin_era(&mut self) {
        self.era = self.era.next();
        self.admissions_left_in_era = self.size() / ERAS_PER_TURNOVER;
        self.set_target(self.target);
    }

    /// Follows a large change in the shard's length.
    #[cold]
    fn resize(&mut self) {
        self.ghosts = Ghosts::sized_for(self.size());
        self.pool.shrink([&mut self.probation, &mut self.main]);
        self.admissions_left_in_era =
            self.admissions_left_in_era.min(self.size() / ERAS_PER_TURNOVER);
        self.set_target(self.target);
    }

    #[inline]
    fn pop_probation(&mut self, residents: &impl Residents) -> Option<Item> {
        if self.main.len() >= LARGE_MAIN
            && let Some(soon) = self.probation.peek(&self.pool, LOOKAHEAD)
        {
            residents.prefetch(soon.handle());
        }
        self.probation.pop(&mut self.pool)
    }

    #[inline]
    fn pop_main(&mut self, residents: &impl Residents) -> Option<Item> {
        // An entry with credit is passed without a lookup.
        if let Some(soon) = self.main.peek(&self.pool, LOOKAHEAD)
            && soon.stamp() == 0
        {
            residents.prefetch(soon.handle());
        }
        self.main.pop(&mut self.pool)
    }

    /// Whether an entry leaving probation was last hit well after its admission.
    #[inline]
    fn outlived_burst(&self, item: Item, access: Access) -> bool {
        let stay = self.era.since(item.stamp());
        let last_hit = stay.saturating_sub(access.idle(self.era));
        last_hit >= (stay / 2).clamp(1, BURST_ERAS)
    }

    /// Admits a key that was evicted not long ago, and learns from that mistake.
    #[inline(never)]
    fn readmit(&mut self, handle: Handle, ghost: Ghost, residents: &mut impl Residents) {
        let rival_idle = self.rival_idle(residents);
        let clearly_fresher = ghost.idle + ghost.idle / 2 < rival_idle;
        // A first return is weak evidence, so it must win by a margin.
        let wins = clearly_fresher || (ghost.veteran && ghost.idle < rival_idle);
        // Probation outgrows its target when entries of main are invalidated or expire.
        let main_has_room = self.probation.len() > self.target() + self.size() / 64;
        if wins || main_has_room {
            let credit = u16::from(ghost.veteran);
            self.main.push(&mut self.pool, Item::new(handle, credit, true));
        } else {
            self.probation.push(&mut self.pool, Item::new(handle, self.era.number(), true));
        }

        let near = if ghost.depth <= NEAR_DEPTH { NEAR_STEP } else { 0 };
        let within_reach = ghost.depth <= FAR_DEPTH;
        let (up, down) = match (ghost.from_main, within_reach) {
            // Main has nothing to give up, as in a loop. It then evicts nothing, so no ghost of
            // its own would ever win space back from probation.
            (false, _) if rival_idle == 0 => (0, BUSY_MAIN_STEP),
            (false, true) if clearly_fresher => (near + FAR_STEP_UP, 0),
            (false, true) => (near, 0),
            (true, true) => (0, near + FAR_STEP_DOWN),
            (_, false) => return,
        };
        self.set_target(self.target.saturating_add(up).saturating_sub(down));
    }

    /// Moves main's hand to its next victim and returns that entry's idle time in eras, or 0 if
    /// there is none nearby.
    fn rival_idle(&mut self, residents: &mut impl Residents) -> u16 {
        for _ in 0..RIVAL_STEPS {
            let Some(item) = self.main.peek(&self.pool, 0) else {
                break;
            };
            let survivor = if item.stamp() > 0 {
                Some(item.with_stamp(item.stamp() - 1))
            } else if let Some(found) = residents.find(item.handle()) {
                let access = residents.access(found);
                if access.count() == 0 {
                    return access.idle(self.era);
                }
                residents.set_access(found, access.with_count(0));
                Some(credited(item, access))
            } else {
                None
            };
            self.pop_main(residents);
            if let Some(item) = survivor {
                self.main.push(&mut self.pool, item);
            }
        }
        0
    }
}

/// An item of main that has been hit: a lap for each hit, of which the first starts now.
#[inline]
fn credited(item: Item, access: Access) -> Item {
    Item::new(item.handle(), access.count() - 1, true)
}
