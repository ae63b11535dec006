//! Sends the callers at a cache, and prints what they and the backend saw.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::Health;
use crate::caches::Contender;

pub const CALLERS: u64 = 500;

/// What each caller does. Callers are numbered from zero.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// Asks once for key 0.
    OneKey,
    /// Asks once for each of this many keys, which no other caller wants.
    OwnKeys(u64),
    /// Asks for `key(its number)` again and again.
    Repeated { key: fn(u64) -> u64, pause: Duration, lasting: Duration },
}

struct Call {
    latency: Duration,
    waited: bool,
    failed: bool,
}

fn call(contender: &Contender, key: u64) -> Call {
    let start = Instant::now();
    let row = (contender.get)(key);
    let latency = start.elapsed();
    Call { latency, waited: row.is_some_and(|row| row.read_at > start), failed: row.is_none() }
}

fn caller(contender: &Contender, traffic: Traffic, number: u64) -> Vec<Call> {
    match traffic {
        Traffic::OneKey => vec![call(contender, 0)],
        Traffic::OwnKeys(keys) => (0..keys).map(|n| call(contender, number * keys + n)).collect(),
        Traffic::Repeated { key, pause, lasting } => {
            let (start, mut calls) = (Instant::now(), Vec::new());
            while start.elapsed() < lasting {
                calls.push(call(contender, key(number)));
                thread::sleep(pause);
            }
            calls
        }
    }
}

pub fn heading(title: &str) {
    println!("\n{title}");
    print_row(
        "",
        ["queries", "at once", "calls", "waited", "errors"],
        ["p50 ms", "p99 ms", "max ms"],
    );
}

fn print_row(name: &str, counts: [impl ToString; 5], times: [impl ToString; 3]) {
    let counts = counts.map(|count| format!("{:>8}", count.to_string())).concat();
    let times = times.map(|time| format!("{:>9}", time.to_string())).concat();
    println!("  {name:<32}{counts}{times}");
}

pub fn cannot(name: &str, reason: &str) {
    println!("  {name:<32} ({reason})");
}

/// Releases every caller at the same moment, and prints one row.
pub fn measure(contender: &Contender, health: Health, traffic: Traffic) {
    contender.backend.reset(health);
    let gate = &Barrier::new(CALLERS as usize);
    let mut calls: Vec<Call> = thread::scope(|scope| {
        let spawn = |number| {
            scope.spawn(move || {
                gate.wait();
                caller(contender, traffic, number)
            })
        };
        let callers: Vec<_> = (0..CALLERS).map(spawn).collect();
        callers.into_iter().flat_map(|caller| caller.join().expect("a caller panicked")).collect()
    });

    calls.sort_by_key(|call| call.latency);
    let percentile = |percent: usize| {
        let call = &calls[(calls.len() * percent).div_ceil(100) - 1];
        format!("{:.3}", call.latency.as_secs_f64() * 1e3)
    };
    let load = contender.backend.load();
    let waited = calls.iter().filter(|call| call.waited).count();
    let failed = calls.iter().filter(|call| call.failed).count();
    let counts = [load.queries, load.most_at_once, calls.len(), waited, failed];
    print_row(contender.name, counts, [50, 99, 100].map(percentile));
}
