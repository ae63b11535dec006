//! The named incidents. The tests hold each to its right result, and the example charts them.

use std::ops::Range;

use super::Millis;
use super::plan::Arrivals::{AtOnce, Every, Poisson};
use super::plan::{
    BackendPlan, Clients, Effect, Fault, HOT_KEY, Keys, Plan, Route, Settings, Stream, Victims,
    WriteKind,
};

const HOT: Keys = Keys::One(HOT_KEY);
const ALWAYS: Range<Millis> = 0..Millis::MAX;

fn backend(query_time: Millis, faults: impl IntoIterator<Item = Fault>) -> BackendPlan {
    BackendPlan { query_time, faults: faults.into_iter().collect(), ..BackendPlan::default() }
}

fn on_every_key(effect: Effect, during: Range<Millis>) -> Fault {
    Fault { effect, during, victims: Victims::All }
}

fn giving_up_after(timeout: Millis) -> Clients {
    Clients { timeout: timeout..timeout + 1, ..Clients::default() }
}

pub fn one_request_at(time: Millis) -> Stream {
    Stream::requests(time..time + 1, AtOnce(1), HOT)
}

/// One cold key, whose queries take 2 s during the first second. Clients leave after 500 ms.
pub fn hiccup() -> Plan {
    Plan {
        clients: giving_up_after(500),
        streams: vec![Stream::requests(0..21_000, Every(7), HOT)],
        backend: backend(100, [on_every_key(Effect::Slow(2_000), 0..1_000)]),
        ..Plan::default()
    }
}

/// A request every 10 ms for one key whose query takes 200 ms, each just after a write.
pub fn write_before_each_request(kind: WriteKind) -> Plan {
    Plan {
        streams: vec![
            Stream::writes(kind, 0..3_000, Every(10), HOT),
            Stream::requests(0..3_000, Every(10), HOT),
        ],
        backend: backend(200, []),
        ..Plan::default()
    }
}

/// 50 calls of `refresh` during one load, and a request once all is quiet.
pub fn repeated_refresh() -> Plan {
    Plan {
        streams: vec![
            Stream::warm_up(1),
            Stream::writes(WriteKind::Refresh, 10..110, Every(2), HOT),
            one_request_at(1_000),
        ],
        backend: backend(200, []),
        ..Plan::default()
    }
}

/// Cold keys keep a cap of 4 full, while a hot key passes through a stale window of 300 ms.
pub fn full_cap() -> Plan {
    Plan {
        settings: Settings {
            ttl: Some(1_000),
            stale_while_revalidate: 300,
            max_concurrent_loads: Some(4),
            ..Settings::default()
        },
        streams: vec![
            Stream::warm_up(1),
            Stream::requests(0..15_000, Every(5), HOT),
            Stream::requests(0..15_000, Every(23), Keys::ONE_OFF),
        ],
        backend: backend(100, []),
        ..Plan::default()
    }
}

/// Every query for one key hangs, under a cap of 4. Clients wait for 20 s.
pub fn hung_key() -> Plan {
    Plan {
        settings: Settings {
            lease: Some(500),
            max_concurrent_loads: Some(4),
            ..Settings::default()
        },
        streams: vec![
            Stream::requests(0..15_000, Every(100), HOT),
            // In between, since a key that shared a batch with the hung one would hang with it.
            Stream::requests(50..15_000, Every(100), Keys::ONE_OFF),
        ],
        backend: backend(
            100,
            [Fault { effect: Effect::Hang, during: ALWAYS, victims: Victims::Key(HOT_KEY) }],
        ),
        ..Plan::default()
    }
}

/// 100 failing calls on one key in 100 ms, with two error types in turn.
pub fn two_error_types() -> Plan {
    Plan {
        clients: Clients { two_error_types: true, ..Clients::default() },
        streams: vec![Stream::requests(0..100, Every(1), HOT)],
        backend: backend(100, [on_every_key(Effect::Fail(0), ALWAYS)]),
        ..Plan::default()
    }
}

