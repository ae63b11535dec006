//! A plan for each seed: random settings, traffic that they can carry, and one to three faults.

use std::ops::Range;

use fastrand::Rng;

use crate::sim::Millis;
use crate::sim::executor::PollOrder;
use crate::sim::plan::{
    Arrivals, BackendPlan, Clients, Effect, Fault, GiveUp, HOT_KEY, Keys, Plan, Route, Settings,
    Stream, WriteKind,
};
use crate::sim::schedule::zipf_shares;

/// The time allowed for the cache to fill again.
const REFILL: Millis = 2_000;

/// How long `get_or_spawn` lets a load run.
const SPAWNED_LOAD_TIMEOUT: Millis = 30_000;

/// The share of the backend that a healthy run may use. The rest is room to catch up.
const UTILISATION: f64 = 0.25;

pub struct RandomPlan {
    pub plan: Plan,
    /// When the last fault is over.
    pub faults_end: Millis,
}

/// Some plans are steered towards an incident that chance alone would seldom bring about.
#[derive(Clone, Copy)]
enum Focus {
    Nothing,
    /// A hot key goes stale while cold keys fill the cap.
    FullCap,
    /// Clients give up on their own loads, and have no old value to take.
    AbandonedLoads,
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Traffic goes on for `extra` longer than [`time_to_recover`] from the end of the last fault.
pub fn random_plan(seed: u64, extra: Millis) -> RandomPlan {
    let rng = &mut Rng::with_seed(seed);
    let (workers, query_time) = (pick(rng, &[4, 8, 16]), pick(rng, &[5, 20, 50, 100]));
    let mut plan = Plan {
        seed,
        settings: settings(rng, workers, query_time),
        clients: clients(rng, query_time),
        streams: Vec::new(),
        backend: BackendPlan { workers, query_time, ..BackendPlan::default() },
        poll_order: pick(
            rng,
            &[PollOrder::AsWoken, PollOrder::OldestFirst, PollOrder::NewestFirst],
        ),
        upkeep_every: Some(1_000),
    };
    let focus = match rng.u8(..5) {
        0 => Focus::FullCap,
        1 => Focus::AbandonedLoads,
        _ => Focus::Nothing,
    };
    steer(rng, &mut plan, focus);
    let (rate, exponent) = (pick(rng, &[20.0, 60.0, 200.0]), pick(rng, &[0.7, 1.0, 1.3]));
    let count = most_keys(&plan, rate, exponent, pick(rng, &[1, 8, 64, 512]));
    let keys = Keys::Skewed { count, exponent };
    if rng.bool() {
        plan.streams.push(Stream::warm_up(count));
    }

    let mut faults_end = match focus {
        Focus::Nothing => add_fault(rng, &mut plan, &keys),
        Focus::FullCap => add_scan(rng, &mut plan, 200..2_500),
        Focus::AbandonedLoads => add_hiccup(rng, &mut plan),
    };
    for _ in 0..rng.usize(0..=2) {
        faults_end = faults_end.max(add_fault(rng, &mut plan, &keys));
    }
    let whole_run = 0..faults_end + time_to_recover(&plan) + extra;
    plan.streams.extend([
        Stream::requests(whole_run.clone(), Arrivals::Poisson(rate), keys.clone()),
        Stream::requests(whole_run.clone(), Arrivals::Every(rng.u64(7..30)), Keys::One(HOT_KEY)),
    ]);
    if rng.u8(..3) == 0 {
        let (kind, arrivals) = (pick(rng, &WriteKind::UNRELATED), Arrivals::Every(rng.u64(10..80)));
        plan.streams.push(Stream::writes(kind, whole_run, arrivals, keys));
    }
    RandomPlan { plan, faults_end }
}

fn steer(rng: &mut Rng, Plan { settings, clients, backend, .. }: &mut Plan, focus: Focus) {
    match focus {
        Focus::Nothing => {}
        Focus::FullCap => {
            settings.ttl = Some(500);
            settings.stale_while_revalidate = 3 * backend.query_time + 100;
            settings.max_concurrent_loads = Some(backend.workers / 2);
            settings.largest_batch = 1;
        }
        Focus::AbandonedLoads => {
            settings.ttl = Some(500);
            (settings.stale_while_revalidate, settings.stale_if_error) = (0, 0);
            clients.routes = vec![pick(rng, &[Route::Closure, Route::Bulk])];
        }
    }
}

/// The stated time from the end of an incident until every call is served.
pub fn time_to_recover(plan: &Plan) -> Millis {
    // A lost query keeps its place under the cap until its loader or its client times out.
    let has_hang = plan.backend.faults.iter().any(|fault| fault.effect == Effect::Hang);
    let hang = match has_hang {
        true if plan.clients.routes.contains(&Route::Spawn) => SPAWNED_LOAD_TIMEOUT,
        true => plan.settings.loader_timeout,
        false => 0,
    };
    plan.settings.longest_backoff + plan.clients.timeout.end + hang + REFILL
}

fn settings(rng: &mut Rng, workers: usize, query_time: Millis) -> Settings {
    let ttl = pick(rng, &[None, Some(500), Some(1_000), Some(3_000)]);
    Settings {
        // Nothing is evicted. The real upkeep thread has a say in what would be, and it comes
        // at no fixed point of a run.
        capacity: 1_000_000,
        ttl,
        jitter: pick(rng, &[0.0, 0.1, 0.3]),
        refresh_ahead: pick(rng, &[0.0, 0.0, 0.2]),
        stale_while_revalidate: pick(rng, &[0, 50, 3 * query_time + 100, 1_000]),
        stale_if_error: pick(rng, &[0, 0, 2_000]),
        lease: pick(rng, &[4 * query_time, 1_000, 5_000]),
        longest_backoff: pick(rng, &[1_000, 2_000, 5_000]),
        max_concurrent_loads: pick(rng, &[None, Some(workers / 2), Some(workers), Some(32)]),
        max_queued_loads: pick(rng, &[64, 65_536, 65_536]),
        loader_timeout: pick(rng, &[2_000, 4_000]),
        largest_batch: pick(rng, &[2, 10, 100]),
        batch_delay: pick(rng, &[0, 2, 5]),
        has_tags: rng.u8(..4) > 0,
    }
}

fn clients(rng: &mut Rng, query_time: Millis) -> Clients {
    let shortest = (query_time * rng.u64(6..12)).max(100);
    Clients {
        routes: routes(rng),
        give_up: pick(
            rng,
            &[vec![GiveUp::Drop], vec![GiveUp::Timeout], vec![GiveUp::Drop, GiveUp::Timeout]],
        ),
        timeout: shortest..shortest + pick(rng, &[1, 1, shortest]),
        retries: pick(rng, &[0, 1, 3]),
        retry_pause: pick(rng, &[0, 10, 100]),
        bulk_keys: pick(rng, &[1, 3, 8]),
        fresh_only: pick(rng, &[0.0, 0.0, 0.1]),
        two_error_types: rng.u8(..5) == 0,
    }
}

fn routes(rng: &mut Rng) -> Vec<Route> {
    match rng.u8(..8) {
        0 => Route::ALL.into(),
        1 | 2 => vec![pick(rng, &Route::ALL), pick(rng, &Route::ALL)],
        _ => vec![pick(rng, &Route::ALL)],
    }
}

/// Halves the number of keys until the backend could carry them if each were loaded as often as
/// it expires or its backoff allows. With no cache, the same traffic often overloads it.
fn most_keys(plan: &Plan, rate: f64, exponent: f64, mut count: u64) -> u64 {
    let Plan { settings, clients, backend, .. } = plan;
    let places = settings.max_concurrent_loads.unwrap_or(usize::MAX).min(backend.workers);
    let budget = UTILISATION * places as f64 * 1e3 / backend.query_time as f64;
    let keys_a_request =
        if clients.routes.iter().any(|route| route.is_bulk()) { clients.bulk_keys } else { 1 };
    let asked = rate * keys_a_request as f64 * f64::from(1 + clients.retries);
    let period = settings.ttl.unwrap_or(Millis::MAX).min(settings.longest_backoff);
    let demand = |count| -> f64 {
        let most = 1e3 / period as f64;
        zipf_shares(count, exponent).into_iter().map(|share| (share * asked).min(most)).sum()
    };
    while count > 1 && demand(count) > budget {
        count /= 2;
    }
    count
}

/// Returns when the fault is over.
fn add_fault(rng: &mut Rng, plan: &mut Plan, keys: &Keys) -> Millis {
    let start = pick(rng, &[0, 1_000, 2_000]) + rng.u64(..2) * rng.u64(..1_000);
    let during = start..start + rng.u64(200..2_500);
    let (end, query_time) = (during.end, plan.backend.query_time);
    let effect = match rng.u8(..9) {
        0 | 1 => Effect::Slow(rng.u64(2 * query_time..2_000)),
        2 => Effect::Fail(pick(rng, &[0, 1, query_time])),
        3 => Effect::Hang,
        4 | 5 => {
            return add_scan(rng, plan, during);
        }
        _ => {
            let arrivals = pick(rng, &[Arrivals::Every(10), Arrivals::Poisson(20.0)]);
            let keys = pick(rng, &[keys.clone(), Keys::One(HOT_KEY)]);
            let kind = pick(rng, &WriteKind::RELATED);
            plan.streams.push(Stream::writes(kind, during, arrivals, keys));
            return end;
        }
    };
    let key = (rng.u8(..4) == 0).then_some(HOT_KEY);
    plan.backend.faults.push(Fault { effect, during, key });
    if let Effect::Slow(time) = effect { end + time } else { end }
}

/// For a second, queries take longer than any client waits. Returns when the last of them ends.
fn add_hiccup(rng: &mut Rng, plan: &mut Plan) -> Millis {
    let (start, time) = (rng.u64(..1_000), plan.clients.timeout.end + rng.u64(..1_000));
    let during = start..start + 1_000;
    plan.backend.faults.push(Fault { effect: Effect::Slow(time), during, key: None });
    start + 1_000 + time
}

/// Requests for one-off keys, a little faster than the cap or the backend can take queries.
/// Returns when the last of them can be retried.
fn add_scan(rng: &mut Rng, plan: &mut Plan, during: Range<Millis>) -> Millis {
    let places = plan.settings.max_concurrent_loads.unwrap_or(usize::MAX).min(plan.backend.workers);
    let rate = pick(rng, &[1.1, 1.5]) * places as f64 * 1e3 / plan.backend.query_time as f64;
    let Clients { retries, retry_pause, ref timeout, .. } = plan.clients;
    let end = during.end + u64::from(retries) * (timeout.end + retry_pause);
    plan.streams.push(Stream::requests(during, Arrivals::Poisson(rate.min(500.0)), Keys::ONE_OFF));
    end
}
