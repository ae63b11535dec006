//! Memory follows the entries down, however they are scattered.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use herdless::{Cache, Item, MockClock};

use crate::Gauge;

const KEYS: u64 = 100_000;
const MINUTE: Duration = Duration::from_secs(60);

fn is_kept(key: u64) -> bool {
    key.is_multiple_of(20)
}

#[test]
fn a_twentieth_of_the_entries_take_under_a_quarter_of_the_memory() {
    type Store = fn(&Cache<u64, u64>, u64);
    type Remove = fn(&Cache<u64, u64>, &MockClock);
    let routes: [(&str, Store, Remove); 3] = [
        ("retain", |it, key| it.insert(key, key), |it, _| it.retain(|key, _| is_kept(*key))),
        (
            "expiry",
            |it, key| it.insert_with_ttl(key, key, if is_kept(key) { 9 * MINUTE } else { MINUTE }),
            |_, clock| clock.advance(2 * MINUTE),
        ),
        (
            "a tag",
            |it, key| {
                it.insert_item(key, Item::new(key).tag(["go", "stay"][is_kept(key) as usize]))
            },
            |it, _| it.invalidate_tag("go"),
        ),
    ];
    for (name, store, remove) in routes {
        let (gauge, clock) = (Gauge::new(), MockClock::new());
        let cache = Cache::builder(KEYS).clock(clock.clone()).build().unwrap();
        (0..KEYS).for_each(|key| store(&cache, key));
        let full = gauge.bytes();
        remove(&cache, &clock);
        // The index of tags forgets an entry some upkeeps after the one that dropped it.
        (0..if name == "a tag" { 20 } else { 1 }).for_each(|_| cache.maintain());
        println!("{name}: {full} bytes, then {}", gauge.bytes());
        assert!(gauge.bytes() <= full / 4, "{name}");
        assert!((0..KEYS).all(|key| cache.get(&key) == is_kept(key).then_some(key)), "{name}");
        cache.invalidate_tag("stay");
        assert_eq!(cache.is_empty(), name == "a tag");
    }
}

/// A value that moved while it was in use would lose an update, or free its list twice.
#[test]
fn values_that_change_in_place_lose_nothing_while_they_move() {
    const KEYS: u64 = 20_000;
    let gauge = Gauge::new();
    let cache = Cache::<u64, (AtomicU64, Mutex<Vec<u8>>)>::new(KEYS);
    let add = |(count, list): &(AtomicU64, Mutex<Vec<u8>>)| {
        count.fetch_add(1, Relaxed);
        *list.lock().unwrap() = vec![0];
    };
    let (is_done, mut moves) = (AtomicBool::new(false), 0);
    let address = |key| cache.read(&key, |value| std::ptr::from_ref(value).addr());
    (0..KEYS).step_by(20).for_each(|key| cache.insert(key, Default::default()));
    let passes: u64 = thread::scope(|scope| {
        let pass = || {
            (0..KEYS).step_by(20).for_each(|key| cache.read(&key, add).unwrap());
            thread::yield_now();
        };
        let work = move |is_done: &AtomicBool| {
            (0..).take_while(|_| !is_done.load(Relaxed)).map(|_| pass()).count() as u64
        };
        let is_done = &is_done;
        let readers = [(); 2].map(|()| scope.spawn(move || work(is_done)));
        let addresses = || Vec::from_iter((0..KEYS).step_by(20).map(address));
        for _ in 0..100 {
            let others = (0..KEYS).filter(|key| !is_kept(*key));
            others.for_each(|key| cache.insert(key, Default::default()));
            let before = addresses();
            // Every chunk keeps a few of the others, and is mostly free.
            cache.retain(|key, _| is_kept(*key) || key % 100 == 1);
            (0..3).for_each(|_| cache.maintain());
            moves += addresses().iter().zip(before).filter(|(now, then)| *now != then).count();
            if moves > 2_000 {
                break;
            }
        }
        is_done.store(true, Relaxed);
        readers.map(|reader| reader.join().unwrap()).iter().sum()
    });
    assert!(moves > 0, "the test shows nothing");
    let count = |key| cache.read(&key, |value| value.0.load(Relaxed));
    assert!((0..KEYS).step_by(20).all(|key| count(key) == Some(passes)));
    drop((cache, gauge));
}
