//! Each named incident has its right result, by every route.

use crate::checks;
use crate::sim::executor::PollOrder;
use crate::sim::front::herdless;
use crate::sim::plan::{Effect, Fault, GiveUp, HOT_KEY, Plan, Route, Victims, WriteKind};
use crate::sim::report::{Call, Failure, Report};
use crate::sim::{incidents, run};

/// For long incidents: unoptimised, one route that loads in the caller and one that does not.
pub const AFFORDABLE: &[Route] =
    if cfg!(debug_assertions) { &[Route::Closure, Route::Loading] } else { &Route::ALL };

pub fn by_every_route(plan: &Plan, check: impl Fn(&Report, Route)) {
    by_routes(&Route::ALL, plan, check);
}

/// Runs the plan by each route, makes the checks that hold for every run, and then `check`.
pub fn by_routes(routes: &[Route], plan: &Plan, check: impl Fn(&Report, Route)) {
    for &route in routes {
        println!("by {route:?}");
        let plan = plan.clone().by(route);
        let report = run(&plan, herdless);
        checks::always(&plan, &report).unwrap();
        check(&report, route);
    }
}

#[track_caller]
pub fn assert_at_most(count: usize, most: usize, what: &str) {
    assert!(count <= most, "{count} {what}, where {most} is the most allowed");
}

#[track_caller]
pub fn assert_served_from(report: &Report, time: u64) {
    assert_eq!(report.last_failure().filter(|call| call.began >= time), None);
}

#[test]
fn callers_that_give_up_recover_from_a_hiccup() {
    for (give_up, poll_order) in [
        (GiveUp::Drop, PollOrder::AsWoken),
        (GiveUp::Drop, PollOrder::OldestFirst),
        (GiveUp::Timeout, PollOrder::OldestFirst),
        (GiveUp::Timeout, PollOrder::NewestFirst),
    ] {
        let mut plan = Plan { poll_order, ..incidents::hiccup() };
        plan.clients.give_up = vec![give_up];
        by_every_route(&plan, |report, route| {
            assert_at_most(report.queries.len(), 10, "queries");
            // A load in the background runs for its 2 s, and serves all who are there by then.
            assert_served_from(report, if route.loads_in_caller() { 1_000 } else { 1_501 });
            let first = report.calls.iter().filter(|call| call.is_served()).map(|call| call.ended);
            assert!(first.min().unwrap() <= if route.loads_in_caller() { 1_500 } else { 2_002 });
        });
    }
}

#[test]
fn an_unrelated_invalidation_costs_no_query() {
    for kind in WriteKind::UNRELATED {
        by_every_route(&incidents::write_before_each_request(kind), |report, _| {
            assert_eq!(report.queries.len(), 1, "{kind:?}");
            assert_served_from(report, 0);
        });
    }
}

#[test]
fn an_unrelated_invalidation_keeps_the_backoff() {
    for kind in WriteKind::UNRELATED {
        let mut plan = incidents::write_before_each_request(kind);
        plan.backend.faults =
            vec![Fault { effect: Effect::Fail(200), during: 0..9_000, victims: Victims::All }];
        // The shortest pauses, 0, 37, 75, 150, 300 and 600 ms, leave room for 7 queries in 3 s.
        by_every_route(&plan, |report, _| assert_at_most(report.queries.len(), 7, "queries"));
    }
}

#[test]
fn a_key_that_changes_without_pause_has_two_loaders_at_most() {
    for kind in WriteKind::RELATED {
        println!("{kind:?}");
        by_every_route(&incidents::write_before_each_request(kind), |report, _| {
            assert_at_most(report.most_loaders(|_| u64::MAX), 2, "loaders at once");
            assert_served_from(report, 0);
            // The rest of a load that it may not use, and then one that it may.
            let slowest = report.calls.iter().map(Call::latency).max().unwrap();
            assert_at_most(slowest as usize, 410, "ms for a call");
        });
    }
}

#[test]
fn the_load_after_the_last_write_is_stored() {
    let mut invalidated = incidents::write_before_each_request(WriteKind::Invalidate);
    invalidated.streams.push(incidents::one_request_at(4_000));
    for plan in [invalidated, incidents::repeated_refresh()] {
        by_every_route(&plan, |report, _| {
            assert_at_most(report.most_loaders(|_| u64::MAX), 2, "loaders at once");
            let (call, write) = (report.calls.last().unwrap(), report.writes.last().unwrap());
            assert_eq!(call.latency(), 0);
            assert!(call.answers[0].unwrap().read > write.serial, "{call:?} after {write:?}");
        });
    }
}

#[test]
fn a_hot_key_is_refreshed_in_time_at_a_full_cap() {
    let mut plan = incidents::full_cap();
    // Larger batches would not fill the cap.
    plan.settings.largest_batch = 1;
    by_every_route(&plan, |report, _| {
        assert_eq!(report.calls_for(HOT_KEY).find(|call| call.has_waited()), None);
        // The caller that refreshes the key does not queue.
        assert_eq!(report.calls_for(HOT_KEY).find(|call| call.latency() > 100), None);
        assert_served_from(report, 0);
    });
}

#[test]
fn one_hung_key_leaves_room_for_the_others() {
    by_every_route(&incidents::hung_key(), |report, _| {
        let mut others = report.calls.iter().filter(|call| call.request.keys != [HOT_KEY]);
        assert_eq!(others.find(|call| !call.is_served() || call.latency() > 200), None);
    });
}

#[test]
fn backoff_holds_across_error_types() {
    by_every_route(&incidents::two_error_types(), |report, _| {
        assert_at_most(report.queries.len(), 4, "queries");
    });
}

#[test]
fn backoff_holds_in_a_flood_of_other_failures() {
    // Unoptimised, the full flood would take most of a minute.
    let rate = if cfg!(debug_assertions) { 500.0 } else { 20_000.0 };
    by_routes(AFFORDABLE, &incidents::flood_of_failures(rate), |report, _| {
        assert_at_most(report.queries_for(HOT_KEY).count(), 16, "queries for the hot key");
    });
}

#[test]
fn loaders_that_need_each_other_get_recursive_at_once() {
    by_every_route(&incidents::cycle(), |report, _| {
        assert_eq!(report.queries.len(), 2);
        for call in &report.calls {
            assert_eq!(call.answers, [Err(Failure::Recursive)]);
            assert!(call.ended <= 1_015, "{call:?}");
        }
    });
}

#[test]
fn a_batch_loader_makes_few_queries_of_a_mass_expiry() {
    let report = run(&incidents::mass_expiry(), herdless);
    assert_eq!(report.queries.len(), 10);
    assert_served_from(&report, 0);
}

#[test]
fn a_busy_service_recovers_from_a_slowdown() {
    for route in [Route::Closure, Route::Loading] {
        // The last slow query ends at 9 s.
        assert_served_from(&run(&incidents::slowdown().by(route), herdless), 10_000);
    }
}

#[test]
fn a_busy_service_serves_every_request_through_a_cold_start_or_an_outage() {
    for plan in [incidents::cold_start(), incidents::outage()] {
        assert_eq!(run(&plan, herdless).outcomes().find(|call| !call.is_served()), None);
    }
}
