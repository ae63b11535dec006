use super::adaptive::{RIVAL_STEPS, SPARING_STEPS};
use super::queue::{Chunks, Queue};
use super::*;
use fastrand::Rng;
use std::collections::{HashMap, HashSet};

/// Entries by handle, with switches for the ways a real shard can be awkward.
#[derive(Default)]
struct FakeTable {
    entries: HashMap<u64, Access>,
    keys: HashMap<(u32, u16), u64>,
    loading: Vec<u64>,
    /// Every entry looks as if a reader had just hit it in this era.
    hammered: Option<Era>,
    finds: usize,
}

impl Residents for FakeTable {
    type Entry = u64;

    const IS_PLAIN: bool = false;

    fn find(&mut self, handle: Handle) -> Option<u64> {
        self.finds += 1;
        self.keys.get(&(handle.hash, handle.id)).copied()
    }

    fn find_fresh(&mut self, handle: Handle) -> Option<u64> {
        self.find(handle).filter(|&key| !self.is_loading(key))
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

    fn prefetch(&self, _: Handle) {}
}

struct FakeShard {
    policy: Policy,
    table: FakeTable,
    handles: HashMap<u64, Handle>,
    admissions: u16,
    capacity: usize,
}

impl FakeShard {
    fn new(capacity: usize) -> FakeShard {
        FakeShard {
            policy: Policy::adaptive(),
            table: FakeTable::default(),
            handles: HashMap::new(),
            admissions: 0,
            capacity,
        }
    }

    /// A shard that holds the keys below `capacity`.
    fn full(capacity: usize) -> FakeShard {
        let mut shard = FakeShard::new(capacity);
        shard.hit_ratio(0..capacity as u64);
        shard
    }

    /// Gets `key`, and inserts it on a miss. Returns whether it was a hit.
    fn request(&mut self, key: u64) -> bool {
        let era = self.policy.era();
        if let Some(access) = self.table.entries.get_mut(&key) {
            *access = access.after_hit(era).unwrap_or(*access);
            return true;
        }
        while self.handles.len() >= self.capacity {
            self.evict().expect("a full shard has a victim");
        }
        self.admissions = self.admissions.wrapping_add(1);
        // The bits that choose the shard are the same for all its keys.
        let handle =
            Handle { hash: Rng::with_seed(key).u32(..) & !63, id: self.admissions & 0xFFF };
        self.handles.insert(key, handle);
        self.table.keys.insert((handle.hash, handle.id), key);
        self.table.entries.insert(key, Access::new(era));
        self.policy.admit(handle, 1, &mut self.table);
        false
    }

