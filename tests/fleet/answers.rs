//! Private answers, remembered absences, `max_age` and `keep_as_previous` in a fleet.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use herdless::{Item, LoadError, LoadOptions, MockClock};

use crate::eventually;
use crate::replica::{Held, KEY, Replica, contend, item, offer, offer_with, value_of};
use crate::servers::Backend;

const PLAIN: LoadOptions = LoadOptions::new();
const HOUR: Duration = Duration::from_hours(1);

on_backends!([memory, redis, memcached]:
    a_private_answer_never_reaches_the_store,
    an_absence_ends_as_a_copy_does,
);
on_backends!([memory]:
    private_loads_wait_for_no_other_process,
    max_age_holds_for_a_shared_value_that_another_call_takes,
    a_copy_is_kept_as_previous_until_it_is_invalidated,
);

fn a_private_answer_never_reaches_the_store(backend: Backend) {
    let [ann, bob, writer, later] = backend.replicas();
    let (held, waiting) = (Held::start(&ann), contend(&bob, PLAIN, "Bob's"));
    assert_eq!(held.end(Ok(item("Ann's").private())).unwrap().value, "Ann's");
    assert_eq!(value_of(waiting), "Bob's");

    writer.insert_everywhere(KEY.into(), item("secret").private()).unwrap();
    assert_eq!((writer.get(KEY), offer(&later, "mine")), (None, "mine".into()));
}

fn private_loads_wait_for_no_other_process(backend: Backend) {
    let replicas = backend.replicas::<2>();
    replicas.iter().for_each(|it| _ = offer_with(it, PLAIN, item("first").private()).unwrap());
    let loads = [&replicas[0], &replicas[1], &replicas[0]].map(Held::start);
    let [new] = backend.replicas();
    assert_eq!(offer(&new, "mine"), "mine");
    loads.into_iter().for_each(|held| _ = held.end(Ok(item("own").private())).unwrap());
    assert!(replicas.iter().chain([&new]).all(|it| it.fleet_stats().contended == 0));
}

fn an_absence_ends_as_a_copy_does(backend: Backend) {
    let absent = || Item::absent().ttl(HOUR);
    let ways: [&dyn Fn(&Replica); 2] = [
        &|cache| assert_eq!(offer_with(cache, PLAIN, absent()), Err(LoadError::NotFound)),
        &|cache| cache.insert_everywhere(KEY.into(), absent()).unwrap(),
    ];
    for remember in ways {
        let clock = MockClock::new();
        let [here, writer] = backend.replicas_with(|cache| cache.clock(clock.clone()));
        here.invalidate_everywhere(KEY).unwrap();
        remember(&here);
        assert_eq!(offer_with(&here, PLAIN, item("mine")), Err(LoadError::NotFound));
        writer.insert_everywhere(KEY.into(), "made".to_owned()).unwrap();
        if !backend.has_notices {
            clock.advance(Duration::from_secs(10));
        }
        let read = || offer_with(&here, PLAIN, item("mine")).map(|served| served.value);
        eventually("it has ended", || read() == Ok("made".into()));

        // One with no TTL is not remembered.
        here.insert_everywhere(KEY.into(), Item::absent()).unwrap();
        assert_eq!(read(), Ok("mine".into()));
    }
}

fn max_age_holds_for_a_shared_value_that_another_call_takes(backend: Backend) {
    let ([here, alone], age) = (backend.replicas(), Duration::from_millis(50));
    let [busy] = backend.replicas();
    // The first call waits for another process, whose answer is old by the time that it is read.
    let held = Held::start(&here);
    let first = contend(&busy, PLAIN, "first");
    let (began, has_begun) = mpsc::channel();
    thread::scope(|scope| {
        let strict = scope.spawn(|| {
            began.send(()).unwrap();
            offer_with(&busy, PLAIN.max_age(Duration::ZERO), item("strict")).unwrap()
        });
        has_begun.recv().unwrap();
        thread::sleep(age * 6);
        held.give("old");
        let strict = strict.join().unwrap();
        assert_eq!(strict.age, Duration::ZERO, "{}", strict.value);
    });
    value_of(first);

    here.insert_everywhere(KEY.into(), "old".to_owned()).unwrap();
    thread::sleep(age * 2);
    assert_eq!(offer_with(&alone, PLAIN.max_age(HOUR), item("new")).unwrap().value, "old");
    assert_eq!(offer_with(&alone, PLAIN.max_age(age), item("new")).unwrap().value, "new");
}

fn a_copy_is_kept_as_previous_until_it_is_invalidated(backend: Backend) {
    let clock = MockClock::new();
    let [here, there] = backend.replicas_with(|it| it.clock(clock.clone()).keep_as_previous(HOUR));
    let previous = |cache: &Replica| {
        let load = |old: Option<herdless::Previous<String>>| {
            Ok::<_, ()>(item(&old.map_or("none".into(), |old| format!("{} again", old.value()))))
        };
        cache.get_or_load_with(KEY, PLAIN, load).unwrap().value
    };
    assert_eq!([offer(&here, "old"), offer(&there, "mine")], ["old"; 2]);
    here.invalidate_everywhere(KEY).unwrap();
    clock.advance(HOUR / 2);
    assert_eq!((there.get(KEY), previous(&there)), (None, "old again".into()));
    there.invalidate_everywhere(KEY).unwrap();
    assert_eq!(previous(&there), "none");
}
