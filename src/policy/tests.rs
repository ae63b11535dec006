use super::adaptive::{RIVAL_STEPS, SPARING_STEPS};
use super::queue::Queue;
use super::*;
use fastrand::Rng;
use std::collections::HashMap;

/// Entries by handle, with switches for the ways a real table can be awkward.
#[derive(Default)]
struct FakeTable {
    entries: HashMap<u64, Access>,
    keys: HashMap<(u32, u16), u64>,
    loading: Vec<u64>,
    /// Every entry looks as if a reader had just hit it in this era.
    hammered: Option<Era>,
    finds: usize,
    ghosts: Vec<GhostSet>,
}

impl Residents for FakeTable {
    type Entry = u64;

    const IS_PLAIN: bool = false;

    fn find(&mut self, handle: Handle) -> Option<u64> {
        self.finds += 1;
        self.keys.get(&(handle.hash, handle.id)).copied()
    }

    fn access(&self, key: u64) -> Access {
        self.hammered.map_or(self.entries[&key], |era| Access(era.0))
    }

    fn set_access(&mut self, key: u64, access: Access) {
        self.entries.insert(key, access);
    }

    fn is_loading(&self, key: u64) -> bool {
        self.loading.contains(&key)
    }

    fn weight(&self, _: u64) -> u32 {
        1
    }

    fn is_pinned(&self, _: u64) -> bool {
        false
    }

    fn expires_at(&self, _: u64) -> Nanos {
        Nanos::MAX
    }

    fn now(&self) -> Nanos {
        0
    }

    fn len(&self) -> u64 {
        self.keys.len() as u64
    }

    fn ghosts(&self, hash: u32) -> Option<&GhostSet> {
        self.ghosts.get(((u64::from(hash) * self.ghosts.len() as u64) >> 32) as usize)
    }

    fn ghosts_for(&self, key: u64) -> &GhostSet {
        self.ghosts(hash(key)).unwrap()
    }

    fn prefetch(&self, _: Handle) {}

    fn prefetch_victim(&self, _: Handle) {}
}

fn hash(key: u64) -> u32 {
    Rng::with_seed(key).u32(..)
}

struct FakeCache {
    policy: Policy,
    table: FakeTable,
    handles: HashMap<u64, Handle>,
    admissions: u16,
    capacity: usize,
    /// How many threads take turns, and the one whose turn it is.
    writers: usize,
    writer: usize,
}

impl FakeCache {
    fn new(capacity: usize) -> FakeCache {
        FakeCache {
            policy: Policy::new(Order::Adaptive, 32),
            table: FakeTable {
                ghosts: vec![GhostSet::default(); capacity * 2 / 7 + 2],
                ..FakeTable::default()
            },
            writers: 1,
            writer: 0,
            handles: HashMap::new(),
            admissions: 0,
            capacity,
        }
    }

    /// A cache that holds the keys below `capacity`.
    fn full(capacity: usize) -> FakeCache {
        let mut cache = FakeCache::new(capacity);
        cache.hit_ratio(0..capacity as u64);
        cache
    }

    /// Gets `key`, and inserts it on a miss. Returns whether it was a hit.
    fn request(&mut self, key: u64) -> bool {
        let era = self.policy.era();
        if let Some(access) = self.table.entries.get_mut(&key) {
            *access = access.after_hit(era).unwrap_or(*access);
            return true;
        }
        while self.handles.len() >= self.capacity {
            self.evict().expect("a full cache has a victim");
        }
        self.admissions = self.admissions.wrapping_add(1);
        let handle = Handle { hash: hash(key), id: self.admissions & 0xFFF };
        self.handles.insert(key, handle);
        self.table.keys.insert((handle.hash, handle.id), key);
        self.table.entries.insert(key, Access::new(era));
        if let Some(era) = self.policy.turn(self.writer).admit(handle, 1, &mut self.table) {
            self.table.entries.insert(key, Access::new(era));
        }
        if self.writers > 1 {
            self.writer = (self.writer + 1) % self.writers;
            HAND_OFFSET.set(self.writer * (1 << 20));
        }
        false
    }

    fn evict(&mut self) -> Option<u64> {
        let key = self.policy.turn(self.writer).victim(0, &mut self.table)?;
        self.remove(key);
        Some(key)
    }

