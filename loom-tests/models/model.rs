//! One race, how far it is explored, and what it may and must show.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use herdless_shim::{Pins, explore};

use crate::token;

thread_local! {
    pub static RUNNING: RefCell<String> = const { RefCell::new(String::new()) };
}

pub struct Model {
    pub name: String,
    /// `None` explores every execution.
    pub preemptions: Option<usize>,
    pins: Pins,
    run: Box<dyn Fn() + Send + Sync>,
    /// Checks what all the executions showed together.
    conclude: Box<dyn FnOnce() + Send>,
}

impl Model {
    /// Every execution must give one of `outcomes`, and some execution each of them.
    pub fn showing<T: Ord + Clone + Debug + Send + Sync + 'static>(
        name: impl Into<String>,
        outcomes: impl IntoIterator<Item = T>,
        run: impl Fn() -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let outcomes: BTreeSet<_> = outcomes.into_iter().collect();
        Self::between(name, outcomes.clone(), outcomes, run)
    }

    pub fn between<T: Ord + Debug + Send + Sync + 'static>(
        name: impl Into<String>,
        required: BTreeSet<T>,
        allowed: BTreeSet<T>,
        run: impl Fn() -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let unseen = Arc::new(Mutex::new(required));
        let still_unseen = unseen.clone();
        let run = Box::new(move || {
            let Some(outcome) = run() else { return };
            assert!(
                allowed.contains(&outcome),
                "a forbidden outcome\n{outcome:?}\nnot among{}",
                list(&allowed)
            );
            unseen.lock().unwrap().remove(&outcome);
        });
        let conclude = Box::new(move || {
            let unseen = still_unseen.lock().unwrap();
            assert!(unseen.is_empty(), "no execution gave{}", list(&unseen));
        });
        Self { name: name.into(), preemptions: None, pins: Pins::Off, run, conclude }
    }

    pub fn bounded(self, preemptions: usize) -> Self {
        Self { preemptions: Some(preemptions), ..self }
    }

    pub fn with_pins(self, pins: Pins) -> Self {
        Self { pins, ..self }
    }

    pub fn check(self) -> u64 {
        RUNNING.set(self.name.clone());
        let began = Instant::now();
        let executions = explore(self.preemptions, self.pins, move || {
            fastrand::seed(0);
            (self.run)();
            token::assert_all_dropped();
        });
        (self.conclude)();
        let bound = self.preemptions.map_or("exhaustive".into(), |bound| format!("bound {bound}"));
        let seconds = began.elapsed().as_secs_f32();
        println!("{executions:>8} executions {seconds:>5.1} s  {bound:<10}  {}", self.name);
        executions
    }
}

fn list<T: Debug>(outcomes: &BTreeSet<T>) -> String {
    outcomes.iter().map(|outcome| format!("\n{outcome:?}")).collect()
}
