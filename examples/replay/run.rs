//! Sends a trace's requests to a cache from several threads.

use std::convert::Infallible;
use std::io;
use std::iter::Sum;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use herdless::Cache;

use super::trace::Trace;

/// Requests that a thread takes at a time: few, so that threads keep close to the trace's order.
const BATCH: usize = 128;

pub struct Replay {
    pub capacity: u64,
    pub threads: u16,
    pub has_sizes: bool,
    /// How long the loader of `get_or_load` works. With `None`, a get is followed by an insert.
    pub load_time: Option<Duration>,
}

/// The requests that had to insert or load their value.
#[derive(Debug, Default, PartialEq)]
pub struct Misses {
    pub count: usize,
    pub total_size: u64,
}

impl Sum for Misses {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            count: a.count + b.count,
            total_size: a.total_size + b.total_size,
        })
    }
}

impl Replay {
    /// A cache whose values are their own sizes.
    pub fn cache(&self) -> Result<Cache<u64, u32>> {
        let mut builder = Cache::builder(self.capacity);
        if self.load_time.is_some() {
            // The settings that docs/settings.md recommends.
            builder = builder
                .ttl(Duration::from_secs(60))
                .jitter(0.1)
                .stale_while_revalidate(Duration::from_secs(10))
                .stale_if_error(Duration::from_secs(600))
                .max_concurrent_loads(32);
        }
        if self.has_sizes {
            builder = builder.weigher(|_, &size| size);
        }
        Ok(builder.build()?)
    }

    pub fn run(&self, cache: &Cache<u64, u32>, trace: &Trace) -> Result<Misses> {
        let next_batch = AtomicUsize::new(0);
        let work = || {
            let mut misses = Misses::default();
            loop {
                // Relaxed: the counter only shares out the batches.
                let start = BATCH * next_batch.fetch_add(1, Ordering::Relaxed);
                if start >= trace.keys.len() {
                    return Ok(misses);
                }
                let requests = trace.keys[start..].iter().zip(&trace.sizes[start..]);
                for (&key, &size) in requests.take(BATCH) {
                    if self.request(cache, key, size)? {
                        misses.count += 1;
                        misses.total_size += u64::from(size);
                    }
                }
            }
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..self.threads)
                .map(|_| thread::Builder::new().spawn_scoped(scope, work))
                .collect::<io::Result<_>>()
                .with_context(|| format!("cannot start {} threads", self.threads))?;
            workers.into_iter().map(|worker| worker.join().expect("a replay thread panicked")).sum()
        })
    }

    /// Returns whether the request missed. One that shares another's load does not.
    #[inline]
    fn request(&self, cache: &Cache<u64, u32>, key: u64, size: u32) -> Result<bool> {
        let Some(load_time) = self.load_time else {
            let missed = cache.get(&key).is_none();
            if missed {
                cache.insert(key, size);
            }
            return Ok(missed);
        };
        let mut loaded = false;
        let loader = || {
            loaded = true;
            work_for(load_time);
            Ok::<_, Infallible>(size)
        };
        cache.get_or_load(&key, loader).context("a request failed")?;
        Ok(loaded)
    }
}

/// Keeps the core busy, because a sleep of a few microseconds lasts far longer.
fn work_for(time: Duration) {
    if !time.is_zero() {
        let start = Instant::now();
        while start.elapsed() < time {}
    }
}
