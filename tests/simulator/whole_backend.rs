//! The named incidents that strike every key at once, by every route.

use crate::checks;
use crate::named::{AFFORDABLE, assert_at_most, assert_served_from, by_every_route, by_routes};
use crate::sim::front::herdless;
use crate::sim::plan::{
    Arrivals, Effect, Fault, GiveUp, HOT_KEY, Keys, Plan, Route, Stream, Victims,
};
use crate::sim::report::{Call, Report};
use crate::sim::{Millis, incidents, run};

/// Unoptimised, the long incidents are cut short.
const fn long(time: Millis) -> Millis {
    if cfg!(debug_assertions) { time / 6 } else { time }
}

/// Batches would hide the number of queries.
fn unbatched(mut plan: Plan) -> Plan {
    plan.settings.largest_batch = 1;
    plan
}

fn slowest(report: &Report) -> usize {
    report.calls.iter().map(Call::latency).max().unwrap() as usize
}

#[test]
fn takeovers_add_little_to_a_slow_cold_start() {
    by_every_route(&unbatched(incidents::slow_cold_start()), |report, _| {
        assert_at_most(report.queries.len(), 220, "queries");
        assert_served_from(report, 0);
    });
}

#[test]
fn takeovers_add_a_tenth_at_most_where_load_times_vary_around_the_lease() {
    let mut plan = unbatched(incidents::slow_cold_start());
    plan.streams = vec![Stream::requests(0..60_000, Arrivals::Every(100), Keys::ONE_OFF)];
    (plan.backend.workers, plan.backend.query_time, plan.backend.spread) = (1_000, 4_000, 0.99);
    by_every_route(&plan, |report, _| assert_at_most(report.queries.len(), 660, "queries"));
}

#[test]
fn every_key_is_taken_over_promptly_if_only_the_old_connections_hang() {
    by_every_route(&unbatched(incidents::lost_connections()), |report, route| {
        // The callers that run the lost loads wait for their own loaders.
        let waiters = report.calls.iter().filter(|call| call.is_served());
        assert_eq!(waiters.clone().count(), if route.loads_in_caller() { 400 } else { 600 });
        assert_at_most(waiters.map(|call| call.ended as usize).max().unwrap(), 6_000, "ms");
        assert_eq!(report.queries.len(), 400);
    });
}

#[test]
fn nine_tenths_of_the_backends_limit_are_served_in_overload() {
    for (give_up, gap) in [(GiveUp::Drop, 3), (GiveUp::Timeout, 2)] {
        let duration = if cfg!(debug_assertions) { 6_000 } else { 120_000 };
        let mut plan = unbatched(incidents::overload(duration));
        (plan.clients.give_up, plan.streams[0].arrivals) = (vec![give_up], Arrivals::Every(gap));
        by_routes(AFFORDABLE, &plan, |report, _| {
            checks::keeps_up(report, duration - 4_000..duration, 320.0).unwrap();
            assert!(
                report.served().len() as u64 * 1_000 >= 288 * duration,
                "{}",
                report.served().len()
            );
        });
    }
}

#[test]
fn old_values_are_served_at_once_while_the_backend_hangs() {
    for cap in [Some(32), None] {
        let end = long(120_000);
        let mut plan = incidents::hang(100.0, 0..end);
        plan.settings.max_concurrent_loads = cap;
        by_routes(AFFORDABLE, &plan, |report, route| {
            let during = || report.calls.iter().filter(|call| (2_500..end).contains(&call.began));
            // A probe that runs in its caller keeps that caller waiting.
            let probes = if route.loads_in_caller() { during().count() / 100 } else { 0 };
            assert_at_most(during().filter(|call| call.latency() > 0).count(), probes, "waits");
            let queries = report.queries.iter().filter(|query| (2_500..end).contains(&query.sent));
            assert_at_most(queries.count(), 60, "probes");
            assert!(report.calls.last().unwrap().rows().all(|row| row.loaded_at > end));
        });
    }
}

#[test]
fn loading_resumes_after_lost_queries_have_filled_the_cap() {
    by_every_route(&unbatched(incidents::lost_queries(0..1)), |report, _| {
        let later = report.calls.iter().filter(|call| call.began > 0);
        assert_eq!(later.into_iter().find(|call| call.ended > call.began.max(5_100) + 100), None);
    });
}

#[test]
fn a_backend_that_goes_on_hanging_is_sent_few_more_queries() {
    let end = long(600_000);
    by_every_route(&unbatched(incidents::lost_queries(0..end)), |report, route| {
        // `get_or_spawn` cancels a load after 30 s.
        if route != Route::Spawn {
            let lost = report.queries.iter().filter(|query| query.answered.is_none());
            assert_at_most(lost.count(), 2 * 32 + 8, "lost queries");
        }
        assert_served_from(report, end + 31_000);
    });
}

#[test]
fn only_probes_reach_a_backend_that_is_down() {
    let mut plan = unbatched(incidents::long_outage());
    if cfg!(debug_assertions) {
        plan.streams[1].arrivals = Arrivals::Poisson(100.0);
    }
    by_routes(AFFORDABLE, &plan, |report, _| {
        assert_served_from(report, 0);
        let failed = report.queries.iter().filter(|query| query.sent < 31_000);
        assert_at_most(failed.count(), 1_500, "queries");
        let mut later = report.calls.iter().filter(|call| call.began >= 46_000);
        assert_eq!(later.find(|call| call.rows().any(|row| row.loaded_at < 45_000)), None);
    });
}

