//! One atomic word.
//!
//! A word is plain memory until it turns out to be contended: written in the race,
//! and used by two threads. That cuts the execution, and the model is then explored
//! again with the word given to loom. Only a pass that finds no such word counts.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use ahash::AHashSet;
use loom::sync::atomic::AtomicUsize;

use super::control::{THREADS, current_thread, is_racing};
use super::lock::Parked;
use super::search::{Event, History, UNWRITTEN};
use super::steps;
use crate::atomic::Operation;

/// An index, so that a word in freed memory is a panic and not a wild pointer.
pub struct Word(usize);

const FREED: &str = "an atomic in freed memory";

/// The same in every execution: who made the word, and how many it had made before.
type Name = (usize, usize);
/// The maker of the words that are older than the race.
const SET_UP: usize = THREADS;

struct State {
    name: Name,
    latest: u64,
    /// One bit for each racer.
    users: u8,
    is_written: bool,
    modelled: Option<Rc<Modelled>>,
}

/// Loom holds an index into `writes`, so that a load tells which write it read.
struct Modelled {
    index: AtomicUsize,
    writes: RefCell<Vec<(u64, History)>>,
}

#[derive(Default)]
struct Memory {
    words: Vec<State>,
    made: [usize; THREADS + 1],
    contended: AHashSet<Name>,
    newly_contended: AHashSet<Name>,
}

thread_local! {
    static MEMORY: RefCell<Memory> = RefCell::default();
    static STALE_LOADS: Cell<bool> = const { Cell::new(true) };
    /// While set, a load is no step, and reads the last write.
    static IS_PEEKING: Cell<bool> = const { Cell::new(false) };
    /// One bit for each thread whose loads are steps that read the last write.
    static CATCHING_UP: Cell<u8> = const { Cell::new(0) };
    static SPINNERS: Parked = Parked::default();
}

/// A spin, without the rounds that change nothing: the thread parks until `is_ready` holds of the
/// last writes, and then reads those. So a spin that cannot end is a deadlock that loom reports.
pub fn wait_until(mut is_ready: impl FnMut() -> bool) {
    assert!(is_racing() || is_ready(), "a lone thread waits for ever");
    while is_racing() {
        IS_PEEKING.set(true);
        let seems_ready = is_ready();
        IS_PEEKING.set(false);
        if !seems_ready {
            SPINNERS.with(Parked::park);
            continue;
        }
        let this_thread = 1 << current_thread();
        CATCHING_UP.set(CATCHING_UP.get() | this_thread);
        let is_over = is_ready();
        CATCHING_UP.set(CATCHING_UP.get() & !this_thread);
        if is_over {
            break;
        }
    }
}

pub(super) fn start_model(stale_loads: bool) {
    MEMORY.take();
    CATCHING_UP.set(0);
    SPINNERS.with(Parked::forget);
    STALE_LOADS.set(stale_loads);
}

pub(super) fn start_race() {
    MEMORY.with_borrow_mut(|memory| {
        for &(_, index) in memory.contended.iter().filter(|(maker, _)| *maker == SET_UP) {
            memory.words[index].give_to_loom();
        }
    });
}

/// True if this pass has found a contended word, and so will be repeated.
pub(super) fn end_execution() -> bool {
    MEMORY.with_borrow_mut(|memory| {
        memory.words.clear();
        memory.made = Default::default();
        !memory.newly_contended.is_empty()
    })
}

pub(super) fn made_in_race() -> usize {
    MEMORY.with_borrow(|memory| memory.made[..SET_UP].iter().sum())
}

/// True if every contended word was loom's throughout.
pub(super) fn end_pass() -> bool {
    MEMORY.with_borrow_mut(|memory| {
        let is_complete = memory.newly_contended.is_empty();
        memory.contended.extend(memory.newly_contended.drain());
        is_complete
    })
}

impl State {
    fn give_to_loom(&mut self) {
        let writes = RefCell::new(vec![(self.latest, UNWRITTEN)]);
        self.modelled = Some(Rc::new(Modelled { index: AtomicUsize::new(0), writes }));
    }
}