/// A hot key fails for 10 s, while `rate` one-off keys a second fail too.
pub fn flood_of_failures(rate: f64) -> Plan {
    Plan {
        settings: Settings { capacity: 100, ..Settings::default() },
        streams: vec![
            Stream::requests(0..10_000, Every(10), HOT),
            Stream::requests(0..10_000, Poisson(rate), Keys::ONE_OFF),
        ],
        backend: backend(100, [on_every_key(Effect::Fail(1), ALWAYS)]),
        ..Plan::default()
    }
}

/// Two loaders work for 1 s and then need each other's key.
pub fn cycle() -> Plan {
    Plan {
        streams: vec![Stream::requests(0..20, Every(10), Keys::InTurn(0..2))],
        backend: BackendPlan { dependencies: vec![(0, 1), (1, 0)], ..backend(1_000, []) },
        ..Plan::default()
    }
}

/// 1,000 keys expire together, and each is asked for just afterwards. The loader takes batches.
pub fn mass_expiry() -> Plan {
    Plan {
        settings: Settings { ttl: Some(1_000), ..Settings::default() },
        clients: Clients { routes: vec![Route::Batch], ..Clients::default() },
        streams: vec![
            Stream::warm_up(1_000),
            Stream::requests(1_000..1_001, AtOnce(1_000), Keys::InTurn(0..1_000)),
        ],
        backend: backend(20, []),
        ..Plan::default()
    }
}

/// 200 cold keys have three callers each, and the backend runs four queries of 250 ms at a time.
pub fn slow_cold_start() -> Plan {
    Plan {
        streams: vec![Stream::requests(0..1, AtOnce(600), Keys::InTurn(0..200))],
        backend: BackendPlan { workers: 4, ..backend(250, []) },
        ..Plan::default()
    }
}

/// As `slow_cold_start`, but the backend is quick, and loses the queries of the first moment.
pub fn lost_connections() -> Plan {
    Plan { backend: backend(20, [on_every_key(Effect::Hang, 0..1)]), ..slow_cold_start() }
}

/// Queries take 100 ms under a cap of 32, so 320 a second at best. A cold key is requested every
/// 3 ms, and clients leave after 1 s.
pub fn overload(duration: Millis) -> Plan {
    Plan {
        settings: Settings::recommended(),
        clients: giving_up_after(1_000),
        streams: vec![Stream::requests(0..duration, Every(3), Keys::ONE_OFF)],
        backend: backend(100, []),
        ..Plan::default()
    }
}

/// `keys` keys have values that are kept only for errors from 1 s on. From then they get `rate`
/// requests a second, from clients that leave after 1 s.
fn old_values(keys: u64, rate: f64, duration: Millis, fault: Fault) -> Plan {
    let requests = Keys::Skewed { count: keys, exponent: 0.0 };
    Plan {
        settings: Settings {
            ttl: Some(500),
            stale_while_revalidate: 100,
            ..Settings::recommended()
        },
        clients: giving_up_after(1_000),
        streams: vec![
            Stream::warm_up(keys),
            Stream::requests(1_000..duration, Poisson(rate), requests),
        ],
        backend: backend(20, [fault]),
        ..Plan::default()
    }
}

/// Every query hangs in this time, and 1,000 keys have old values.
pub fn hang(rate: f64, during: Range<Millis>) -> Plan {
    old_values(1_000, rate, during.end + 10_000, on_every_key(Effect::Hang, during))
}

/// Every query fails until 31 s. 3,000 keys with old values get 1,000 requests a second.
pub fn long_outage() -> Plan {
    let mut plan = old_values(3_000, 1_000.0, 48_000, on_every_key(Effect::Fail(1), 0..31_000));
    plan.backend.query_time = 5;
    plan
}