    fn evict(&mut self) -> Option<u64> {
        let key = self.policy.victim(0, &mut self.table)?;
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
        self.policy.adaptive.heap_bytes().iter().sum()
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
    for era in [Era::FIRST, Era(u16::MAX)] {
        let states: Vec<_> =
            std::iter::successors(Some(Access::new(era)), |access| access.after_hit(era))
                .take(9)
                .collect();
        assert_eq!(states.len(), 4);
        assert!(states.is_sorted_by(|a, b| a.heat(era) < b.heat(era)));

        let (hot, next) = (states[3], era.next());
        let renewed = hot.after_hit(next).unwrap();
        assert_eq!((hot.idle(next), renewed.idle(next)), (1, 0));
        assert!(renewed.heat(next) > hot.heat(next));
        assert_eq!(renewed.after_hit(next), None);
    }
}

#[test]
fn queues_that_share_a_pool_keep_their_order() {
    let mut rng = Rng::with_seed(2);
    let mut pool = Chunks::new();
    let mut queues = [Queue::new(), Queue::new()];
    let mut models = [(); 2].map(|()| std::collections::VecDeque::new());
    let hash = |node: Node| node.hash;
    for step in 0..40_000 {
        let which = rng.usize(..2);
        let (queue, model) = (&mut queues[which], &mut models[which]);
        let growing = step / 4_000 % 2 == 0;
        if rng.u32(..10) < if growing { 7 } else { 3 } {
            queue.push(&mut pool, Node::new(Handle { hash: step, id: 0 }));
            model.push_back(step);
        } else {
            assert_eq!(queue.pop(&mut pool).map(hash), model.pop_front());
        }
        let ahead = rng.u32(..31);
        assert_eq!(queue.peek(&pool, ahead).map(hash), model.get(ahead as usize).copied());
        if step % 500 == 0 {
            pool.shrink(queues.each_mut());
        }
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
fn regrouping_keeps_every_handle_and_the_order() {
    for new in [Policy::adaptive, Policy::recency] {
        let mut table = FakeTable::default();
        let mut policies = [(); 4].map(|()| new());
        for key in 0..400 {
            let handle = Handle { hash: key, id: 0 };
            table.keys.insert((key, 0), key.into());
            policies[0].admit(handle, 1, &mut table);
            table.entries.insert(key.into(), Access::new(policies[0].era()));
        }
        regroup(&mut policies.each_mut(), 4, &mut table);
        assert_eq!(policies.each_ref().map(Policy::len), [100; 4]);
        regroup(&mut policies.each_mut(), 1, &mut table);
        let victims: Vec<_> = std::iter::from_fn(|| policies[0].victim(0, &mut table)).collect();
        assert_eq!(victims.iter().collect::<HashSet<_>>().len(), 400);
        // The newest entry was in probation, and may go first.
        assert!(victims.iter().filter(|&&key| key < 390).map(|key| key / 8).is_sorted());
    }
}

#[test]
fn a_scan_leaves_the_working_set_alone() {
    let mut shard = FakeShard::new(500);
    shard.hit_ratio(laps(0..400, 3));
    shard.hit_ratio(1_000..11_000);
    assert!(shard.hit_ratio(0..400) > 0.97);
}

#[test]
fn a_scan_that_reads_each_key_twice_does_too() {
    let mut shard = FakeShard::new(500);
    shard.hit_ratio(laps(0..400, 3));
    shard.hit_ratio((1_000..3_000).flat_map(|key| [key, key]));
    assert!(shard.hit_ratio(0..400) > 0.97);
}

#[test]
fn a_loop_keeps_a_resident_part() {
    for length in [510, 600, 1_000, 2_500] {
        // The shard starts full of other keys, which the loop has to displace.
        let mut shard = FakeShard::full(500);
        let keys = 10_000..10_000 + length;
        shard.hit_ratio(laps(keys.clone(), 12));
        let (ratio, best) = (shard.hit_ratio(laps(keys, 3)), 500.0 / length as f64);
        assert!(ratio > 0.85 * best, "loop of {length}: {ratio}");
    }
}

#[test]
fn a_new_working_set_replaces_a_hot_one() {
    let mut shard = FakeShard::new(500);
    for start in [0, 1_000, 2_000, 3_000] {
        shard.hit_ratio(laps(start..start + 400, 5));
        assert!(shard.hit_ratio(laps(start..start + 400, 3)) > 0.97);
    }
}

#[test]
fn probation_grows_for_recency_and_shrinks_for_a_loop() {
    // Each key is used twice, with 300 other keys in between.
    let pairs = |keys: std::ops::Range<u64>| keys.flat_map(|key| [key, key - 150]);
    let mut shard = FakeShard::new(500);
    shard.hit_ratio(pairs(1_000..11_000));
    assert!(shard.hit_ratio(pairs(11_000..13_000)) > 0.48);

    shard.hit_ratio(laps(20_000..20_600, 15));
    assert!(shard.hit_ratio(20_000..20_600) > 0.75);
}

#[test]
fn popular_keys_stay_at_any_capacity() {
    for capacity in (1..=10).chain([100, 1_000]) {
        let mut shard = FakeShard::new(capacity);
        let ratio = shard.hit_ratio(skewed(10_000, 10_000));
        assert_eq!(shard.policy.len(), capacity);
        let best = (capacity as f64 + 1.0).ln() / 10_000f64.ln();
        let share = if capacity < 100 { 0.15 } else { 0.75 };
        assert!(ratio > share * best, "capacity {capacity}: {ratio}");
        // Whatever fits ends up resident.
        let keys = 20_000..20_000 + capacity as u64 * 4 / 5 + 1;
        shard.hit_ratio(laps(keys.clone(), 20));
        assert_eq!(shard.hit_ratio(keys), 1.0, "capacity {capacity}");
    }
}

#[test]
fn loops_survive_the_wrapping_of_eras() {
    let mut shard = FakeShard::new(100);
    let mut wraps = 0;
    shard.hit_ratio(laps(0..200, 2));
    for _ in 0..400 {
        let before = shard.policy.era();
        assert!(shard.hit_ratio(0..200) > 0.4);
        wraps += u32::from(shard.policy.era().0 < before.0);
    }
    assert!(wraps > 0);
}

#[test]
fn dead_handles_are_skipped_and_forgotten() {
    let mut shard = FakeShard::full(1_000);
    (0..1_000).filter(|&key| key != 700).for_each(|key| shard.remove(key));
    assert_eq!(shard.policy.len(), 1_000);
    assert_eq!(shard.evict(), Some(700));
    assert_eq!(shard.evict(), None);
    assert_eq!(shard.policy.len(), 0);
}

#[test]
fn no_live_handle_is_ever_lost() {
    let mut rng = Rng::with_seed(3);
    let mut shard = FakeShard::new(200);
    for _ in 0..30_000 {
        match rng.u32(..1_000) {
            0 => shard.capacity = rng.usize(1..400),
            1..4 => {
                shard.policy.purge(&mut shard.table);
                assert_eq!(shard.policy.len(), shard.handles.len());
            }
            4..200 => shard.remove(rng.u64(..600)),
            _ => _ = shard.request(rng.u64(..600)),
        }
    }
    while shard.evict().is_some() {}
    assert!(shard.handles.is_empty());
}

#[test]
fn duplicate_handles_each_yield_a_victim() {
    let handle = Handle { hash: 0, id: 0 };
    let (mut policy, mut table) = (Policy::adaptive(), FakeTable::default());
    table.keys.insert((0, 0), 7);
    table.entries.insert(7, Access::new(policy.era()));
    for admitted in 0..1_000 {
        if admitted >= 100 {
            assert_eq!(policy.victim(0, &mut table), Some(7));
        }
        policy.admit(handle, 1, &mut table);
    }
    assert_eq!(std::iter::from_fn(|| policy.victim(0, &mut table)).count(), 100);
}

#[test]
fn work_is_bounded_while_readers_hit_everything() {
    let mut shard = FakeShard::full(2_000);
    for key in 2_000..2_300 {
        shard.table.hammered = Some(shard.policy.era());
        shard.table.finds = 0;
        shard.request(key);
        assert!(shard.table.finds <= (SPARING_STEPS + 1 + RIVAL_STEPS) as usize);
    }
}

#[test]
fn loading_entries_go_last_but_do_go() {
    for capacity in [2, 10, 50] {
        for idle in 0..capacity {
            let mut shard = FakeShard::full(capacity as usize);
            shard.table.loading = (0..capacity).filter(|&key| key != idle).collect();
            assert_eq!(shard.evict(), Some(idle));
            shard.table.finds = 0;
            assert!(shard.evict().is_some());
            assert!(shard.table.finds <= 2 * SPARING_STEPS as usize + 1);
        }
    }
}

#[test]
fn memory_follows_the_length() {
    assert_eq!(FakeShard::new(10_000).heap_bytes(), 0);
    let mut shard = FakeShard::full(10_000);
    assert_eq!(shard.policy.adaptive.heap_bytes()[1], 0);
    shard.hit_ratio(skewed(10_000_000, 60_000));
    assert!(shard.heap_bytes() <= 20 * 10_000, "{}", shard.heap_bytes());

    shard.capacity = 1_000;
    shard.request(u64::MAX);
    assert!(shard.heap_bytes() <= 36 * 1_000, "{}", shard.heap_bytes());

    shard.table.keys.clear();
    shard.policy.purge(&mut shard.table);
    assert_eq!(shard.heap_bytes(), 0);
}
