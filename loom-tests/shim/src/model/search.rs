//! Cuts off an execution that reaches a state that an earlier one has explored.
//!
//! A thread is determined by which write each of its steps read, and every write
//! reads the one before it. So these histories, one for each thread, are the whole
//! state, in whatever order the steps were taken. They are compared exactly.

use ahash::AHashMap;

use super::control::THREADS;

/// Names a thread's steps so far, and so the write that the last of them made.
pub type History = u32;

/// The first value of a word, which no step wrote.
pub const UNWRITTEN: History = 0;

/// How long a pass that will be repeated goes on looking for more contended words.
const MOST_IN_VAIN: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    /// The thread starts or wakes.
    Resume,
    Read(History),
    /// The thread is about to park or end.
    Stop,
}

#[derive(Default)]
pub struct Search {
    pub is_bounded: bool,
    histories: AHashMap<(History, History), History>,
    /// The fewest preemptions that each state was explored with.
    explored: AHashMap<State, usize>,
    /// The events of the last execution, whose beginning loom replays.
    trail: Vec<(usize, Event)>,
    depth: usize,
    state: State,
    preemptions: usize,
    /// The executions since it became known that this pass will be repeated.
    spent_in_vain: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    threads: [History; THREADS],
    /// Under a bound, the thread that can go on without a preemption.
    running: Option<usize>,
}

impl Search {
    pub fn new(is_bounded: bool) -> Self {
        Self { is_bounded, ..Self::default() }
    }

    pub fn restart(&mut self) {
        (self.depth, self.preemptions) = (0, 0);
        self.state = State { threads: std::array::from_fn(|t| t as History + 1), running: None };
    }

    /// Notes the end of an execution in a pass that will be repeated.
    pub fn wind_down(&mut self) {
        self.spent_in_vain += 1;
    }

    pub fn history(&self, thread: usize) -> History {
        self.state.threads[thread]
    }

    /// False if the event leads to a state that needs no more exploring.
    pub fn record(&mut self, thread: usize, event: Event) -> bool {
        if self.is_bounded {
            self.preemptions += usize::from(self.state.running.is_some_and(|last| last != thread));
            self.state.running = (event != Event::Stop).then_some(thread);
        }
        if let Event::Read(write) = event {
            let unused = (self.histories.len() + THREADS + 1) as History;
            let history = &mut self.state.threads[thread];
            *history = *self.histories.entry((*history, write)).or_insert(unused);
        }

        self.depth += 1;
        if self.trail.get(self.depth - 1) == Some(&(thread, event)) {
            return true;
        }
        self.trail.truncate(self.depth - 1);
        self.trail.push((thread, event));
        if !matches!(event, Event::Read(_)) {
            return true;
        }
        let fewest = self.explored.entry(self.state).or_insert(usize::MAX);
        let is_new = self.preemptions < *fewest;
        *fewest = self.preemptions.min(*fewest);
        is_new && self.spent_in_vain < MOST_IN_VAIN
    }
}
