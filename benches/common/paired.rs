//! The paired method: the same threads run each cache in turn, for a few milliseconds at a time.
//!
//! Whatever slows the machine for longer than a turn slows every cache alike, so the ratios within
//! a turn hold still when the speeds do not.

use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::driver::{Driver, Op};
use super::figures::{Figure, median};
use super::keys::{CHUNK, Key, Stream};
use super::quick::QUICK_CACHE;

/// The column for quick_cache's own speed, in millions of calls a second.
pub const BASELINE: &str = "quick_cache, M/s";

/// The timed part of one cache's turn. An untimed part of half this length comes first.
pub const WINDOW: Duration = Duration::from_millis(12);

const DISCARDED_TURNS: usize = 2;
const KEPT_TURNS: usize = 7;

/// A cache in its steady state, and a key stream for each thread.
pub struct Prepared<K> {
    pub name: &'static str,
    pub cache: Arc<dyn Driver<K>>,
    pub streams: Vec<Stream<K>>,
}

/// What one cache did in all its turns.
#[derive(Clone, Default)]
pub struct Turns {
    /// Calls a second in each kept turn, over all threads.
    pub rates: Vec<f64>,
    pub calls: usize,
    pub misses: usize,
}

/// Runs `work` on a thread for each input, all at once.
pub fn on_threads<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    thread::scope(|scope| {
        let spawn = |input| scope.spawn(|| work(input));
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker panicked")).collect()
    })
}

/// Times every cache on the first `threads` of its streams.
pub fn take_turns<K: Key>(
    caches: &mut [Prepared<K>],
    op: Op,
    threads: usize,
    window: Duration,
) -> Vec<Turns> {
    let count = caches.len();
    let mut lanes: Vec<Vec<_>> = (0..threads).map(|_| Vec::new()).collect();
    for Prepared { cache, streams, .. } in caches {
        for (lane, stream) in lanes.iter_mut().zip(&mut streams[..threads]) {
            lane.push((&**cache, stream));
        }
    }
    let ready = Barrier::new(threads);
    let openings = vec![OnceLock::new(); (DISCARDED_TURNS + KEPT_TURNS) * count];
    let by_thread = on_threads(lanes, |mut lane| {
        let mut all = vec![Turns::default(); count];
        for (turn, openings) in openings.chunks(count).enumerate() {
            for step in 0..count {
                // Odd turns run backwards, so that no cache always follows the same neighbour.
                let index = if turn % 2 == 0 { step } else { count - 1 - step };
                ready.wait();
                // One window for all threads, so that waiting for a core earns no extra time.
                let opens = *openings[index].get_or_init(|| Instant::now() + window / 2);
                let (cache, stream) = &mut lane[index];
                let calls = run_window(*cache, op, stream, opens, window, &mut all[index]);
                if turn >= DISCARDED_TURNS {
                    all[index].rates.push(calls / window.as_secs_f64());
                }
            }
        }
        all
    });
    let add = |mut sums: Vec<Turns>, thread: Vec<Turns>| {
        for (sum, turns) in sums.iter_mut().zip(thread) {
            sum.rates.iter_mut().zip(turns.rates).for_each(|(sum, rate)| *sum += rate);
            sum.calls += turns.calls;
            sum.misses += turns.misses;
        }
        sums
    };
    by_thread.into_iter().reduce(add).expect("there is a thread")
}

/// Returns the calls made inside the window. A chunk that crosses an edge counts in proportion.
fn run_window<K: Key>(
    cache: &dyn Driver<K>,
    op: Op,
    stream: &mut Stream<K>,
    opens: Instant,
    window: Duration,
    totals: &mut Turns,
) -> f64 {
    let closes = opens + window;
    let (mut start, mut calls) = (Instant::now(), 0.0);
    let (mut chunks, mut misses) = (0, 0);
    loop {
        misses += cache.run(op, stream.next_chunk());
        chunks += 1;
        let end = Instant::now();
        let inside = end.min(closes).saturating_duration_since(start.max(opens));
        if !inside.is_zero() {
            calls += CHUNK as f64 * inside.div_duration_f64(end - start);
        }
        if end >= closes {
            totals.calls += chunks * CHUNK;
            totals.misses += misses;
            return calls;
        }
        start = end;
    }
}

/// For each cache the median, over the turns, of its ratio to quick_cache in the same turn.
/// quick_cache gives its median speed.
pub fn ratios(row: &str, rates: &[(&str, Vec<f64>)]) -> Vec<Figure> {
    let (_, baseline) =
        rates.iter().find(|(name, _)| *name == QUICK_CACHE).expect("quick_cache takes part");
    let figure = |(name, rates): &(&str, Vec<f64>)| match *name {
        QUICK_CACHE => Figure::new(row, BASELINE, median(rates.clone()) / 1e6),
        _ => Figure::new(row, name, median(rates.iter().zip(baseline).map(|(a, b)| a / b))),
    };
    rates.iter().map(figure).collect()
}
