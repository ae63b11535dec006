//! Slots and epochs alone, which is small enough to explore with every stale load.

use herdless_shim::sync::{AtomicBool, Ordering, PlainMemory};
use herdless_shim::{Pins, as_thread, race};

use crate::Model;
use crate::epoch::Epochs;
use crate::slots::Slots;

/// How many slots there are at first.
const SLOTS: usize = 8;

/// What the reader finds in its slot.
#[derive(Clone, Copy, Debug)]
enum Start {
    ItsToken,
    AnothersToken,
    Closed,
    NoSlot,
    HalfTaken,
}

pub fn models() -> Vec<Model> {
    use Start::*;
    let freeing = [ItsToken, AnothersToken, Closed, NoSlot, HalfTaken].map(|start| {
        let name = format!("pins, {start:?}: read | retire, free");
        Model::showing(name, [false, true], move || read_and_free(start))
    });
    let others = [
        Model::showing("pins: read, close | retire, free", [false, true], || closing(false)),
        Model::showing("pins: read | close, retire, free", [false, true], || closing(true)),
        Model::showing("pins: read, unpin | retire, free", [false, true], unpinning),
        Model::showing("pins: read, advance | retire, free", [false, true], advanced_by_another),
        Model::showing("pins: read | advance | retire, free", [false, true], three_threads),
    ];
    let sharing = [
        Model::showing("pins: take | take, one home", [1, 2], one_home),
        Model::showing("pins: add slots | add slots", [SLOTS / 2 + 2], crowded),
        Model::showing("pins: take | visit", [false, true], visited),
    ];
    freeing.into_iter().chain(others).map(|it| it.with_pins(Pins::On)).chain(sharing).collect()
}

/// One entry, and the pins that protect it.
struct Scene {
    epochs: Epochs,
    slots: Slots<u32>,
    is_unlinked: AtomicBool,
    entry: PlainMemory,
}

impl Scene {
    fn new() -> Self {
        let (epochs, is_unlinked, entry) = Default::default();
        Self { epochs, slots: Slots::new(1), is_unlinked, entry }
    }

    /// Thread 0 has a slot.
    fn warm() -> Self {
        let scene = Self::new();
        as_thread(0, || scene.read());
        scene
    }

    /// Gives `thread` the same home as thread 0.
    fn share_home(&self, thread: usize) {
        (1..SLOTS).for_each(|other| _ = as_thread(10 + other, || self.slots.home()));
        assert_eq!(as_thread(thread, || self.slots.home()), 0);
    }

    fn read(&self) {
        let _pin = self.epochs.pin(&self.slots);
        self.use_entry();
    }

    fn use_entry(&self) {
        if !self.is_unlinked.load(Ordering::Acquire) {
            self.entry.write();
        }
    }

    fn retire(&self) -> u64 {
        self.is_unlinked.store(true, Ordering::Release);
        self.epochs.stamp()
    }

    fn advance(&self) {
        // SAFETY: those are all the pins.
        unsafe { self.epochs.advance(|_| self.slots.oldest_pin()) };
    }

    fn free_if_safe(&self, stamp: u64) -> bool {
        let is_safe = stamp < self.epochs.safe_below();
        if is_safe {
            self.entry.write();
        }
        is_safe
    }

    fn retire_and_free(&self) -> bool {
        let stamp = self.retire();
        self.advance();
        self.free_if_safe(stamp)
    }

    fn close(&self) {
        self.slots.visit().for_each(|visit| visit.close());
    }
}

/// Runs `read` as thread 0, and returns what `free` does.
fn beside(read: impl Fn(), free: impl Fn() -> bool) -> Option<bool> {
    let racer = |thread| if thread == 0 { (read(), false).1 } else { free() };
    Some(race(2, racer)?[1])
}

fn read_and_free(start: Start) -> Option<bool> {
    let scene = if let Start::NoSlot = start { Scene::new() } else { Scene::warm() };
    let mut taken = Vec::new();
    match start {
        Start::ItsToken | Start::NoSlot => {}
        Start::AnothersToken => {
            scene.share_home(2);
            as_thread(2, || scene.read());
        }
        Start::Closed => scene.close(),
        Start::HalfTaken => {
            taken.extend((0..SLOTS / 2).map(|_| scene.epochs.pin(&scene.slots)));
            taken.iter_mut().for_each(|slot| slot.unpin());
        }
    }
    beside(|| scene.read(), || scene.retire_and_free())
}

fn closing(is_writers_job: bool) -> Option<bool> {
    let scene = Scene::warm();
    let close_if = |is_ours: bool| _ = is_ours.then(|| scene.close());
    let read = || {
        scene.read();
        close_if(!is_writers_job);
    };
    beside(read, || {
        close_if(is_writers_job);
        scene.retire_and_free()
    })
}

fn unpinning() -> Option<bool> {
    let scene = Scene::warm();
    let read = || {
        let mut pin = scene.epochs.pin(&scene.slots);
        scene.use_entry();
        pin.unpin();
    };
    beside(read, || scene.retire_and_free())
}

/// Only the stamp's own fence orders the unlinking, and only `safe_below` the freeing.
fn advanced_by_another() -> Option<bool> {
    let scene = Scene::warm();
    let read = || {
        scene.read();
        scene.advance();
        scene.read();
    };
    beside(read, || scene.free_if_safe(scene.retire()))
}

fn three_threads() -> Option<bool> {
    let scene = Scene::warm();
    let racer = |thread| match thread {
        0 => (scene.read(), false).1,
        1 => (scene.advance(), false).1,
        _ => scene.free_if_safe(scene.retire()),
    };
    Some(race(3, racer)?[2])
}

/// Returns how many slots they used.
fn crowded() -> Option<usize> {
    let slots = Slots::<u32>::new(1);
    let taken: Vec<_> = (0..SLOTS / 2).map(|_| as_thread(0, || slots.take(0))).collect();
    // Thread 1 gets the same place as thread 0 among the first slots, and another among the new.
    (1..SLOTS).for_each(|other| _ = as_thread(10 + other, || slots.home()));
    as_thread(1, || slots.home());
    race(2, |_| drop(slots.take(0)))?;
    drop(taken);
    Some(slots.visit().count())
}

/// Returns how many slots they used.
fn one_home() -> Option<usize> {
    let scene = Scene::warm();
    scene.share_home(1);
    race(2, |_| *scene.slots.take(0) += 1)?;
    let counts: Vec<u32> = scene.slots.visit().map(|visit| *visit.taken).collect();
    assert_eq!(counts.iter().sum::<u32>(), 2);
    Some(counts.len())
}

/// Returns whether the visitor found what the owner left.
fn visited() -> Option<bool> {
    let scene = Scene::warm();
    beside(|| *scene.slots.take(0) += 1, || scene.slots.visit().any(|visit| *visit.taken == 1))
}