    fn remove(&mut self, key: u64) {
        if let Some(handle) = self.handles.remove(&key) {
            self.table.keys.remove(&(handle.hash, handle.id));
            self.table.entries.remove(&key);
        }
    }

    fn hit_ratio(&mut self, keys: impl IntoIterator<Item = u64>) -> f64 {
        let hits: Vec<bool> = keys.into_iter().map(|key| self.request(key)).collect();
        hits.iter().filter(|&&hit| hit).count() as f64 / hits.len() as f64
    }

    fn heap_bytes(&self) -> usize {
        self.policy.shared.try_lock().unwrap().queues().map(Queue::heap_bytes).sum()
    }

    fn purge(&mut self) {
        let mut left = self.policy.begin_purge(self.table.len()).unwrap_or(0);
        while left > 0 {
            let mut turn = self.policy.turn(0);
            left = left.saturating_sub(turn.purge_step(&mut self.table).max(1));
            turn.leave();
        }
    }
}

fn laps(keys: std::ops::Range<u64>, laps: usize) -> impl Iterator<Item = u64> {
    std::iter::repeat_n(keys, laps).flatten()
}

/// Keys below `keys` with a popularity close to Zipf's.
fn skewed(keys: u64, requests: usize) -> impl Iterator<Item = u64> {
    let mut rng = Rng::with_seed(1);
    (0..requests).map(move |_| (keys as f64).powf(rng.f64()) as u64)
}

#[test]
fn repeated_hits_stop_writing_until_the_next_era() {
    for era in [Era::numbered(0), Era(u16::MAX)] {
        let states: Vec<_> =
            std::iter::successors(Some(Access::new(era)), |access| access.after_hit(era))
                .take(9)
                .collect();
        assert_eq!(states.len(), 4);
        assert!(states.is_sorted_by(|a, b| a.heat(era) < b.heat(era)));

        let (hot, next) = (states[3], Era::numbered(era.number() + 1));
        let renewed = hot.after_hit(next).unwrap();
        assert_eq!((hot.idle(next), renewed.idle(next)), (1, 0));
        assert!(renewed.heat(next) > hot.heat(next));
        assert_eq!(renewed.after_hit(next), None);
    }
}

#[test]
fn a_queue_keeps_its_order_through_purges() {
    let (mut rng, mut queue, mut model) = (Rng::with_seed(2), Queue::default(), Vec::new());
    let (mut fresh, mut nodes) = ((0..).map(|hash| Node::new(Handle { hash, id: 0 })), Vec::new());
    for step in 0..4_000 {
        let (count, is_growing) = (rng.usize(..20), step / 400 % 2 == 0);
        nodes.clear();
        match rng.u32(..10) {
            0 => {
                queue.take_unchecked(count, &mut nodes);
                let dead = Vec::from_iter(nodes.extract_if(.., |_| rng.bool()).map(|it| it.hash));
                model.retain(|hash| !dead.contains(hash));
                queue.push_checked(&nodes);
                if rng.u32(..20) == 0 {
                    queue.restart_purge();
                }
            }
            draw if draw < if is_growing { 8 } else { 3 } => {
                nodes.extend(fresh.by_ref().take(count));
                model.extend(nodes.iter().map(|node| node.hash));
                queue.push(&nodes);
            }
            _ => {
                queue.take(count, &mut nodes);
                let (used, unused) = nodes.split_at(nodes.len() - nodes.len() / 4);
                assert!(used.iter().map(|node| node.hash).eq(model.drain(..used.len())));
                queue.put_back(unused);
            }
        }
        assert!(queue.iter().map(|node| node.hash).eq(model.iter().copied()));
    }
}

#[test]
fn a_node_keeps_its_weight_to_within_a_sixteenth() {
    let handle = Handle { hash: u32::MAX, id: 0xFFF };
    let node = Node::new(handle).into_veteran().with_stamp(1023);
    let mut rng = Rng::with_seed(4);
    let drawn = (0..1_000).map(|_| (rng.u32(..) >> rng.u32(..32)).max(1));
    for weight in (1..100).chain([u32::MAX]).chain(drawn) {
        let node = node.with_weight(u32::MAX).with_weight(weight);
        assert!((u64::from(weight - weight / 16)..=weight.into()).contains(&node.weight()));
        assert_eq!((node.handle(), node.is_veteran(), node.stamp()), (handle, true, 1023));
    }
}