impl Memory {
    /// Notes a racer's use of a word, and returns the word if it is loom's.
    fn touch(&mut self, index: usize, may_write: bool) -> Option<Rc<Modelled>> {
        let word = self.words.get_mut(index).expect(FREED);
        if word.modelled.is_none() {
            word.users |= 1 << current_thread();
            word.is_written |= may_write;
            if word.is_written && word.users.count_ones() > 1 {
                self.newly_contended.insert(word.name);
                steps::cut();
            }
        }
        word.modelled.clone()
    }
}

impl Word {
    pub fn new(bits: u64) -> Self {
        let maker = if is_racing() { current_thread() } else { SET_UP };
        MEMORY.with_borrow_mut(|memory| {
            let name = (maker, memory.made[maker]);
            memory.made[maker] += 1;
            let users = u8::from(is_racing()) << maker;
            let mut word =
                State { name, latest: bits, users, is_written: is_racing(), modelled: None };
            if is_racing() && memory.contended.contains(&name) {
                // Loom then reports any access that does not happen after this.
                word.give_to_loom();
            }
            memory.words.push(word);
            Self(memory.words.len() - 1)
        })
    }

    fn touch(&self, may_write: bool) -> Option<Rc<Modelled>> {
        is_racing().then(|| MEMORY.with_borrow_mut(|memory| memory.touch(self.0, may_write)))?
    }

    fn latest(&self) -> u64 {
        MEMORY.with_borrow(|memory| memory.words.get(self.0).expect(FREED).latest)
    }

    pub fn load(&self, order: Ordering) -> u64 {
        // A copy, in case this memory is reused while the thread waits for its turn.
        let this = Self(self.0);
        let word = this.touch(false).filter(|_| !IS_PEEKING.get());
        let Some(word) = word else { return this.latest() };
        if !STALE_LOADS.get() || CATCHING_UP.get() & 1 << current_thread() != 0 {
            steps::take_turns();
            if !steps::is_cut() {
                word.read_last(order);
            }
            steps::end_step();
            return this.latest();
        }
        let index = (!steps::is_cut()).then(|| word.index.load(order));
        steps::end_step();
        let Some(index) = index.filter(|_| !steps::is_cut()) else { return this.latest() };
        let (bits, writer) = word.writes.borrow()[index];
        steps::record(Event::Read(writer));
        bits
    }

    pub(crate) fn modify(&self, operation: Operation, operand: u64, order: Ordering) -> u64 {
        let change = |old| Some(operation.apply(old, operand));
        self.change(order, None, change).expect("it always writes")
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        won: Ordering,
        lost: Ordering,
    ) -> Result<u64, u64> {
        let result = self.change(won, Some(lost), |seen| (seen == old).then_some(new));
        // Loom takes SeqCst for AcqRel, and would let a SeqCst load that follows go first.
        if won == Ordering::SeqCst && result.is_ok() {
            super::primitives::fence(won);
        }
        result
    }

    /// One read-modify-write. Without `lost`, the caller learns nothing from a
    /// refusal but will try again, so the state is as if it had not tried.
    pub(super) fn change(
        &self,
        won: Ordering,
        lost: Option<Ordering>,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let this = Self(self.0);
        let word = this.touch(true);
        if word.is_some() {
            steps::take_turns();
        }
        let old = this.latest();
        let new = change(old);
        MEMORY.with_borrow_mut(|memory| memory.words[this.0].latest = new.unwrap_or(old));
        if let Some(word) = word {
            match (new, lost) {
                _ if steps::is_cut() => {}
                (Some(new), _) => word.write(new, won),
                (None, Some(lost)) => word.read_last(lost),
                (None, None) => steps::refused(),
            }
            steps::end_step();
        }
        if new.is_some() {
            SPINNERS.with(Parked::wake_all);
        }
        new.map(|_| old).ok_or(old)
    }
}

impl Modelled {
    fn write(&self, bits: u64, order: Ordering) {
        let next = self.writes.borrow().len();
        let last = steps::without_switching(|| self.index.swap(next, order));
        assert_eq!(last + 1, next, "every write reads the one before it");
        let mut writes = self.writes.borrow_mut();
        let writer = steps::record(Event::Read(writes[last].1));
        writes.push((bits, writer));
    }

    fn read_last(&self, order: Ordering) {
        let fail = || self.index.compare_exchange(usize::MAX, 0, Ordering::Relaxed, order);
        let last = steps::without_switching(fail).expect_err("no write has that index");
        steps::record(Event::Read(self.writes.borrow()[last].1));
    }
}