/// The queries of this time are never answered, nobody cancels them, and they fill a cap of 32.
pub fn lost_queries(during: Range<Millis>) -> Plan {
    Plan {
        settings: Settings { loader_timeout: 3_600_000, ..Settings::recommended() },
        clients: giving_up_after(during.end + 60_000),
        streams: vec![
            Stream::requests(0..1, AtOnce(32), Keys::OTHER_ONE_OFF),
            Stream::requests(1..during.end + 60_000, Every(500), Keys::ONE_OFF),
        ],
        backend: backend(20, [on_every_key(Effect::Hang, during)]),
        ..Plan::default()
    }
}

/// A backend with 8 workers and queries of 20 ms gets 250 cold keys a second, from clients that
/// leave after 400 ms. For the first 5 s its queries take 500 ms. No cap is set.
pub fn slow_start(duration: Millis) -> Plan {
    Plan {
        settings: Settings { max_concurrent_loads: None, ..Settings::recommended() },
        clients: giving_up_after(400),
        streams: vec![Stream::requests(0..duration, Every(4), Keys::ONE_OFF)],
        backend: BackendPlan {
            workers: 8,
            ..backend(20, [on_every_key(Effect::Slow(500), 0..5_000)])
        },
        ..Plan::default()
    }
}

/// 100 good keys expire every half second, beside 50 requests a second for keys that meet `effect`.
pub fn bad_neighbour(effect: Effect) -> Plan {
    let fault = Fault { effect, during: ALWAYS, victims: Victims::Outsiders };
    let mut plan = old_values(100, 30.0, 20_000, fault);
    plan.settings.max_concurrent_loads = None;
    // The bad keys would otherwise change the good ones' random draws.
    plan.settings.jitter = 0.0;
    // A key that shared a batch with a bad one would fail with it.
    plan.settings.largest_batch = 1;
    plan.streams.push(Stream::requests(3_000..20_000, Poisson(50.0), Keys::OUTSIDERS));
    plan
}

/// With default settings, ten long polls of 12 s begin each second, and their clients wait for them.
/// A quick key is asked for only now and then.
pub fn long_polls() -> Plan {
    let quick = Fault { effect: Effect::Slow(20), during: ALWAYS, victims: Victims::Outsiders };
    Plan {
        clients: giving_up_after(25_000),
        streams: vec![
            Stream::requests(0..31_000, Every(15_000), Keys::OUTSIDERS),
            Stream::requests(500..31_000, Poisson(10.0), Keys::ONE_OFF),
        ],
        backend: backend(12_000, [quick]),
        ..Plan::default()
    }
}

/// A service that needs its cache: 1,000 requests a second, and a backend that can answer 200.
/// Clients leave after 300 ms and retry twice. It has the settings that the manual recommends.
fn busy_service(is_warm: bool, faults: impl IntoIterator<Item = Fault>) -> Plan {
    const KEYS: u64 = 300;
    let keys = Keys::Skewed { count: KEYS, exponent: 1.0 };
    Plan {
        settings: Settings {
            ttl: Some(4_000),
            jitter: 0.1,
            stale_while_revalidate: 1_000,
            stale_if_error: 60_000,
            max_concurrent_loads: Some(4),
            ..Settings::default()
        },
        clients: Clients { retries: 2, retry_pause: 50, ..giving_up_after(300) },
        streams: vec![
            Stream::warm_up(if is_warm { KEYS } else { 0 }),
            Stream::requests(0..16_000, Poisson(1_000.0), keys),
        ],
        backend: BackendPlan { workers: 4, ..backend(20, faults) },
        ..Plan::default()
    }
}

/// The busy service starts with an empty cache.
pub fn cold_start() -> Plan {
    busy_service(false, [])
}

/// The busy service's backend refuses every query from 5 s to 11 s.
pub fn outage() -> Plan {
    busy_service(true, [on_every_key(Effect::Fail(1), 5_000..11_000)])
}

/// The busy service's queries take 1 s from 5 s to 8 s.
pub fn slowdown() -> Plan {
    busy_service(true, [on_every_key(Effect::Slow(1_000), 5_000..8_000)])
}
