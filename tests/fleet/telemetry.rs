//! What operators see in `metrics` and `tracing`.

use std::collections::HashMap;
use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use herdless::Cache;
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::eventually;
use crate::replica::{Held, KEY, Replica, offer_at};
use crate::servers::Backend;

/// Each series by its name and its label's value.
#[derive(Default)]
struct Series(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Series {
    fn of(&self, key: &Key) -> Arc<AtomicU64> {
        let name = format!("{} {}", key.name(), key.labels().next().unwrap().value());
        self.0.lock().unwrap().entry(name).or_default().clone()
    }

    fn count(&self, name: &str) -> u64 {
        self.0.lock().unwrap()[&format!("herdless_fleet_{name}")].load(SeqCst)
    }

    fn level(&self, name: &str) -> f64 {
        f64::from_bits(self.count(name))
    }
}

struct LongestMillis(Arc<AtomicU64>);

impl HistogramFn for LongestMillis {
    fn record(&self, seconds: f64) {
        self.0.fetch_max((seconds * 1e3) as u64, SeqCst);
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.of(key))
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.of(key))
    }
    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(LongestMillis(self.of(key))))
    }
}

static LOG: Mutex<String> = Mutex::new(String::new());

struct Log;

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::INFO {
            let mut log = LOG.lock().unwrap();
            write!(log, "\n{}", event.metadata().level()).unwrap();
            event.record(&mut |_: &Field, value: &dyn Debug| write!(log, " {value:?}").unwrap());
        }
    }
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn each_event_reaches_the_recorder_and_the_subscriber() {
    // Global, because the fleet's own threads report too. Other tests have other labels.
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Log)).unwrap();
    let (series, backend) =
        (Series::default(), Backend::redis().delayed(Duration::from_millis(20)));
    let _recording = metrics::set_default_local_recorder(&series);
    let (fleet, server) = (backend.fleet(), format!("127.0.0.1:{}", backend.relays[0].port));
    let [here, there]: [Replica; 2] = [(); 2].map(|()| Cache::new(10));
    let other_type = Cache::<String, u8>::new(10);
    fleet.share(&here, "watched").and(fleet.share(&there, "watched")).unwrap();
    backend.fleet().share(&other_type, "watched").unwrap();

    assert_eq!([offer_at(&here, "a", "v"), offer_at(&there, "a", "mine")], ["v"; 2]);
    other_type.get_or_load("a", || Ok::<_, ()>(1)).unwrap();
    let held = Held::start(&here);
    there.invalidate_everywhere(KEY).unwrap();
    held.give("late");
    assert_eq!(series.level("subscribed watched"), 3.0);
    assert!(series.count(&format!("request_duration_seconds {server}")) >= 20);

    backend.relays[0].cut();
    ["b", "c", "d", "e"].iter().for_each(|key| _ = offer_at(&here, key, "own"));
    here.invalidate_everywhere(KEY).unwrap_err();
    let counts = ["hits", "leases", "unreadable", "lost_leases", "fallbacks"];
    assert_eq!(counts.map(|name| series.count(&format!("{name}_total watched"))), [1, 3, 1, 1, 4]);
    assert!(series.count(&format!("request_errors_total {server}")) >= 3);
    let levels = || {
        [&*format!("breaker_open {server}"), "unconfirmed watched", "subscribed watched"]
            .map(|name| series.level(name))
    };
    eventually("the gauges show the outage", || levels() == [1.0, 1.0, 0.0]);
    backend.relays[0].mend();
    eventually("they show its end", || levels() == [0.0, 0.0, 3.0]);

    for line in [
        "WARN shared value unreadable \"watched\" the codec failed".to_owned(),
        "WARN shared lease lost \"watched\"".to_owned(),
        "WARN loading without the shared store \"watched\"".to_owned(),
        "WARN invalidation not confirmed \"watched\"".to_owned(),
        "WARN not subscribed to notices \"watched\"".to_owned(),
        format!("WARN circuit breaker opened {server:?}"),
        format!("INFO circuit breaker closed {server:?}"),
    ] {
        eventually(&line, || LOG.lock().unwrap().contains(&line));
    }
}
