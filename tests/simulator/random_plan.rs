//! A plan for each seed: random settings, traffic that they can carry, and one to three incidents.

use std::ops::Range;

use fastrand::Rng;

use crate::sim::Millis;
use crate::sim::executor::PollOrder;
use crate::sim::plan::{
    Arrivals, BackendPlan, Clients, Effect, Excess, Fault, GiveUp, HOT_KEY, Keys, Plan, Route,
    Settings, Stream, Victims, WriteKind,
};
use crate::sim::schedule::zipf_shares;

/// The time allowed for the cache to fill again.
const REFILL: Millis = 2_000;

/// The most requests a second for cold keys, which keeps a seed cheap.
const HIGHEST_RATE: f64 = 400.0;

/// How long a steady overload is measured for.
const STEADY: Millis = 8_000;

/// The share of the backend that a healthy run may use. The rest is room to catch up.
const UTILISATION: f64 = 0.25;

pub struct RandomPlan {
    pub plan: Plan,
    /// When the last fault is over.
    pub faults_end: Millis,
    /// When the backend is overloaded, and has been for some time, with nothing else wrong.
    pub steady_overload: Option<Range<Millis>>,
    /// The share of calls that may fail with nothing wrong, when cold keys come in a burst by chance.
    pub excused: f64,
}

