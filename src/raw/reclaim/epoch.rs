//! Pins and grace periods, on collectors of the crate's own. Being private, they run no other
//! crate's garbage on our readers.
//!
//! Every 128th pin walks all the threads of its collector, asleep or not. So threads share a
//! collector in groups of eight, and a grace period waits for every group that has a thread.

use std::sync::Arc;

use super::lazy_array::{Lazy, LazyArray};
use crate::runtime::sync::{
    AtomicBool, AtomicU64, Collector, Guard, LazyLock, LocalHandle, Mutex, Ordering, fence,
    thread_local,
};

const THREADS_IN_A_GROUP: usize = 8;
const GROUPS_IN_A_BLOCK: usize = u64::BITS as usize / THREADS_IN_A_GROUP;

static BLOCKS: LazyLock<LazyArray<GroupBlock>> = LazyLock::new(LazyArray::default);

thread_local! {
    static MEMBER: GroupMember = GroupMember::join();
}

/// The groups of 64 threads.
#[derive(Default)]
struct GroupBlock {
    /// One bit for each thread that may be pinned, and so one byte for each group.
    members: AtomicU64,
    groups: [Lazy<ThreadGroup>; GROUPS_IN_A_BLOCK],
}

struct ThreadGroup {
    collector: Collector,
    /// For the threads of other groups, which move this one's epoch on while it sleeps.
    shared: Mutex<Option<SharedHandle>>,
}

struct SharedHandle(LocalHandle);

// SAFETY: a handle is not tied to a thread, only unsynchronised. This one is used under its
// group's lock, and its guards are dropped before that lock is.
unsafe impl Send for SharedHandle {}

impl Default for ThreadGroup {
    fn default() -> Self {
        Self { collector: Collector::new(), shared: Mutex::new(None) }
    }
}

impl ThreadGroup {
    /// Every grace period waits for this group, so a thread may pin it without joining.
    fn first() -> &'static Self {
        BLOCKS.get(0).groups[0].get_or_default()
    }

    /// The first group, and every other that has a member.
    fn in_use() -> impl Iterator<Item = &'static Self> {
        let first = Self::first();
        let occupied = BLOCKS.iter().flat_map(|block| {
            // Acquire: a thread that has left is done with what it read.
            let members = block.members.load(Ordering::Acquire).to_le_bytes();
            let groups = block.groups.iter().zip(members);
            groups.filter(|(_, members)| *members != 0).map(|(group, _)| group.get_or_default())
        });
        std::iter::once(first).chain(occupied.filter(move |group| !std::ptr::eq(*group, first)))
    }

    /// Runs `work` with a handle on this group, and says whether the group is the caller's own.
    /// `None` if another thread has the shared handle.
    fn try_with_handle(&self, work: impl Fn(&LocalHandle, bool)) -> Option<()> {
        let as_member = |member: &GroupMember| {
            std::ptr::eq(member.group, self).then(|| work(&member.handle, true))
        };
        MEMBER.try_with(as_member).ok().flatten().or_else(|| {
            let mut shared = self.shared.try_lock()?;
            work(&shared.get_or_insert_with(|| SharedHandle(self.collector.register())).0, false);
            Some(())
        })
    }
}

/// A thread's membership of a group.
struct GroupMember {
    handle: LocalHandle,
    group: &'static ThreadGroup,
    block: &'static GroupBlock,
    bit: u32,
}

impl GroupMember {
    /// Takes the first free bit, which keeps the groups few.
    fn join() -> Self {
        let take_lowest = |members: u64| members.checked_add(1).map(|next| members | next);
        let mut index = 0;
        let (block, bit) = loop {
            let block = BLOCKS.get(index);
            // Relaxed: the fence below orders it.
            match block.members.try_update(Ordering::Relaxed, Ordering::Relaxed, take_lowest) {
                Ok(before) => break (block, before.trailing_ones()),
                Err(_) => index += 1,
            }
        };
        // Pairs with the fence in `GracePeriod::start`: either that period waits for our
        // group, or we see that its entries are unlinked.
        fence(Ordering::SeqCst);
        let group = block.groups[bit as usize / THREADS_IN_A_GROUP].get_or_default();
        Self { handle: group.collector.register(), group, block, bit }
    }
}

impl Drop for GroupMember {
    fn drop(&mut self) {
        // A pin that another thread-local still holds keeps the bit set for good.
        if !self.handle.is_pinned() {
            // Release: see `ThreadGroup::in_use`.
            self.block.members.fetch_and(!(1 << self.bit), Ordering::Release);
        }
    }
}

/// While this lives, nothing retired after its start is freed.
pub(crate) struct Pin(#[expect(dead_code, reason = "held for its drop")] Guard);

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn pin() -> Pin {
    Pin(MEMBER.try_with(|member| member.handle.pin()).unwrap_or_else(|_| pin_during_thread_exit()))
}

#[cold]
fn pin_during_thread_exit() -> Guard {
    ThreadGroup::first().collector.register().pin()
}

/// Whether a grace period may be waiting for the calling thread itself.
pub(super) fn may_be_pinned() -> bool {
    MEMBER.try_with(|member| member.handle.is_pinned()).unwrap_or(true)
}

/// Is over once every pin that existed at its start has ended.
#[derive(Clone)]
pub(super) struct GracePeriod(Arc<[AwaitedGroup]>);

struct AwaitedGroup {
    group: &'static ThreadGroup,
    has_passed: AtomicBool,
}

impl GracePeriod {
    pub fn start() -> Self {
        // See `GroupMember::join`.
        fence(Ordering::SeqCst);
        let awaited = |group| AwaitedGroup { group, has_passed: AtomicBool::new(false) };
        let period = Self(ThreadGroup::in_use().map(awaited).collect());
        for (index, AwaitedGroup { group, .. }) in period.0.iter().enumerate() {
            let defer = |handle: &LocalHandle, is_own: bool| {
                let (period, guard) = (period.clone(), handle.pin());
                // Release: hands the readers' last accesses on to whoever frees.
                guard.defer(move || period.0[index].has_passed.store(true, Ordering::Release));
                // A handle that then falls idle would strand the signal in its own bag.
                guard.flush();
                drop(guard);
                // The signal is due two epochs on, and a sleeping group has nobody to get there.
                if !is_own {
                    handle.pin().flush();
                }
            };
            if group.try_with_handle(defer).is_none() {
                defer(&group.collector.register(), false);
            }
        }
        period
    }

    /// How many groups it waits for, to which its cost is in proportion.
    pub fn groups(&self) -> usize {
        self.0.len()
    }

    pub fn is_over(&self) -> bool {
        // Acquire: see `start`.
        self.0.iter().all(|awaited| awaited.has_passed.load(Ordering::Acquire))
    }

    /// Tries to move on the epoch of each group that it still waits for.
    pub fn advance(&self) {
        // Relaxed: only `is_over` lets anything be freed.
        for awaited in self.0.iter().filter(|awaited| !awaited.has_passed.load(Ordering::Relaxed)) {
            awaited.group.try_with_handle(|handle, _| handle.pin().flush());
        }
    }
}