#[test]
fn a_backend_with_no_cap_is_not_buried_by_a_slow_start() {
    by_every_route(&unbatched(incidents::slow_start(long(60_000))), |report, _| {
        assert_served_from(report, 7_000);
    });
}

#[test]
fn abandoned_queries_count_against_the_cap() {
    let mut plan = incidents::slow_start(3_000);
    plan.settings.max_concurrent_loads = Some(32);
    (plan.backend.workers, plan.backend.faults[0].effect) = (usize::MAX, Effect::Slow(3_200));
    by_every_route(&unbatched(plan), |report, _| {
        assert_at_most(report.most_queries(), 2 * 32, "queries at once");
    });
}

#[test]
fn keys_that_fail_or_hang_by_themselves_cost_the_others_nothing() {
    for (effect, cap) in
        [(Effect::Fail(1), Some(32)), (Effect::Hang, None), (Effect::Slow(3_000), None)]
    {
        let mut plan = incidents::bad_neighbour(effect);
        plan.settings.max_concurrent_loads = cap;
        for &route in AFFORDABLE {
            let good_calls = |plan: &Plan| {
                let mut calls = run(&plan.clone().by(route), herdless).calls;
                calls.retain(|call| !Victims::Outsiders.include(&call.request.keys, 0.0));
                let outcome =
                    |call: &Call| (call.ended, call.rows().next().map(|row| row.loaded_at));
                calls.iter().map(outcome).collect::<Vec<_>>()
            };
            let alone = Plan { streams: plan.streams[..2].into(), ..plan.clone() };
            assert!(good_calls(&plan) == good_calls(&alone), "{effect:?} by {route:?}");
        }
    }
}

#[test]
fn long_polls_hold_no_other_load_back() {
    // They all take 12 s, or any time up to twice that.
    for spread in [0.0, 0.99] {
        let mut plan = unbatched(incidents::long_polls());
        plan.backend.spread = spread;
        by_routes(AFFORDABLE, &plan, |report, _| {
            let sent_at_once = |call: &&Call| {
                let first = report.queries_for(call.request.keys[0]).next();
                first.is_some_and(|query| query.sent <= call.began + plan.settings.batch_delay)
            };
            assert_eq!(report.calls.iter().find(|call| !sent_at_once(call)), None);
            assert_served_from(report, 0);
        });
    }
}

#[test]
fn a_hung_tenant_does_not_fill_the_cap() {
    let mut plan = incidents::bad_neighbour(Effect::Hang);
    (plan.settings.max_concurrent_loads, plan.settings.stale_if_error) = (Some(32), 0);
    by_every_route(&plan, |report, _| {
        // The first of its loads keep their permits until their callers have left.
        let later = report.calls.iter().filter(|call| call.began >= 5_000);
        let mut good = later.filter(|call| !Victims::Outsiders.include(&call.request.keys, 0.0));
        assert_eq!(good.find(|call| !call.is_served() || call.latency() > 25), None);
    });
}

#[test]
fn a_batch_is_not_buried_under_newer_loads() {
    let mut plan = incidents::overload(6_000);
    plan.clients.routes = vec![Route::Spawn, Route::Batch];
    (plan.streams[0].arrivals, plan.settings.largest_batch) = (Arrivals::Every(1), 10_000);
    let report = run(&plan, herdless);
    let mut batched = report.calls.iter().filter(|call| call.request.route == Route::Batch);
    assert_eq!(batched.find(|call| call.began >= 2_000 && !call.is_served()), None);
}

#[test]
fn a_batch_whose_callers_have_left_gives_its_place_up() {
    let mut plan = incidents::overload(0).by(Route::Batch);
    let settings = &mut plan.settings;
    (settings.max_concurrent_loads, settings.max_queued_loads) = (Some(1), 4);
    (settings.largest_batch, settings.lease, plan.backend.query_time) = (2, Some(5_000), 1_200);
    // Five batches fill the cap and the queue, and their callers leave at 1 s.
    plan.streams = vec![
        Stream::requests(0..1, Arrivals::AtOnce(10), Keys::ONE_OFF),
        incidents::one_request_at(1_100),
    ];
    let report = run(&plan, herdless);
    assert_eq!(report.queries[1].keys, [HOT_KEY]);
}

#[test]
fn a_first_load_that_is_lost_is_taken_over_soon_after_its_callers_leave() {
    let mut plan = incidents::hiccup();
    plan.streams[0].during.end = 3_000;
    plan.backend.faults = vec![Fault { effect: Effect::Hang, during: 0..5, victims: Victims::All }];
    by_every_route(&plan, |report, _| {
        assert_eq!(report.queries.len(), 2);
        assert_served_from(report, 400);
    });
}

#[test]
fn a_backend_that_is_slower_but_not_congested_is_not_held_back() {
    for (time, spread) in [(300, 0.0), (2_000, 0.0), (20, 0.9)] {
        let mut plan = unbatched(incidents::slow_start(10_000));
        plan.clients.timeout = 5_000..5_001;
        plan.streams[0].arrivals = Arrivals::Poisson(200.0);
        plan.streams.push(Stream::requests(8_000..8_001, Arrivals::AtOnce(500), Keys::OUTSIDERS));
        let fault =
            Fault { effect: Effect::Slow(time), during: 2_000..6_000, victims: Victims::All };
        (plan.backend.workers, plan.backend.spread) = (usize::MAX, spread);
        plan.backend.faults = vec![fault];
        by_routes(AFFORDABLE, &plan, |report, _| {
            assert_at_most(slowest(report), time.max(38) as usize + 2, "ms")
        });
    }
}
