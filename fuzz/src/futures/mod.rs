//! Async calls and background loads, polled and dropped in any order.
//!
//! No model predicts the results. Instead each result must have a cause, a future that was
//! not woken must have nothing to do, and at the end all must finish within the cache's own
//! short pauses, however long its leases and timeouts are.

mod backend;
mod calls;
mod executor;
mod record;

use std::time::Duration;

use arbitrary::Arbitrary;
use backend::{Backend, Order};
use calls::{Options, Shape};
use executor::Job;
use herdless::{Loader, LoadingCache, MockClock, Schedule};
use record::{Error, TAG};

use crate::{Collider, Key, Script, Value};

const KEYS: Key = 4;
/// Bounds the time of one input.
const MOST_JOBS: usize = 24;
/// Far more than all jobs need to get as far as they can.
const MOST_POLLS: usize = 2_000;
/// More than the pauses that the last jobs can meet: backoffs, batches and kept places.
const MILLIS_TO_FINISH: u64 = 2_000;

type Loading = LoadingCache<Key, Value, Error, Collider>;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Span(u8);

impl Span {
    /// For ever is longer than any run.
    fn millis(self) -> u64 {
        if self.0 < 128 { u64::from(self.0 % 32) } else { u32::MAX.into() }
    }

    fn duration(self) -> Duration {
        if self.0 < 128 { Duration::from_millis(self.millis()) } else { Duration::MAX }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Setup {
    hasher: Collider,
    capacity: Option<u8>,
    ttl: Span,
    revalidate: Span,
    if_error: Span,
    lease: Span,
    wait_timeout: Span,
    load_timeout: Span,
    backoff: u8,
    /// The largest batch and the longest delay of the cache's loader.
    batches: Option<(u8, u8)>,
    /// Whether loaders may wait for each other in a circle.
    cycles: bool,
    cap: u8,
    queue: u8,
    ending: Ending,
}

fn short(millis: u8) -> Duration {
    Duration::from_millis((millis % 32).into())
}

impl Setup {
    fn cap(self) -> Option<usize> {
        Some(usize::from(self.cap % 4)).filter(|cap| *cap > 0)
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// Every loader answers, and every call must return.
    Finish,
    /// The callers and the cache go, and then the background loads finish.
    Orphan,
    DropEverything,
}

#[derive(Arbitrary, Debug)]
pub enum Step {
    Call { key: u8, options: Options, shape: Shape },
    PlainCall { key: u8, shape: Shape },
    Many([u8; 3], Option<Options>),
    Update(u8),
    Background(Background),
    Poll(u8),
    PollAllWoken,
    Drop(u8),
    Order(u8, Order),
    Advance(u8),
    Write(u8, Write),
}

#[derive(Arbitrary, Debug)]
pub enum Background {
    Refresh(u8),
    WarmUp {
        concurrency: u8,
    },
    Schedule(Span),
    Unschedule,
    /// Rare, since little happens in the background after it.
    ShutDown(u8),
}

#[derive(Arbitrary, Debug)]
pub enum Write {
    Insert,
    Invalidate,
    MarkStale,
    Clear,
    RetainOthers,
    InvalidateByKey,
    InvalidateTag,
    InvalidateUnusedTag,
    Maintain,
}

struct World {
    backend: Backend,
    clock: MockClock,
    jobs: Vec<Job>,
    schedule: Option<Schedule>,
}

fn build(setup: Setup, backend: &Backend, clock: &MockClock) -> Loading {
    let [loads, for_failures] = [(); 2].map(|()| backend.clone());
    let loader = match setup.batches {
        None => Loader::spawned(backend.spawner(), move |key, _| {
            loads.clone().load(key, loads.task_origin())
        }),
        Some((largest, delay)) => Loader::spawned_batch(
            backend.spawner(),
            usize::from(largest % 4 + 1),
            short(delay),
            move |keys| calls::rows(loads.clone(), keys, loads.task_origin()),
        ),
    }
    .on_failure(move |key, error| for_failures.record().check_error(*key, u64::MAX, false, error));
    let mut builder = (crate::builder(setup.hasher, false).clock(clock.clone()))
        .ttl(setup.ttl.duration())
        .stale_while_revalidate(setup.revalidate.duration())
        .stale_if_error(setup.if_error.duration())
        .lease(setup.lease.duration())
        .wait_timeout(setup.wait_timeout.duration())
        .backoff(short(setup.backoff), short(setup.backoff))
        .max_queued_loads((setup.queue % 8).into());
    if let Some(cap) = setup.cap() {
        builder = builder.max_concurrent_loads(cap);
    }
    let cache = builder.build_loading(loader.timeout(setup.load_timeout.duration())).unwrap();
    cache.cache().set_capacity(setup.capacity.map_or(u64::MAX, |entries| (entries % 4).into()));
    cache
}

pub fn run(Script { setup, steps }: Script<Setup, Step>) {
    let (backend, clock) = (Backend::new(setup), MockClock::new());
    let cache = build(setup, &backend, &clock);
    backend.record().cache = Some(cache.clone());
    let mut world = World { backend: backend.clone(), clock, jobs: Vec::new(), schedule: None };
    cache.cache().without_upkeep(|| {
        for step in steps {
            world.step(&cache, step);
            world.check(&cache);
        }
        world.schedule = None;
        if setup.ending == Ending::Finish {
            world.finish();
            world.check(&cache);
            assert_eq!(cache.cache().stats().loads_in_flight, 0);
            world.fill_the_cap(&cache, setup.cap().unwrap_or(0));
        }
    });
    backend.record().cache = None;
    drop(cache);
    if setup.ending == Ending::Orphan {
        world.jobs.retain(|job| job.spawned.is_some());
        world.finish();
    }
    drop(world);
    assert!(backend.record().running.is_empty(), "a loader outlived its future");
    backend.record().mint.assert_all_dropped();
}

impl World {
    fn step(&mut self, cache: &Loading, step: Step) {
        let (backend, key) = (self.backend.clone(), |key: u8| Key::from(key) % KEYS);
        backend.record().turn += 1;
        match step {
            Step::Call { key: which, options, shape } => {
                self.start(calls::one(backend, cache.clone(), key(which), options, shape, None));
            }
            Step::PlainCall { key, shape } => {
                self.step(cache, Step::Call { key, options: Options::default(), shape });
            }
            Step::Update(which) => self.start(calls::update(backend, cache.clone(), key(which))),
            Step::Many(keys, options) => {
                self.start(calls::many(backend, cache.clone(), keys.map(key).into(), options));
            }
            Step::Background(Background::Refresh(which)) => {
                backend.record().overtake(key(which));
                cache.refresh(&key(which));
            }
            Step::Background(Background::WarmUp { concurrency }) => {
                let (keys, concurrency) = ((0..KEYS).collect(), (concurrency % 4).into());
                self.start(calls::warm_up(backend, cache.clone(), keys, concurrency));
            }
            Step::Background(Background::Schedule(period)) => {
                backend.record().had_schedule = true;
                self.schedule = Some(cache.warm_up(0..2).every(period.duration()));
            }
            Step::Background(Background::Unschedule) => self.schedule = None,
            Step::Background(Background::ShutDown(..64)) => {
                self.start(calls::shut_down(backend, cache.clone()));
            }
            Step::Background(Background::ShutDown(_)) => {}
            Step::Poll(which) => self.pick(which).into_iter().for_each(|index| self.poll(index)),
            Step::PollAllWoken => self.poll_all_woken(),
            Step::Drop(which) => {
                if let Some(job) = self.pick(which).map(|index| self.jobs.remove(index)) {
                    backend.record().dropped_a_task |= job.spawned.is_some();
                }
            }
            Step::Order(which, order) => {
                let mut record = backend.record();
                let which = usize::from(which) % record.running.len().max(1);
                record.order(which, Some(order));
            }
            Step::Advance(millis) => self.advance(short(millis)),
            Step::Write(which, write) => self.write(cache.cache(), key(which), write),
        }
        self.jobs.append(&mut self.backend.record().spawned);
    }

    fn advance(&self, span: Duration) {
        self.backend.record().now += span.as_millis() as u64;
        self.clock.advance(span);
    }

    fn write(&self, cache: &crate::Cache, key: Key, write: Write) {
        // None of these calls runs a loader or a spawner, which would need the record.
        let mut record = self.backend.record();
        let every_key = 0..2 * KEYS;
        match write {
            Write::Insert => {
                record.outdate(key);
                cache.insert(key, record.value(key, None));
            }
            Write::Invalidate => {
                record.outdate(key);
                cache.invalidate(&key);
            }
            Write::MarkStale => {
                record.mark_stale(key);
                cache.mark_stale(&key);
            }
            Write::Clear => {
                every_key.for_each(|key| record.outdate(key));
                cache.invalidate_all();
            }
            Write::RetainOthers => {
                record.outdate(key);
                every_key.for_each(|key| record.supersede(key));
                cache.retain(|other, _| *other != key);
            }
            Write::InvalidateByKey => {
                record.outdate(key);
                cache.invalidate_keys_if(|other| *other == key);
            }
            Write::InvalidateTag => {
                record.invalidate_tag();
                cache.invalidate_tag(TAG);
            }
            // Nothing is noted, so no load may be repeated for it.
            Write::InvalidateUnusedTag => cache.invalidate_tag("unused"),
            Write::Maintain => cache.maintain(),
        }
    }

    fn start(&mut self, call: impl Future<Output = ()> + Send + 'static) {
        if self.jobs.len() < MOST_JOBS {
            self.jobs.push(Job::new(call, None));
            self.poll(self.jobs.len() - 1);
        }
    }

    fn pick(&self, which: u8) -> Option<usize> {
        usize::from(which).checked_rem(self.jobs.len())
    }

    fn poll(&mut self, index: usize) {
        let (job, mut record) = (&mut self.jobs[index], self.backend.record());
        record.turn += 1;
        record.task_origin = job.spawned.unwrap_or_default();
        let (was_woken, before) = (job.is_woken(), record.progress);
        drop(record);
        let has_ended = job.poll();
        if has_ended {
            self.jobs.remove(index);
        }
        let mut record = self.backend.record();
        let got_anywhere = has_ended || record.progress != before || !record.spawned.is_empty();
        assert!(was_woken || !got_anywhere, "a wake-up was lost");
        self.jobs.append(&mut record.spawned);
    }

    fn poll_all_woken(&mut self) {
        for _ in 0..MOST_POLLS {
            let Some(index) = self.jobs.iter().position(Job::is_woken) else { return };
            self.poll(index);
        }
        panic!("the jobs keep waking while time stands still");
    }

    fn finish(&mut self) {
        let mut record = self.backend.record();
        record.standing_order = Some(Order::Succeed);
        (0..record.running.len()).for_each(|which| record.order(which, None));
        drop(record);
        self.poll_all_woken();
        let end = self.backend.record().now + MILLIS_TO_FINISH;
        while !self.jobs.is_empty() {
            let record = self.backend.record();
            if record.now >= end {
                // A load that nobody waits for stays queued while a cancelled query holds the cap.
                let are_deserted = self.jobs.iter().all(|job| job.spawned.is_some());
                let is_held = record.cancelled_a_loader && record.running.is_empty();
                assert!(are_deserted && is_held, "futures are stuck");
                break;
            }
            drop(record);
            self.advance(Duration::from_millis(10));
            self.poll_all_woken();
        }
        self.backend.record().standing_order = None;
    }

    /// Shows that no place under the cap was lost.
    fn fill_the_cap(&mut self, cache: &Loading, cap: usize) {
        // Abandoned queries count until a later one is answered, and congestion takes time to end.
        for key in [KEYS, KEYS + 1] {
            self.advance(Duration::from_secs(61));
            let (backend, options) = (self.backend.clone(), Options::default());
            self.start(calls::one(backend, cache.clone(), key, options, Shape::Item, None));
            self.finish();
        }
        for key in (2 * KEYS..).take(cap) {
            let (backend, options) = (self.backend.clone(), Options::default());
            self.start(calls::one(backend, cache.clone(), key, options, Shape::Item, None));
        }
        assert_eq!(self.backend.record().running.len(), cap, "a place under the cap was lost");
    }

    fn check(&self, cache: &Loading) {
        let (cache, mut record) = (cache.cache(), self.backend.record());
        record.had_load_limit |= record.has_load_limit();
        cache.check_invariants(|key, value| {
            value.inspect(|value| record.check_value(*key, record.turn + 1, value));
        });
        assert!(cache.weight() <= cache.capacity());
    }
}
