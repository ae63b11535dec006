//! `models [--list] [--exhaustive] [WORD]...` runs the models whose names have every word.

mod books;
mod cap;
mod checker;
mod compaction;
mod fast_path;
mod fixture;
mod invalidation;
mod lease_word;
mod loads;
mod model;
mod orders;
mod overtaken;
mod parts;
mod pins;
mod polled;
mod reclaim;
mod restores;
#[cfg(target_os = "linux")]
mod stacks;
mod state;
mod successors;
mod table;
mod token;
mod updates;
mod upkeep;
mod waiting;

// These parts are private, so their shipped files are compiled here again.
#[allow(dead_code)]
#[path = "../../src/value/backend.rs"]
mod backend;
#[allow(dead_code)]
#[path = "../../src/raw/reclaim/backlog.rs"]
mod backlog;
#[allow(dead_code)]
#[path = "../../src/engine/counters.rs"]
mod counters;
#[allow(dead_code)]
#[path = "../../src/raw/reclaim/epoch.rs"]
mod epoch;
#[allow(dead_code)]
#[path = "../../src/value/flight.rs"]
mod flight;
#[allow(dead_code, unused_imports, clippy::module_inception)]
#[path = "../../src/load/backend/mod.rs"]
mod gate;
#[allow(dead_code)]
#[path = "../../src/raw/reclaim/lazy_array.rs"]
mod lazy_array;
#[allow(dead_code)]
#[path = "../../src/engine/update/queues.rs"]
mod queues;
#[path = "../../src/engine/restores.rs"]
mod restore_log;
#[allow(dead_code)]
#[path = "../../src/runtime/signal.rs"]
mod signal;
#[allow(dead_code)]
#[path = "../../src/raw/reclaim/slots.rs"]
mod slots;
#[allow(dead_code)]
#[path = "../../src/value/stats.rs"]
mod stats;
#[allow(dead_code)]
#[path = "../../src/engine/striped.rs"]
mod striped;
#[allow(dead_code)]
#[path = "../../src/runtime/succession.rs"]
mod succession;
#[allow(dead_code)]
#[path = "../../src/runtime/util.rs"]
mod util;

/// The paths by which those files name each other.
use herdless_shim::sync;

mod runtime {
    pub(crate) use herdless_shim::sync;

    pub(crate) use crate::{signal, succession, util};

    pub(crate) mod time {
        pub type Nanos = u64;

        /// Time stands still for the gate's models, so no alarm is ever due.
        #[derive(Default)]
        pub struct Clock;
        pub struct Alarm;

        impl Clock {
            pub fn now(&self) -> Nanos {
                0
            }

            pub fn exact(&self) -> Nanos {
                0
            }

            pub fn alarm(&self, _deadline: Nanos, _waker: std::task::Waker) -> Alarm {
                Alarm
            }
        }
    }
}

mod raw {
    pub(crate) mod reclaim {
        pub(crate) use crate::lazy_array::LazyArray;
    }

    /// The backlog only asks for an entry's size.
    pub(crate) mod entry {
        pub type Entry<K, V> = (K, V);
    }
}

mod value {
    pub(crate) use crate::{backend, stats};
}

mod engine {
    pub(crate) use crate::counters;
}

use std::process;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use model::{Model, RUNNING};

/// The exit status that means a model found a fault, and nothing else.
const FAULT: i32 = 3;

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).collect();
    let mut has_flag = |flag| words.extract_if(.., |word| word == flag).count() > 0;
    let (only_lists, is_exhaustive) = (has_flag("--list"), has_flag("--exhaustive"));
    // The long ones first, so that the cores finish together.
    let families = [
        checker::models,
        reclaim::models,
        compaction::models,
        pins::models,
        table::models,
        loads::models,
        fast_path::models,
        invalidation::models,
        overtaken::models,
        waiting::models,
        successors::models,
        lease_word::models,
        cap::models,
        parts::models,
        restores::models,
        updates::models,
        books::models,
        upkeep::models,
        state::models,
    ];
    let mut models: Vec<Model> = families.into_iter().flat_map(|family| family()).collect();
    models.retain(|model| words.iter().all(|word| model.name.contains(word)));
    if models.is_empty() {
        eprintln!("no model's name has all of {words:?}");
        process::exit(2);
    }
    if is_exhaustive {
        models.iter_mut().for_each(|model| model.preemptions = None);
    }
    if only_lists {
        return models.iter().for_each(|model| println!("{}", model.name));
    }

    // No unwinding: the cache catches panics in destructors and wakers, and would hide these.
    std::panic::set_hook(Box::new(|panic| {
        RUNNING.with_borrow(|name| eprintln!("FAILED {name}\n{panic}"));
        // From another thread, since exiting drops this one's locals, and loom's with them.
        let _ = thread::spawn(|| process::exit(FAULT)).join();
    }));

    let (began, count) = (Instant::now(), models.len());
    let queue = Mutex::new(models.into_iter());
    let next = || queue.lock().unwrap().next();
    let work = || std::iter::from_fn(next).map(Model::check).collect::<Vec<_>>();
    let executions: Vec<u64> = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, Into::into);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let racing = executions.iter().filter(|&&executions| executions > 1).count();
    let (total, took) = (executions.iter().sum::<u64>(), began.elapsed());
    println!("{count} models passed, of which {racing} race: {total} executions in {took:.0?}");
}