#[test]
fn many_writers_hit_as_often_as_one() {
    for capacity in [50, 500, 5_000] {
        let [alone, together] = [1, 32].map(|writers| {
            let mut cache = FakeCache { writers, ..FakeCache::new(capacity) };
            let ratio = cache.hit_ratio(skewed(100_000, 60_000));
            let hands = cache.policy.shared.try_lock().unwrap().holders().count();
            assert_eq!(hands > 1, writers > 1 && capacity > 128, "{hands} hands");
            ratio
        });
        assert!((alone - together).abs() < 0.003, "capacity {capacity}: {alone}, {together}");
    }
}

#[test]
fn an_idle_writer_strands_no_entries() {
    for order in [Order::Adaptive, Order::Recency] {
        let policy = Policy::new(order, 32);
        let mut cache = FakeCache { policy, writers: 32, ..FakeCache::new(2_000) };
        cache.hit_ratio(0..6_000);
        cache.writers = 1;
        cache.hit_ratio(10_000..10_600);
        assert_eq!(cache.policy.shared.try_lock().unwrap().holders().count(), 1);

        // Nor need another wait for that, if it runs out of victims.
        cache.writers = 32;
        cache.hit_ratio(20_000..21_000);
        assert_eq!(std::iter::from_fn(|| cache.evict()).count(), 2_000);
    }
}

#[test]
fn dead_handles_go_without_evictions_or_upkeep() {
    for order in [Order::Adaptive, Order::Recency] {
        let mut cache = FakeCache { policy: Policy::new(order, 2), ..FakeCache::new(10_000) };
        for key in 0..20_000 {
            cache.request(key);
            if key >= 1_000 {
                cache.remove(key - 500);
            }
        }
        assert!(cache.policy.handles().len() < 1_500, "{}", cache.policy.handles().len());
        assert_eq!(std::iter::from_fn(|| cache.evict()).count(), 1_000);
    }
}

#[test]
fn a_scan_leaves_the_working_set_alone() {
    let mut cache = FakeCache::new(500);
    cache.hit_ratio(laps(0..400, 3));
    cache.hit_ratio(1_000..11_000);
    assert!(cache.hit_ratio(0..400) > 0.97);
}

#[test]
fn a_scan_that_reads_each_key_twice_does_too() {
    let mut cache = FakeCache::new(500);
    cache.hit_ratio(laps(0..400, 3));
    cache.hit_ratio((1_000..3_000).flat_map(|key| [key, key]));
    assert!(cache.hit_ratio(0..400) > 0.97);
}

#[test]
fn a_loop_keeps_a_resident_part() {
    for length in [510, 600, 1_000, 2_500] {
        // The cache starts full of other keys, which the loop has to displace.
        let mut cache = FakeCache::full(500);
        let keys = 10_000..10_000 + length;
        cache.hit_ratio(laps(keys.clone(), 12));
        let (ratio, best) = (cache.hit_ratio(laps(keys, 3)), 500.0 / length as f64);
        assert!(ratio > 0.85 * best, "loop of {length}: {ratio}");
    }
}

#[test]
fn a_new_working_set_replaces_a_hot_one() {
    let mut cache = FakeCache::new(500);
    for start in [0, 1_000, 2_000, 3_000] {
        cache.hit_ratio(laps(start..start + 400, 5));
        assert!(cache.hit_ratio(laps(start..start + 400, 3)) > 0.97);
    }
}

#[test]
fn probation_grows_for_recency_and_shrinks_for_a_loop() {
    // Each key is used twice, with 300 other keys in between.
    let pairs = |keys: std::ops::Range<u64>| keys.flat_map(|key| [key, key - 150]);
    let mut cache = FakeCache::new(500);
    cache.hit_ratio(pairs(1_000..11_000));
    assert!(cache.hit_ratio(pairs(11_000..13_000)) > 0.48);

    cache.hit_ratio(laps(20_000..20_600, 15));
    assert!(cache.hit_ratio(20_000..20_600) > 0.75);
}

