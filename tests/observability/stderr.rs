//! A failed background refresh that nothing else reports is told on standard error.

use std::future::pending;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use futures::FutureExt;
use herdless::{Cache, Item, Loader, LoadingCache, MockClock, Task};

const SECOND: Duration = Duration::from_secs(1);
const IN_CHILD: &str = "HERDLESS_TEST_CHILD";

const FAILS: u32 = 1;
const PANICS: u32 = 2;
const HANGS: u32 = 3;

/// Runs the current test again in a process of its own, where it runs `scenario`, and
/// compares the first sentences of the cache's lines.
fn assert_prints(expected: &[&str], scenario: impl FnOnce()) {
    if env::var_os(IN_CHILD).is_some() {
        return scenario();
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(IN_CHILD, "1")
        .output()
        .unwrap();
    let [stdout, stderr] = [child.stdout, child.stderr].map(|out| String::from_utf8(out).unwrap());
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
    let lines = stderr.lines().filter_map(|line| line.strip_prefix("herdless: "));
    let sentences: Vec<_> = lines.map(|line| line.split_once(". ").unwrap().0).collect();
    assert_eq!(sentences, expected);
}

type UserLoader = Loader<u32, u32, ()>;

/// A cache whose loads never succeed, and are run by hand.
struct Outage {
    users: LoadingCache<u32, u32, ()>,
    tasks: mpsc::Receiver<Task>,
    clock: MockClock,
}

impl Outage {
    fn new(adjust: impl FnOnce(UserLoader) -> UserLoader) -> Self {
        let (clock, (sender, tasks)) = (MockClock::new(), mpsc::channel());
        let load = async |key, _| match key {
            PANICS => panic!("the loader's own panic"),
            HANGS => pending::<Result<Item<u32>, ()>>().await,
            _ => Err(()),
        };
        let loader = Loader::spawned(move |task| sender.send(task).unwrap(), load).timeout(SECOND);
        let builder = Cache::builder(10).name("users").clock(clock.clone()).ttl(SECOND);
        let builder = builder.stale_while_revalidate(600 * SECOND).stale_if_error(6000 * SECOND);
        Self { users: builder.build_loading(adjust(loader)).unwrap(), tasks, clock }
    }

    fn run_load(&self) {
        let mut task = self.tasks.try_recv().unwrap();
        if (&mut task).now_or_never().is_none() {
            self.clock.advance(2 * SECOND);
        }
    }

    /// Reads the key when its value is `age` old, and gets that value.
    fn read_stale(&self, key: u32, age: Duration) {
        self.users.cache().insert(key, 7);
        self.clock.advance(age);
        let mut read = Box::pin(self.users.get_async(&key));
        let at_once = read.as_mut().now_or_never();
        self.run_load();
        assert_eq!(at_once.or_else(|| read.now_or_never()), Some(Ok(7)));
    }
}

#[test]
fn each_kind_of_failure_is_told_at_most_once_a_minute() {
    let expected = [
        r#"a background refresh of cache "users" failed (failures so far: 1)"#,
        r#"a background refresh of cache "users" panicked (failures so far: 3)"#,
        r#"a background refresh of cache "users" timed out (failures so far: 4)"#,
    ];
    assert_prints(&expected, || {
        let outage = Outage::new(|loader| loader);
        for (key, seconds) in [(FAILS, 2), (FAILS, 59), (PANICS, 2), (HANGS, 60)] {
            outage.read_stale(key, seconds * SECOND);
        }
    });
}

#[test]
fn a_failure_that_no_caller_gets_is_told() {
    let first = r#"a background refresh of cache "users" failed (failures so far: 1)"#;
    assert_prints(&[first; 2], || {
        // Past the revalidation window, so the caller waits and then takes the old value.
        Outage::new(|loader| loader).read_stale(FAILS, 1000 * SECOND);

        let unawaited = Outage::new(|loader| loader);
        unawaited.users.refresh(&FAILS);
        unawaited.run_load();
    });
}

#[test]
fn a_failure_that_its_caller_gets_is_not_told() {
    assert_prints(&[], || {
        let cold = Outage::new(|loader| loader);
        let mut read = Box::pin(cold.users.get_async(&FAILS));
        assert_eq!(read.as_mut().now_or_never(), None);
        cold.run_load();
        assert!(read.now_or_never().unwrap().is_err());
    });
}

#[test]
fn a_failure_handler_takes_the_place_of_the_line() {
    assert_prints(&[], || {
        let (sender, keys) = mpsc::channel();
        Outage::new(|loader| loader.on_failure(move |key, _| sender.send(*key).unwrap()))
            .read_stale(FAILS, 2 * SECOND);
        assert_eq!(keys.try_recv(), Ok(FAILS));
    });
}

#[cfg(feature = "tracing")]
#[test]
fn a_subscriber_takes_the_place_of_the_line() {
    assert_prints(&[], || {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
        Outage::new(|loader| loader).read_stale(FAILS, 2 * SECOND);
    });
}
