//! Values that count themselves, and a place where user code blocks.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// These tests take turns, since one's busy threads would starve another's pinned ones.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Default)]
pub struct Census(Arc<Counts>);

#[derive(Default)]
struct Counts {
    alive: AtomicUsize,
    peak: AtomicUsize,
}

/// Its clones are one value, as those of an `Arc` are.
pub type Value = Arc<Counted>;

pub struct Counted {
    census: Census,
    on_drop: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Census {
    pub fn value(&self) -> Value {
        self.make(None)
    }

    pub fn value_that_runs(&self, on_drop: impl Fn() + Send + Sync + 'static) -> Value {
        self.make(Some(Box::new(on_drop)))
    }

    fn make(&self, on_drop: Option<Box<dyn Fn() + Send + Sync>>) -> Value {
        self.0.peak.fetch_max(self.0.alive.fetch_add(1, SeqCst) + 1, SeqCst);
        Arc::new(Counted { census: self.clone(), on_drop })
    }

    pub fn alive(&self) -> usize {
        self.0.alive.load(SeqCst)
    }

    pub fn peak(&self) -> usize {
        self.0.peak.load(SeqCst)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.on_drop.iter().for_each(|run| run());
        self.census.0.alive.fetch_sub(1, SeqCst);
    }
}

/// Stops the first thread that comes to it, until it is opened.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<GateState>, Condvar)>);

#[derive(Default)]
struct GateState {
    has_caught: bool,
    is_open: bool,
}

impl Gate {
    pub fn pass(&self) {
        let mut state = self.0.0.lock().unwrap();
        if !std::mem::replace(&mut state.has_caught, true) {
            drop(self.0.1.wait_while(state, |state| !state.is_open));
        }
    }

    pub fn has_caught(&self) -> bool {
        self.0.0.lock().unwrap().has_caught
    }

    /// Opens when the result is dropped, so that a failed test does not hang.
    pub fn opener(&self) -> impl Drop + use<> {
        struct Opener(Gate);
        impl Drop for Opener {
            fn drop(&mut self) {
                self.0.0.0.lock().unwrap().is_open = true;
                self.0.0.1.notify_all();
            }
        }
        Opener(self.clone())
    }
}

/// Turns a hang into a failure. It counts attempts, so a suspended process does not fail.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let pause = |_: &u32| thread::sleep(Duration::from_millis(1));
    assert!((0..30_000).inspect(pause).any(|_| holds()), "gave up waiting for {what}");
}

/// To the cache, a pinned thread that the machine starves for 250 ms holds a long pin. So a peak
/// gets three tries.
#[track_caller]
pub fn assert_peak(what: &str, most: usize, mut measure: impl FnMut() -> usize) {
    let mut peaks = Vec::new();
    let is_within = (0..3).map(|_| measure()).inspect(|&peak| peaks.push(peak)).any(|p| p <= most);
    println!("{what}: {peaks:?} values at the peak, of {most} allowed");
    assert!(is_within, "{what}: {peaks:?} values were alive, and {most} may be");
}