#[test]
fn popular_keys_stay_at_any_capacity() {
    for capacity in (1..=10).chain([100, 1_000]) {
        let mut cache = FakeCache::new(capacity);
        let ratio = cache.hit_ratio(skewed(10_000, 10_000));
        assert_eq!(cache.policy.handles().len(), capacity);
        let best = (capacity as f64 + 1.0).ln() / 10_000f64.ln();
        let share = if capacity < 100 { 0.15 } else { 0.75 };
        assert!(ratio > share * best, "capacity {capacity}: {ratio}");
        // Whatever fits ends up resident.
        let keys = 20_000..20_000 + capacity as u64 * 4 / 5 + 1;
        cache.hit_ratio(laps(keys.clone(), 20));
        assert_eq!(cache.hit_ratio(keys), 1.0, "capacity {capacity}");
    }
}

#[test]
fn loops_survive_the_wrapping_of_eras() {
    let mut cache = FakeCache::new(100);
    let mut wraps = 0;
    cache.hit_ratio(laps(0..200, 2));
    for _ in 0..400 {
        let before = cache.policy.era();
        assert!(cache.hit_ratio(0..200) > 0.4);
        wraps += u32::from(cache.policy.era().0 < before.0);
    }
    assert!(wraps > 0);
}

#[test]
fn dead_handles_are_skipped_and_forgotten() {
    let mut cache = FakeCache::full(1_000);
    (0..1_000).filter(|&key| key != 700).for_each(|key| cache.remove(key));
    assert_eq!(cache.policy.handles().len(), 1_000);
    assert_eq!(cache.evict(), Some(700));
    assert_eq!(cache.evict(), None);
    assert_eq!(cache.policy.handles().len(), 0);
}

#[test]
fn no_live_handle_is_ever_lost() {
    let mut rng = Rng::with_seed(3);
    let mut cache = FakeCache::new(200);
    for _ in 0..30_000 {
        match rng.u32(..1_000) {
            0 => cache.capacity = rng.usize(1..400),
            1..4 => {
                cache.purge();
                let live = cache.handles.len();
                assert!(
                    cache.policy.handles().len() <= live + live / 4 + 32 + 16,
                    "and the scouts"
                );
            }
            4..8 => cache.writers = rng.usize(1..5),
            8..200 => cache.remove(rng.u64(..600)),
            _ => _ = cache.request(rng.u64(..600)),
        }
    }
    while cache.evict().is_some() {}
    assert!(cache.handles.is_empty());
}

#[test]
fn duplicate_handles_each_yield_a_victim() {
    let handle = Handle { hash: 0, id: 0 };
    let FakeCache { policy, mut table, .. } = FakeCache::new(100);
    table.keys.insert((0, 0), 7);
    table.entries.insert(7, Access::new(policy.era()));
    for admitted in 0..1_000 {
        if admitted >= 100 {
            assert_eq!(policy.turn(0).victim(0, &mut table), Some(7));
        }
        policy.turn(0).admit(handle, 1, &mut table);
    }
    assert_eq!(std::iter::from_fn(|| policy.turn(0).victim(0, &mut table)).count(), 100);
}

#[test]
fn work_is_bounded_while_readers_hit_everything() {
    let mut cache = FakeCache::full(2_000);
    for key in 2_000..2_300 {
        cache.table.hammered = Some(cache.policy.era());
        cache.table.finds = 0;
        cache.request(key);
        assert!(cache.table.finds <= SPARING_STEPS as usize + 1 + RIVAL_STEPS as usize);
    }
}

#[test]
fn loading_entries_go_last_but_do_go() {
    for capacity in [2, 10, 50] {
        for idle in 0..capacity {
            let mut cache = FakeCache::full(capacity as usize);
            cache.table.loading = (0..capacity).filter(|&key| key != idle).collect();
            assert_eq!(cache.evict(), Some(idle));
            cache.table.finds = 0;
            assert!(cache.evict().is_some());
            assert!(cache.table.finds <= 2 * SPARING_STEPS as usize + 1);
        }
    }
}

#[test]
fn memory_follows_the_length() {
    assert_eq!(FakeCache::new(10_000).heap_bytes(), 0);
    let mut cache = FakeCache::full(10_000);
    cache.hit_ratio(skewed(10_000_000, 60_000));
    assert!(cache.heap_bytes() <= 10 * 10_000, "{}", cache.heap_bytes());

    cache.capacity = 1_000;
    cache.request(u64::MAX);
    assert!(cache.heap_bytes() <= 16 * 1_000, "{}", cache.heap_bytes());

    cache.table.keys.clear();
    cache.purge();
    assert!(cache.heap_bytes() <= 2_000, "{}", cache.heap_bytes());
}
