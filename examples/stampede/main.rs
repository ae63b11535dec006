//! Six ways to overwhelm a backend, and what each cache lets through.
//!
//! ```text
//! cargo run --release --example stampede
//! ```
//!
//! Every figure is measured as it runs, with real threads and real time.

mod backend;
mod caches;
mod herd;

use std::thread;
use std::time::Duration;

use backend::{FAILURE_TIME, HANG_TIME, Health, QUERY_TIME};
use caches::{
    Contender, JitteredTtl, get_or_load, get_then_insert, herdless, moka, moka_with_semaphore,
    own_loader, quick_cache, try_get_with,
};
use herd::{CALLERS, Traffic, cannot, heading, measure};

const TTL: Duration = Duration::from_secs(1);
const STALE_WINDOW: Duration = Duration::from_secs(60);

fn main() {
    println!("{CALLERS} threads call a cache in front of a backend that takes {QUERY_TIME:?}.");
    println!("  queries  reached the backend; \"at once\" is the most that ran together");
    println!("  waited   calls that returned a row which was read while they waited");
    cold_key();
    expired_key();
    mass_expiry();
    outage();
    hung_loader();
    cold_start();
}

fn cold_key() {
    heading("1. A cold key: every thread asks for it at once.");
    for contender in [
        get_then_insert("get, then insert", herdless()),
        get_or_load("herdless get_or_load", herdless()),
        try_get_with("moka", moka()),
        quick_cache("quick_cache", None),
    ] {
        measure(&contender, Health::Normal, Traffic::OneKey);
    }
}

fn expired_key() {
    heading("2. The key has expired. herdless has a stale_while_revalidate window.");
    let serving_stale = || herdless().ttl(TTL).stale_while_revalidate(STALE_WINDOW);
    let contenders = [
        get_then_insert("get, then insert", herdless().ttl(TTL)),
        get_or_load("herdless get_or_load", serving_stale()),
        own_loader("herdless LoadingCache", serving_stale()),
        try_get_with("moka", moka().time_to_live(TTL)),
    ];
    fill_and_let_expire(&contenders);
    for contender in contenders {
        measure(&contender, Health::Normal, Traffic::OneKey);
    }
    cannot("quick_cache", "has no expiry");
}

fn mass_expiry() {
    const JITTER: f64 = 0.3;
    heading(&format!(
        "3. Mass expiry: {CALLERS} keys stored together for {TTL:?}. Jitter is {JITTER} either way."
    ));
    let jittered = || herdless().ttl(TTL).jitter(JITTER);
    // Long enough for each key to expire once, and too short for twice.
    let lasting = TTL.mul_f64(1.05 + JITTER);
    let traffic = Traffic::Repeated { key: |n| n, pause: Duration::from_millis(20), lasting };
    for contender in [
        get_or_load("herdless", herdless().ttl(TTL)),
        get_or_load("herdless jitter", jittered()),
        own_loader(
            "herdless jitter, LoadingCache",
            jittered().stale_while_revalidate(STALE_WINDOW),
        ),
        try_get_with("moka", moka().time_to_live(TTL)),
        try_get_with("moka, jitter in an Expiry", moka().expire_after(JitteredTtl(TTL, JITTER))),
    ] {
        fill(&contender, CALLERS);
        measure(&contender, Health::Normal, traffic);
    }
    cannot("quick_cache", "has no expiry");
}

fn outage() {
    let (pause, lasting) = (Duration::from_millis(10), Duration::from_secs(1));
    heading(&format!(
        "4. An outage of {lasting:?} on an expired key: queries fail in {FAILURE_TIME:?}, \
         and threads retry after {pause:?}."
    ));
    let expiring = [
        get_or_load("herdless", herdless().ttl(TTL)),
        get_or_load("herdless stale_if_error", herdless().ttl(TTL).stale_if_error(STALE_WINDOW)),
        try_get_with("moka", moka().time_to_live(TTL)),
    ];
    fill_and_let_expire(&expiring);
    for contender in expiring.into_iter().chain([quick_cache("quick_cache, key absent", None)]) {
        measure(&contender, Health::Down, Traffic::Repeated { key: |_| 0, pause, lasting });
    }
}

fn hung_loader() {
    let patience = Duration::from_millis(200);
    heading(&format!(
        "5. A hung loader: the first query takes {HANG_TIME:?}. Lease and timeout are {patience:?}."
    ));
    for contender in [
        get_or_load("herdless lease", herdless().lease(patience)),
        try_get_with("moka", moka()),
        quick_cache("quick_cache", None),
        quick_cache("quick_cache, timeout then query", Some(patience)),
    ] {
        measure(&contender, Health::FirstQueryHangs, Traffic::OneKey);
    }
}

fn cold_start() {
    const KEYS_EACH: u64 = 4;
    const CAP: usize = 64;
    heading(&format!(
        "6. A cold start on {} keys. A cap of {CAP} spares the backend, and callers queue for it.",
        CALLERS * KEYS_EACH
    ));
    for contender in [
        get_or_load("herdless max_concurrent_loads", herdless().max_concurrent_loads(CAP)),
        try_get_with("moka", moka()),
        moka_with_semaphore("moka, semaphore in the loader", CAP),
        quick_cache("quick_cache", None),
    ] {
        measure(&contender, Health::Normal, Traffic::OwnKeys(KEYS_EACH));
    }
}

fn fill(contender: &Contender, keys: u64) {
    for key in 0..keys {
        (contender.get)(key).expect("the backend is up");
    }
}

fn fill_and_let_expire(contenders: &[Contender]) {
    contenders.iter().for_each(|contender| fill(contender, 1));
    thread::sleep(TTL.mul_f64(1.05));
}
