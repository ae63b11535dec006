//! The paired method: the same threads run each cache in turn, for a few milliseconds at a time.
//!
//! Whatever slows the machine for longer than a turn slows every cache alike, so the ratios within
//! a turn hold still when the speeds do not.

use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::distance::{Distance, PingPong};
use super::driver::{Driver, Op};
use super::figures::{Figure, median};
use super::keys::{CHUNK, Key, Stream};
use super::quick::{OWN_HASHER, QUICK_CACHE};

/// The column for quick_cache's own speed, in millions of calls a second.
pub const BASELINE: &str = "quick_cache, M/s";

/// The columns for the first cache's ratio in the turns whose two cores were near, and far.
pub const NEAR: &str = "cores near";
pub const FAR: &str = "cores far";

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
    /// With two threads: how far apart they were in each kept turn, unless that changed.
    pub distances: Vec<Option<Distance>>,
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
    let ping_pongs: Vec<_> = (0..=openings.len()).map(|_| PingPong::default()).collect();
    let by_thread = on_threads(lanes.into_iter().enumerate(), |(thread, mut lane)| {
        let mut ping_pongs = ping_pongs.iter();
        let mut distance = || {
            let ping_pong = ping_pongs.next().filter(|_| threads == 2)?;
            ready.wait();
            if thread == 0 {
                return ping_pong.serve();
            }
            ping_pong.answer();
            None
        };
        let mut before = distance();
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
                let after = distance();
                let steady = std::mem::replace(&mut before, after).filter(|it| Some(*it) == after);
                if turn >= DISCARDED_TURNS {
                    all[index].distances.push(steady);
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

/// The name under which quick_cache ran with the hasher that made it faster.
pub fn faster_hasher<'n>(rates: &[(&'n str, Vec<f64>)]) -> &'n str {
    let both = rates.iter().filter(|(name, _)| [QUICK_CACHE, OWN_HASHER].contains(name));
    let speeds = both.map(|(name, rates)| (*name, median(rates.clone())));
    speeds.max_by(|a, b| a.1.total_cmp(&b.1)).expect("quick_cache takes part").0
}

/// For each cache the median, over the turns, of its ratio to quick_cache in the same turn.
/// quick_cache gives its median speed.
pub fn ratios(row: &str, rates: &[(&str, Vec<f64>)]) -> Vec<Figure> {
    let faster = faster_hasher(rates);
    let (_, baseline) = rates.iter().find(|(name, _)| *name == faster).expect("it took part");
    let figure = |(name, rates): &(&str, Vec<f64>)| match *name {
        _ if *name == faster => Some(Figure::new(row, BASELINE, median(rates.clone()) / 1e6)),
        QUICK_CACHE | OWN_HASHER => None,
        _ => Some(Figure::new(row, name, median(rates.iter().zip(baseline).map(|(a, b)| a / b)))),
    };
    rates.iter().filter_map(figure).collect()
}

/// The median ratio of `ours` to `baseline` in the turns where both had near cores, and far ones.
pub fn ratios_by_distance(row: &str, ours: &Turns, baseline: &Turns) -> Vec<Figure> {
    let figure = |(column, distance)| {
        let turns = (0..ours.rates.len()).filter(|&turn| {
            [ours, baseline].iter().all(|cache| cache.distances[turn] == Some(distance))
        });
        let ratios: Vec<_> = turns.map(|turn| ours.rates[turn] / baseline.rates[turn]).collect();
        (!ratios.is_empty()).then(|| Figure::new(row, column, median(ratios)))
    };
    [(NEAR, Distance::Near), (FAR, Distance::Far)].into_iter().filter_map(figure).collect()
}
