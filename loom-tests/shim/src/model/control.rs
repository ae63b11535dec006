//! What a model calls.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

pub use loom::cell::UnsafeCell;

pub use super::epoch::Pins;
use super::search::{Event, Search};
use super::{epoch, statics, steps, word};

/// The most threads in a race.
pub const THREADS: usize = 3;
/// Loom panics at this many steps in one execution.
const MOST_STEPS: usize = 10_000;

thread_local! {
    static RACING: Cell<bool> = const { Cell::new(false) };
    static IMPERSONATED: Cell<usize> = const { Cell::new(0) };
    static EXPLORING: Cell<bool> = const { Cell::new(false) };
    /// An address near the top of each racer's stack.
    static STACKS: Cell<[usize; THREADS]> = const { Cell::new([0; THREADS]) };
}

/// Whether this thread is inside [`explore`].
pub fn is_exploring() -> bool {
    EXPLORING.get()
}

/// Whether `mutants` has turned on the fault with this number.
pub fn is_planted(fault: usize) -> bool {
    static PLANTED: LazyLock<Option<usize>> =
        LazyLock::new(|| std::env::var("HERDLESS_FAULT").ok()?.parse().ok());
    *PLANTED == Some(fault)
}

pub(super) fn is_racing() -> bool {
    RACING.get()
}

/// Whether loom knows, just now, what happens before what.
pub fn is_watching() -> bool {
    is_racing() && !steps::is_cut()
}

pub(super) fn current_thread() -> usize {
    if !is_racing() {
        return IMPERSONATED.get();
    }
    // Every step asks, and loom's thread-locals are a hash table. Stacks grow downwards.
    let (here, stacks) = (stack_address(), STACKS.get());
    (0..THREADS).min_by_key(|&thread| stacks[thread].wrapping_sub(here)).unwrap_or(0)
}

#[inline(always)]
fn stack_address() -> usize {
    let local = 0u8;
    std::hint::black_box(&raw const local).addr()
}

/// Drops the calling racer's thread-locals, as its exit would.
pub fn exit_thread() {
    statics::drop_locals(current_thread());
}

/// Runs `model` in every execution with at most `preemptions`, and counts them.
///
/// Under a bound a load reads only the latest write, since an older one would be a
/// preemption in disguise. A missing happens-before is still found.
pub fn explore(
    preemptions: Option<usize>,
    pins: Pins,
    model: impl Fn() + Send + Sync + 'static,
) -> u64 {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.max_branches = MOST_STEPS;
    // The environment can set these, and each would cut a model short in silence.
    (builder.max_duration, builder.max_permutations, builder.checkpoint_file) = (None, None, None);

    EXPLORING.set(true);
    epoch::PINS.set(pins);
    word::start_model(preemptions.is_none());
    let model = Arc::new(model);
    loop {
        steps::SEARCH.set((pins != Pins::Crossbeam).then(|| Search::new(preemptions.is_some())));
        let executions = Arc::new(AtomicU64::new(0));
        let (model, counted) = (model.clone(), executions.clone());
        builder.check(move || {
            model();
            statics::drop_all();
            if word::end_execution() {
                steps::SEARCH.with_borrow_mut(|search| search.as_mut().map(Search::wind_down));
            }
            counted.fetch_add(1, Ordering::Relaxed);
        });
        if word::end_pass() {
            EXPLORING.set(false);
            return executions.load(Ordering::Relaxed);
        }
    }
}

/// Runs part of the set-up with the thread-locals of the racer `thread`.
pub fn as_thread<R>(thread: usize, work: impl FnOnce() -> R) -> R {
    let before = IMPERSONATED.replace(thread);
    let result = work();
    IMPERSONATED.set(before);
    result
}

/// Runs `racer(0)` to `racer(threads - 1)` at once, and returns their answers.
/// `None` if the execution was cut: another one gives the same answers.
pub fn race<R>(threads: usize, racer: impl Fn(usize) -> R) -> Option<Vec<R>> {
    assert!(threads <= THREADS);
    let answers: Vec<_> = (0..threads).map(|_| Cell::new(None)).collect();
    let racer: &dyn Fn(usize) = &|thread| answers[thread].set(Some(racer(thread)));
    // SAFETY: each thread is done with it before `running` falls to zero.
    let racer: &'static dyn Fn(usize) = unsafe { std::mem::transmute(racer) };
    let running = Rc::new(Cell::new(threads));
    super::prepare_fences();
    steps::restart();
    word::start_race();
    STACKS.take();
    RACING.set(true);
    for thread in 0..threads {
        let (running, judge) = (running.clone(), loom::thread::current());
        loom::thread::spawn(move || {
            let mut stacks = STACKS.get();
            stacks[thread] = stack_address();
            STACKS.set(stacks);
            run_racer(thread, racer);
            running.set(running.get() - 1);
            judge.unpark();
        });
    }
    // Loom would treat a join as one more race to explore.
    while running.get() > 0 {
        loom::thread::park();
    }
    RACING.set(false);
    answers.iter().map(Cell::take).collect::<Option<_>>().filter(|_| !steps::is_cut())
}

/// A frame of its own, so that all of it lies below the address in `STACKS`.
#[inline(never)]
fn run_racer(thread: usize, racer: &dyn Fn(usize)) {
    assert_eq!(current_thread(), thread);
    steps::record(Event::Resume);
    racer(thread);
    steps::record(Event::Stop);
}

/// How many atomics the racers of this execution have made.
pub fn atomics_made_in_race() -> usize {
    word::made_in_race()
}
