//! What the `tracing` feature tells a subscriber.
//!
//! Records are compared whole, so a key, value or error in one would fail its test.

#![cfg(feature = "tracing")]

use std::fmt::{Debug, Write};
use std::future::pending;
use std::panic::catch_unwind;
use std::sync::{Mutex, Once, mpsc};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use herdless::{Builder, Cache, Claim, Item, LoadError, LoadOptions, Loader, MockClock, Task};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber, info, info_span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Scope};

const SECOND: Duration = Duration::from_secs(1);

/// One subscriber for all tests, which tell their records apart by the thread.
struct Recorder;

static RECORDS: Mutex<Vec<(thread::ThreadId, String)>> = Mutex::new(Vec::new());

fn record(line: String) {
    RECORDS.lock().unwrap().push((thread::current().id(), line));
}

/// What this thread has recorded since the last call.
fn records() -> Vec<String> {
    let mut all = RECORDS.lock().unwrap();
    all.extract_if(.., |(by, _)| *by == thread::current().id()).map(|(_, line)| line).collect()
}

fn path<S: for<'a> LookupSpan<'a>>(scope: Option<Scope<'_, S>>) -> String {
    let spans = scope.into_iter().flat_map(Scope::from_root);
    spans.map(|span| span.name()).collect::<Vec<_>>().join("/")
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if span.metadata().target() == "herdless" {
            let mut line =
                format!("{} span {}", span.metadata().level(), path(context.span_scope(id)));
            span.record(&mut |field: &Field, value: &dyn Debug| append(&mut line, field, value));
            record(line);
        }
    }

    fn on_follows_from(&self, _: &Id, cause: &Id, context: Context<'_, S>) {
        record(format!("follows from {}", path(context.span_scope(cause))));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line =
            format!("{} [{}]", event.metadata().level(), path(context.event_scope(event)));
        event.record(&mut |field: &Field, value: &dyn Debug| append(&mut line, field, value));
        record(line);
    }
}

fn append(line: &mut String, field: &Field, value: &dyn Debug) {
    match field.name() {
        "message" => write!(line, " {value:?}").unwrap(),
        name => write!(line, " {name}={}", format!("{value:?}").trim_matches('"')).unwrap(),
    }
}

fn builder(clock: &MockClock) -> Builder<u32, u32> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let subscriber = tracing_subscriber::registry().with(Recorder);
        tracing::subscriber::set_global_default(subscriber).unwrap();
    });
    let builder = Cache::builder(10).name("users").clock(clock.clone());
    builder.ttl(SECOND).stale_while_revalidate(60 * SECOND).lease(SECOND)
}

/// A spawner whose tasks the test runs by hand.
fn spawner() -> (impl Fn(Task) + Send + Sync, mpsc::Receiver<Task>) {
    let (sender, tasks) = mpsc::channel();
    (move |task| sender.send(task).unwrap(), tasks)
}

fn query() -> Result<u32, &'static str> {
    info!("query");
    Ok(7)
}

#[test]
fn a_load_has_a_span_and_a_hit_has_nothing() {
    let cache = builder(&MockClock::new()).build().unwrap();
    let _request = info_span!("request").entered();
    assert_eq!(cache.get_or_load(&1, query), Ok(7));
    assert_eq!(
        records(),
        ["DEBUG span request/load cache=users keys=1", "INFO [request/load] query"]
    );
    assert_eq!((cache.get_or_load(&1, query), cache.get(&1)), (Ok(7), Some(7)));
    assert_eq!(records(), [""; 0]);
}

#[test]
fn an_async_load_is_in_its_span_only_while_it_is_polled() {
    let cache = builder(&MockClock::new()).build().unwrap();
    let (go, gate) = futures::channel::oneshot::channel();
    let mut call = Box::pin(cache.get_or_load_async(&1, || gate.map(|_| query())));
    assert_eq!(call.as_mut().now_or_never(), None);
    info!("another task");
    go.send(()).unwrap();
    assert_eq!(call.now_or_never(), Some(Ok(7)));
    assert_eq!(
        records(),
        ["DEBUG span load cache=users keys=1", "INFO [] another task", "INFO [load] query"]
    );
}

#[test]
fn a_bulk_load_has_one_span() {
    let cache = builder(&MockClock::new()).build().unwrap();
    cache.insert(1, 1);
    cache.get_or_load_many(&[1, 2, 3], |_| query().map(|value| [(2, value)]));
    assert_eq!(records(), ["DEBUG span load cache=users keys=2", "INFO [load] query"]);
}

#[test]
fn a_failure_warns_only_if_a_stale_value_may_hide_it() {
    let clock = MockClock::new();
    let cache = builder(&clock).build().unwrap();
    assert!(cache.get_or_load(&1, || Err("secret")).is_err());
    assert_eq!(records()[1..], ["DEBUG [load] load failed cache=users cause=error"]);
    assert!(catch_unwind(|| cache.get_or_load::<_, ()>(&2, || panic!("secret"))).is_err());
    assert_eq!(records()[1..], ["DEBUG [load] load failed cache=users cause=panic"]);

    cache.insert(3, 3);
    clock.advance(2 * SECOND);
    assert_eq!(cache.get_or_load(&3, || Err("secret")), Ok(3));
    assert_eq!(records()[1..], ["WARN [load] refresh failed cache=users cause=error"]);
}

