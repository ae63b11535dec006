//! What eviction makes of a folder of traces. It counts and does not time, so the machine may be busy.
//!
//! `cargo bench --bench eviction -- FOLDER [load-time] [writers]`

#[path = "../examples/replay/trace.rs"]
mod trace;

use std::collections::BTreeSet;
use std::f64::consts::TAU;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{env, fs, thread};

use ahash::RandomState;
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use herdless::{Builder, EvictionPolicy, MockClock};
use trace::{Columns, Trace};

type Cache = herdless::Cache<u64, (), RandomState>;

const PRICED_REQUESTS: usize = 1_000_000;
/// The requests that one writer makes before the next takes over.
const TURN: usize = 50;

/// What a load takes, in ms, from a generator seeded by its key and one seeded by its request.
type Price = fn(&mut Rng, &mut Rng) -> f64;

const PRICES: [(&str, Price); 3] = [
    ("tiers", |key, _| match key.u32(..100) {
        ..80 => 2.0,
        80..95 => 20.0,
        _ => 200.0,
    }),
    ("spread", |key, _| 10.0 * lognormal(key, 1.2)),
    ("noise", |_, request| 10.0 * lognormal(request, 0.8)),
];

fn lognormal(rng: &mut Rng, sigma: f64) -> f64 {
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
    (sigma * normal).exp()
}

/// Each request's key, and the milliseconds that it takes if it misses.
fn priced(trace: &Trace, price: Price) -> Vec<(u64, u64)> {
    let mut rng = Rng::with_seed(1);
    let mut time = |key| price(&mut Rng::with_seed(key), &mut rng) * lognormal(&mut rng, 0.25);
    trace.keys.iter().map(|&key| (key, time(key).ceil() as u64)).collect()
}

fn capacity(trace: &Trace, percent: usize) -> usize {
    (trace.distinct_keys * percent / 100).max(250)
}

fn build(builder: Builder<u64, ()>) -> Cache {
    builder.hasher(RandomState::with_seeds(1, 2, 3, 4)).build().expect("the settings are valid")
}

fn backend_time(policy: EvictionPolicy, capacity: usize, requests: &[(u64, u64)]) -> u64 {
    let (clock, mut spent) = (MockClock::new(), 0);
    let builder = herdless::Cache::builder(capacity as u64);
    let cache = build(builder.eviction_policy(policy).clock(clock.clone()));
    for &(key, millis) in requests {
        cache.entry(&key).get_or_insert_with(|| {
            clock.advance(Duration::from_millis(millis));
            spent += millis;
        });
    }
    spent
}

/// The same under GreedyDual-Size-Frequency (Cherkasova, 1998), with an exact priority queue.
fn gdsf_backend_time(capacity: usize, keys: usize, requests: &[(u64, u64)]) -> u64 {
    #[derive(Clone, Copy)]
    struct Resident {
        uses: u64,
        cost: u64,
        /// Its priority, and then its last request, so that of equals the oldest goes.
        place: (u64, usize),
    }
    let (mut residents, mut queue) = (vec![None::<Resident>; keys], BTreeSet::new());
    let (mut floor, mut spent) = (0, 0);
    for (index, &(key, millis)) in requests.iter().enumerate() {
        let (uses, cost) = if let Some(Resident { uses, cost, place }) = residents[key as usize] {
            queue.remove(&(place, key));
            (uses + 1, cost)
        } else {
            if queue.len() == capacity
                && let Some(((priority, _), victim)) = queue.pop_first()
            {
                (floor, residents[victim as usize]) = (priority, None);
            }
            spent += millis;
            (1, millis)
        };
        let place = (floor + uses * cost, index);
        queue.insert((place, key));
        residents[key as usize] = Some(Resident { uses, cost, place });
    }
    spent
}

fn load_time_row(path: &Path) -> Result<Vec<f64>> {
    let trace = Trace::read(path, Columns::Key, PRICED_REQUESTS)?;
    let capacity = capacity(&trace, 5);
    let ratios = |(_, price)| {
        let requests = priced(&trace, price);
        let exact = gdsf_backend_time(capacity, trace.distinct_keys, &requests) as f64;
        [EvictionPolicy::Adaptive, EvictionPolicy::LoadTime]
            .map(|policy| backend_time(policy, capacity, &requests) as f64 / exact)
    };
    Ok(PRICES.into_iter().flat_map(ratios).collect())
}

