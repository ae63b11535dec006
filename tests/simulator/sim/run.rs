//! Plays a plan from its first event until its last client has an answer or has left.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use herdless::Stats;
use parking_lot::Mutex;

use super::Millis;
use super::backend::Backend;
use super::executor::Executor;
use super::front::Front;
use super::plan::{GiveUp, Plan};
use super::report::{Call, Failure, Report, View, Write};
use super::schedule::{Event, Request, events};

/// How long a call may overrun the timeout that it gave the cache before the run drops it.
const OVERRUN: Millis = 1_000;

/// How often a run notes what the cache thinks of its backend.
const VIEW_PERIOD: Millis = 250;

/// What the tasks of a run share.
struct World {
    front: Arc<dyn Front>,
    backend: Arc<Backend>,
    retries: u32,
    retry_pause: Millis,
    open_requests: AtomicUsize,
    calls: Mutex<Vec<Call>>,
}

/// Runs `plan` through the front that `build` makes.
pub fn run(plan: &Plan, build: impl FnOnce(&Plan, Arc<Backend>) -> Arc<dyn Front>) -> Report {
    // The cache draws its jitter from this thread's generator.
    fastrand::seed(plan.seed);
    let executor = Executor::new(plan.poll_order);
    let backend = Backend::new(plan.backend.clone(), plan.seed, executor.clone());
    let world = Arc::new(World {
        front: build(plan, backend.clone()),
        backend: backend.clone(),
        retries: plan.clients.retries,
        retry_pause: plan.clients.retry_pause,
        open_requests: AtomicUsize::new(0),
        calls: Mutex::default(),
    });
    let mut events = events(plan).into_iter().peekable();
    let (mut writes, mut views) = (Vec::new(), Vec::new());
    let duration = plan.duration();
    while executor.now() < duration || world.open_requests.load(Relaxed) > 0 {
        let now = executor.now();
        while let Some((_, event)) = events.next_if(|(at, _)| *at == now) {
            match event {
                Event::Write(kind, key) => {
                    let row = backend.row(key);
                    if world.front.write(kind, row) {
                        writes.push(Write { kind, key, at: now, serial: row.read });
                    }
                }
                Event::Request(request) => {
                    backend.front.get_or_init(|| (Arc::downgrade(&world.front), request.clone()));
                    world.open_requests.fetch_add(1, Relaxed);
                    executor.spawn(client(world.clone(), request));
                }
            }
        }
        executor.settle();
        if now.is_multiple_of(VIEW_PERIOD) {
            let view =
                |stats: Stats| View { at: now, state: stats.backend, limit: stats.load_limit };
            views.extend(world.front.stats().map(view));
        }
        executor.tick();
        if plan.upkeep_every.is_some_and(|period| now.is_multiple_of(period)) {
            world.front.maintain();
        }
    }
    let queries = backend.queries.lock().clone();
    executor.shut_down();
    let mut calls = take(&mut *world.calls.lock());
    calls.sort_by_key(|call| call.serial);
    Report { calls, queries, writes, views }
}

async fn client(world: Arc<World>, request: Request) {
    let executor = &world.backend.executor;
    let keeps_time = request.give_up == GiveUp::Timeout && world.front.has_timeouts();
    let limit = request.timeout + if keeps_time { OVERRUN } else { 0 };
    for retry in 0..=world.retries {
        let (began, serial) = (executor.now(), world.backend.next_serial());
        let answers = executor.cancel_at(began + limit, world.front.get(&request)).await;
        let answers = answers.unwrap_or_else(|| vec![Err(Failure::Timeout); request.keys.len()]);
        let is_last = retry == world.retries || answers.iter().all(Result::is_ok);
        let ended = executor.now();
        let call = Call { request: request.clone(), serial, began, ended, answers, is_last };
        world.calls.lock().push(call);
        if is_last {
            break;
        }
        executor.sleep_until(ended + world.retry_pause).await;
    }
    world.open_requests.fetch_sub(1, Relaxed);
}