#[test]
fn a_background_refresh_follows_from_its_caller_and_warns() {
    let (clock, (spawn, tasks)) = (MockClock::new(), spawner());
    let loader = Loader::spawned(spawn, |_, _| async { Err::<Item<u32>, _>("secret") });
    let users = builder(&clock).build_loading(loader).unwrap();
    users.cache().insert(1, 1);
    clock.advance(2 * SECOND);
    assert_eq!(info_span!("request").in_scope(|| users.get(&1)), Ok(1));
    assert_eq!(tasks.try_recv().unwrap().now_or_never(), Some(()));
    assert_eq!(
        records(),
        [
            "DEBUG span load cache=users keys=1",
            "follows from request",
            "WARN [load] refresh failed cache=users cause=error",
        ]
    );
}

#[test]
fn an_awaited_background_load_is_its_callers_child_and_warns_of_its_timeout() {
    let (clock, (spawn, tasks)) = (MockClock::new(), spawner());
    let loader = Loader::spawned(spawn, |_, _| {
        info!("query");
        pending::<Result<Item<u32>, ()>>()
    });
    let users = builder(&clock).build_loading(loader.timeout(SECOND)).unwrap();
    assert_eq!(info_span!("request").in_scope(|| users.get_async(&1).now_or_never()), None);
    let mut task = tasks.try_recv().unwrap();
    assert_eq!((&mut task).now_or_never(), None);
    clock.advance(2 * SECOND);
    assert_eq!(
        records(),
        [
            "DEBUG span request/load cache=users keys=1",
            "INFO [request/load] query",
            "WARN [request/load] load failed cache=users cause=timeout",
        ]
    );
}

#[test]
fn a_timeout_a_takeover_and_a_superseded_result_are_events() {
    let clock = MockClock::new();
    let cache = builder(&clock).build().unwrap();
    let Claim::Lease(hung) = cache.claim(&1) else { panic!() };
    let hurried = LoadOptions::new().timeout(Duration::ZERO);
    assert_eq!(cache.get_or_load_with(&1, hurried, |_| Err(())), Err(LoadError::Timeout));
    clock.advance(2 * SECOND);
    let Claim::Lease(taker) = cache.claim(&1) else { panic!() };
    assert!(taker.publish(2));
    assert!(!hung.publish(1));
    assert_eq!(
        records(),
        [
            "DEBUG [] call timed out cache=users",
            "WARN [] lease taken over cache=users in_a_row=1",
            "DEBUG [] result fenced cache=users",
        ]
    );
}

#[test]
fn an_outage_and_its_end_are_events() {
    let clock = MockClock::new();
    let cache = builder(&clock).build().unwrap();
    (0..8).for_each(|key| cache.insert(key, key));
    clock.advance(SECOND);
    for key in 0..8 {
        assert_eq!(cache.get_or_load(&key, || Err(())), Ok(key));
        clock.advance(SECOND / 10);
    }
    assert_eq!(cache.get_or_load(&9, query), Ok(7));
    let verdicts = Vec::from_iter(records().into_iter().filter(|line| line.contains("backend")));
    assert_eq!(
        verdicts,
        ["WARN [] backend down cache=users", "INFO [] backend healthy cache=users"]
    );
}

#[test]
fn a_full_queue_is_an_event() {
    let cache =
        builder(&MockClock::new()).max_concurrent_loads(1).max_queued_loads(0).build().unwrap();
    let mut holder = Box::pin(cache.get_or_load_async(&1, pending::<Result<u32, ()>>));
    assert_eq!(holder.as_mut().now_or_never(), None);
    assert_eq!(cache.get_or_load(&2, query), Err(LoadError::Overloaded));
    assert_eq!(records()[1..], ["DEBUG [] load queue full cache=users"]);
}

#[test]
fn a_background_load_stays_in_its_callers_span_where_a_filter_hides_its_own() {
    let (clock, (spawn, tasks)) = (MockClock::new(), spawner());
    let loader = Loader::spawned(spawn, |_, _| async { query().map(Item::new) });
    let users = builder(&clock).build_loading(loader).unwrap();
    users.cache().insert(1, 1);
    clock.advance(2 * SECOND);
    let subscriber = tracing_subscriber::registry().with(Recorder).with(LevelFilter::INFO);
    let _filtered = tracing::subscriber::set_default(subscriber);
    assert_eq!(info_span!("stale").in_scope(|| users.get(&1)), Ok(1));
    assert_eq!(info_span!("cold").in_scope(|| users.get_async(&2).now_or_never()), None);
    tasks.try_iter().for_each(|task| assert_eq!(task.now_or_never(), Some(())));
    assert_eq!(records(), ["INFO [stale] query", "INFO [cold] query"]);
}

#[test]
fn an_abandoned_load_is_an_event_and_a_dropped_one_warns() {
    let loader = Loader::spawned(drop, |_, _| async { query().map(Item::new) });
    let users = builder(&MockClock::new()).build_loading(loader).unwrap();
    let call = users.cache().get_or_load_async(&1, pending::<Result<u32, ()>>);
    assert_eq!(call.now_or_never(), None);
    assert_eq!(records()[1..], ["DEBUG [load] load abandoned cache=users"]);
    assert_eq!(users.get(&2), Err(LoadError::ShutDown));
    assert_eq!(records()[1..], ["WARN [load] background load dropped cache=users"]);
}

#[test]
fn a_subscriber_that_panics_as_a_load_begins_strands_no_lease() {
    struct Panicking;
    impl<S: Subscriber> Layer<S> for Panicking {
        fn on_new_span(&self, _: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let cache = builder(&MockClock::new()).max_concurrent_loads(1).build().unwrap();
    let load = || cache.get_or_load_async(&7, || async { Ok::<_, ()>(1) }).now_or_never();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Panicking), || {
        assert!(catch_unwind(|| cache.get_or_load(&7, || Ok::<_, ()>(1))).is_err());
    });
    assert_eq!((load(), cache.stats().loads_in_flight), (Some(Ok(1)), 0));
}