/// Threads take turns at getting each key and inserting it on a miss, as if each had a core.
fn hit_ratio(keys: &[u64], capacity: usize, writers: usize) -> f64 {
    let cache = &build(herdless::Cache::builder(capacity as u64).assume_cores(writers));
    let (mut batons, waits): (Vec<_>, Vec<_>) = (0..writers).map(|_| channel()).unzip();
    batons[0].send(()).expect("its receiver is here");
    batons.rotate_left(1);
    let misses: usize = thread::scope(|scope| {
        let spawn = |(writer, (wait, next)): (usize, (Receiver<()>, Sender<()>))| {
            scope.spawn(move || {
                let mut misses = 0;
                for turn in keys.chunks(TURN).skip(writer).step_by(writers) {
                    wait.recv().expect("the writer before has had its turn");
                    for &key in turn.iter().filter(|key| cache.get(key).is_none()) {
                        cache.insert(key, ());
                        misses += 1;
                    }
                    // The next may have finished.
                    _ = next.send(());
                }
                misses
            })
        };
        let threads: Vec<_> = waits.into_iter().zip(batons).enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).sum()
    });
    100.0 - 100.0 * misses as f64 / keys.len() as f64
}

fn writers_rows(path: &Path) -> Result<Vec<Vec<f64>>> {
    let trace = Trace::read(path, Columns::Key, usize::MAX)?;
    let capacities = BTreeSet::from([1, 5, 20].map(|percent| capacity(&trace, percent)));
    let row = |capacity| [1, 32].map(|writers| hit_ratio(&trace.keys, capacity, writers)).into();
    Ok(capacities.into_iter().map(row).collect())
}

fn print_table(
    paths: &[PathBuf],
    columns: &[String],
    rows_of: impl Fn(&Path) -> Result<Vec<Vec<f64>>>,
) -> Result<()> {
    let line = |name: &str, cells: &mut dyn Iterator<Item = String>| {
        println!("{name:<20}{}", cells.map(|cell| format!("{cell:>18}")).collect::<String>());
    };
    line("", &mut columns.iter().cloned());
    let mut rows = Vec::new();
    for path in paths {
        for row in rows_of(path)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            line(&name, &mut row.iter().map(|figure| format!("{figure:.3}")));
            rows.push(row);
        }
    }
    let mean =
        |column| rows.iter().map(|row: &Vec<f64>| row[column]).sum::<f64>() / rows.len() as f64;
    line("mean", &mut (0..columns.len()).map(|column: usize| format!("{:.3}", mean(column))));
    Ok(())
}

fn main() -> Result<()> {
    const USAGE: &str = "usage: cargo bench --bench eviction -- FOLDER [load-time] [writers]";
    let mut words = env::args().skip(1).filter(|word| word != "--bench");
    let (folder, parts) = (words.next().context(USAGE)?, Vec::from_iter(words));
    ensure!(parts.iter().all(|part| part == "load-time" || part == "writers"), USAGE);
    let wants = |name| parts.is_empty() || parts.iter().any(|part| part == name);

    let files = fs::read_dir(&folder).with_context(|| format!("cannot read {folder}"))?;
    let mut paths = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|kind| kind == "txt" || kind == "gz"));
    paths.sort();
    ensure!(!paths.is_empty(), "{folder} has no .txt or .gz file");

    if wants("load-time") {
        println!("The backend's time as a multiple of GDSF's; lower is better");
        let columns =
            PRICES.map(|(name, _)| [format!("{name}, default"), format!("{name}, LoadTime")]);
        print_table(&paths, columns.as_flattened(), |path| Ok(vec![load_time_row(path)?]))?;
    }
    if wants("writers") {
        println!("Percent of requests that hit, with room for 1%, 5% and 20% of the keys");
        print_table(&paths, &["1 writer".into(), "32 writers".into()], writers_rows)?;
    }
    Ok(())
}