/// Some plans are steered towards an incident that chance alone would seldom bring about.
#[derive(Clone, Copy, PartialEq)]
enum Focus {
    Nothing,
    /// A hot key goes stale while cold keys fill the cap.
    FullCap,
    /// Clients give up on their own loads, and have no old value to take.
    AbandonedLoads,
    /// Cold keys come at so many times the backend's limit, for a long time.
    Overload(f64),
    /// Cold keys come all the time, and the backend has a longer fault.
    ColdKeys,
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Traffic goes on for `extra` longer than [`time_to_recover`] from the end of the last fault.
pub fn random_plan(seed: u64, extra: Millis) -> RandomPlan {
    let rng = &mut Rng::with_seed(seed);
    let focus = match rng.u8(..10) {
        0 => Focus::FullCap,
        1 => Focus::AbandonedLoads,
        2 | 3 => Focus::Nothing,
        4..7 => Focus::Overload(pick(rng, &[0.5, 1.04, 1.5, 3.0, 10.0])),
        _ => Focus::ColdKeys,
    };
    let backend = backend(rng, focus);
    let BackendPlan { workers, query_time, .. } = backend;
    let mut plan = Plan {
        seed,
        settings: settings(rng, workers, query_time),
        clients: clients(rng, query_time),
        streams: Vec::new(),
        backend,
        poll_order: pick(
            rng,
            &[PollOrder::AsWoken, PollOrder::OldestFirst, PollOrder::NewestFirst],
        ),
        upkeep_every: Some(1_000),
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
        Focus::Overload(factor) => add_overload(rng, &mut plan, factor),
        Focus::ColdKeys => add_long_fault(rng, &mut plan),
    };
    let is_overload = matches!(focus, Focus::Overload(_));
    let steady_overload = plan
        .streams
        .last()
        .filter(|_| is_overload)
        .map(|overload| overload.during.end - STEADY..overload.during.end);
    for _ in 0..if is_overload { 0 } else { rng.usize(0..=2) } {
        faults_end = faults_end.max(add_fault(rng, &mut plan, &keys));
    }
    let whole_run = 0..faults_end + time_to_recover(&plan) + extra;
    plan.streams.extend([
        Stream::requests(whole_run.clone(), Arrivals::Poisson(rate), keys.clone()),
        Stream::requests(whole_run.clone(), Arrivals::Every(rng.u64(7..30)), Keys::One(HOT_KEY)),
    ]);
    if focus == Focus::ColdKeys {
        let rate = cold_rate(&plan, UTILISATION);
        plan.streams.push(Stream::requests(whole_run.clone(), rate, Keys::OTHER_ONE_OFF));
    }
    if rng.u8(..3) == 0 {
        let (kind, arrivals) = (pick(rng, &WriteKind::UNRELATED), Arrivals::Every(rng.u64(10..80)));
        plan.streams.push(Stream::writes(kind, whole_run, arrivals, keys));
    }
    let excused = if focus == Focus::ColdKeys { 0.01 } else { 0.0 };
    RandomPlan { plan, faults_end, steady_overload, excused }
}

fn backend(rng: &mut Rng, focus: Focus) -> BackendPlan {
    let factor = match focus {
        Focus::Overload(factor) => factor,
        Focus::ColdKeys => 0.5,
        _ => 0.0,
    };
    loop {
        let (workers, query_time) = (pick(rng, &[4, 8, 16]), pick(rng, &[5, 20, 50, 100]));
        if factor * workers as f64 * 1e3 / query_time as f64 > HIGHEST_RATE {
            continue;
        }
        let plain = BackendPlan { workers, query_time, ..BackendPlan::default() };
        if factor == 0.0 {
            return plain;
        }
        let excess = [Excess::Queues, Excess::Queues, Excess::Slows(1.0), Excess::Slows(1.5)];
        return BackendPlan { excess: pick(rng, &excess), spread: pick(rng, &[0.0, 0.5]), ..plain };
    }
}

/// The queries a second that the backend can answer under the plan's cap.
pub fn limit(Plan { settings, backend, .. }: &Plan) -> f64 {
    let places = settings.max_concurrent_loads.unwrap_or(usize::MAX).min(backend.workers);
    places as f64 * 1e3 / backend.query_time as f64
}

/// Requests whose keys come to so many times the [limit].
fn cold_rate(plan: &Plan, factor: f64) -> Arrivals {
    let has_bulk = plan.clients.routes.contains(&Route::LoadingBulk);
    let keys_a_request = if has_bulk { (1 + plan.clients.bulk_keys) as f64 / 2.0 } else { 1.0 };
    Arrivals::Poisson(factor * limit(plan) / keys_a_request)
}

fn steer(rng: &mut Rng, Plan { settings, clients, backend, .. }: &mut Plan, focus: Focus) {
    match focus {
        Focus::Nothing | Focus::ColdKeys => {}
        // More retries would be more of the same, and make the seed slow.
        Focus::Overload(factor) => clients.retries = clients.retries.min(u32::from(factor < 10.0)),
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
    // A lost query holds its key and its permit until it is overdue, and then the pause before the
    // next try grows with the length of the hang.
    let hangs = plan.backend.faults.iter().filter(|fault| fault.effect == Effect::Hang);
    let hang = hangs.map(|fault| fault.during.end - fault.during.start).max().unwrap_or(0);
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
        stale_if_error: pick(rng, &[0, 0, 2_000, 600_000]),
        lease: pick(rng, &[Some(4 * query_time), None, None]),
        longest_backoff: pick(rng, &[1_000, 2_000, 5_000]),
        max_concurrent_loads: pick(rng, &[None, None, Some(workers / 2), Some(workers), Some(32)]),
        max_queued_loads: pick(rng, &[64, 65_536, 65_536]),
        loader_timeout: pick(rng, &[2_000, 4_000, 30_000]),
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
    let Plan { settings, clients, .. } = plan;
    let budget = UTILISATION * limit(plan);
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
    let victims = if rng.u8(..4) == 0 { Victims::Key(HOT_KEY) } else { Victims::All };
    strike(plan, Fault { effect, during, victims })
}

/// Returns when the fault's last query ends.
fn strike(plan: &mut Plan, fault: Fault) -> Millis {
    let end = fault.during.end + if let Effect::Slow(time) = fault.effect { time } else { 0 };
    // One key spoils its whole query, so a batch loader would spread this fault to other keys.
    if matches!(fault.victims, Victims::Key(_) | Victims::Outsiders) {
        plan.settings.largest_batch = 1;
    }
    plan.backend.faults.push(fault);
    end
}

/// A fault of every query, of some at random, or of some keys only. Returns when it is over.
fn add_long_fault(rng: &mut Rng, plan: &mut Plan) -> Millis {
    let start = pick(rng, &[0, 1_000, 2_000]) + rng.u64(..1_000);
    let (during, query_time) = (start..start + rng.u64(1_000..8_000), plan.backend.query_time);
    let effects = [
        Effect::Hang,
        Effect::Hang,
        Effect::Fail(pick(rng, &[1, query_time])),
        Effect::Slow(query_time * rng.u64(2..20)),
    ];
    let victims = [Victims::All, Victims::Outsiders, Victims::Share(pick(rng, &[0.05, 0.3]))];
    let (effect, victims) = (pick(rng, &effects), pick(rng, &victims));
    let keys = if victims == Victims::Outsiders { Keys::OUTSIDERS } else { Keys::ONE_OFF };
    plan.streams.push(Stream::requests(during.clone(), cold_rate(plan, UTILISATION), keys));
    strike(plan, Fault { effect, during, victims }) + time_for_retries(&plan.clients)
}

/// It lasts long enough for the backend to work off what it was sent before the first client left.
/// Returns when the last of its requests can be retried.
fn add_overload(rng: &mut Rng, plan: &mut Plan, factor: f64) -> Millis {
    let start = pick(rng, &[0, 2_000]);
    // Where queries share the workers, the backlog lasts until the longest of them ends.
    let is_shared = plan.backend.excess != Excess::Queues;
    let backlog = factor * if is_shared { 1.0 + plan.backend.spread } else { 1.0 };
    let end = start + ((backlog + 2.0) * plan.clients.timeout.end as f64) as Millis + STEADY;
    plan.streams.push(Stream::requests(start..end, cold_rate(plan, factor), Keys::ONE_OFF));
    end + time_for_retries(&plan.clients)
}

fn time_for_retries(clients: &Clients) -> Millis {
    u64::from(clients.retries) * (clients.timeout.end + clients.retry_pause)
}

/// For a second, queries take longer than any client waits. Returns when the last of them ends.
fn add_hiccup(rng: &mut Rng, plan: &mut Plan) -> Millis {
    let (start, time) = (rng.u64(..1_000), plan.clients.timeout.end + rng.u64(..1_000));
    let during = start..start + 1_000;
    plan.backend.faults.push(Fault { effect: Effect::Slow(time), during, victims: Victims::All });
    start + 1_000 + time
}

/// Requests for one-off keys, a little faster than the cap or the backend can take queries.
/// Returns when the last of them can be retried.
fn add_scan(rng: &mut Rng, plan: &mut Plan, during: Range<Millis>) -> Millis {
    let rate = Arrivals::Poisson((pick(rng, &[1.1, 1.5]) * limit(plan)).min(HIGHEST_RATE));
    let end = during.end + time_for_retries(&plan.clients);
    plan.streams.push(Stream::requests(during, rate, Keys::ONE_OFF));
    end
}
