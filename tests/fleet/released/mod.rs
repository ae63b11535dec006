//! A rolling deploy: this code beside a process that runs the first release's.

use std::env;
use std::process::Command;
use std::thread;
use std::time::Duration;

use herdless::{LoadOptions, MockClock};

use crate::eventually;
use crate::peer::Peer;
use crate::replica::{Held, KEY, contend, join, offer, offer_at, value_of};
use crate::servers::Backend;

const LONG: Duration = Duration::from_secs(600);

on_backends!([redis, three_memcached, cluster]:
    each_reads_what_the_other_stored,
    each_waits_for_the_others_load_and_lock,
    each_honours_the_others_invalidations,
);

fn released(backend: &Backend) -> Peer {
    let program = env::var("HERDLESS_RELEASED_PEER").expect(".ci/fleet builds the peer");
    Peer::start(Command::new(program).arg(&backend.url))
}

fn each_reads_what_the_other_stored(backend: Backend) {
    let (mut old, clock) = (released(&backend), MockClock::new());
    let new =
        join(&backend.fleet_with(|it| it.local_ttl(Duration::MAX)), |it| it.clock(clock.clone()));
    // Enough keys to show that both place them on the same servers.
    for key in 0..40 {
        assert_eq!(old.tell(&format!("load old{key} é{key}")), format!("é{key}"));
        assert_eq!(offer_at(&new, &format!("old{key}"), "mine"), format!("é{key}"));
        offer_at(&new, &format!("new{key}"), "theirs");
        assert_eq!(old.tell(&format!("load new{key} mine")), "theirs");
    }
    assert_eq!(old.tell("faults"), "0");

    // The old release's deadlines and tags came too.
    clock.advance(LONG / 2);
    assert!(new.get("old0").is_some());
    clock.advance(LONG / 2);
    assert_eq!((new.get("old0"), offer_at(&new, "old0", "mine")), (None, "é0".into()));
    new.invalidate_tag_everywhere("released").unwrap();
    let [later] = backend.replicas();
    assert_eq!(
        [new.get("old0"), Some(offer_at(&later, "old0", "mine"))],
        [None, Some("mine".into())]
    );
}

fn each_waits_for_the_others_load_and_lock(backend: Backend) {
    let (mut old, fleet) = (released(&backend), backend.fleet());
    let new = join(&fleet, |cache| cache);
    assert_eq!(old.tell("load key ?"), "loading");
    let waiting = contend(&new, LoadOptions::new(), "mine");
    assert_eq!([old.tell("theirs"), value_of(waiting)], ["theirs"; 2]);

    new.invalidate_everywhere(KEY).unwrap();
    let (held, mut old) = (Held::start(&new), released(&backend));
    assert_eq!(old.tell("lock theirs"), "1");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| old.tell("load key mine"));
        thread::sleep(Duration::from_millis(300));
        held.give("ours");
        assert_eq!(waiting.join().unwrap(), "ours");
    });
    assert_eq!(old.tell("faults"), "0", "a placeholder is no unreadable value");

    assert!(fleet.lock("theirs", LONG, Duration::ZERO).unwrap().is_none());
    let _ours = fleet.lock("ours", LONG, Duration::ZERO).unwrap().unwrap();
    assert_eq!(old.tell("lock ours"), "1");
}

fn each_honours_the_others_invalidations(backend: Backend) {
    let (mut old, [new]) = (released(&backend), backend.replicas());
    assert_eq!(old.tell("load key ?"), "loading");
    new.invalidate_everywhere(KEY).unwrap();
    assert_eq!([old.tell("late"), old.tell("get key")], ["late", "none"]);

    let held = Held::start(&new);
    assert_eq!(old.tell("invalidate key"), "Ok(())");
    held.give("late");
    assert_eq!((new.get(KEY), old.tell("load key next")), (None, "next".into()));

    new.insert_everywhere(KEY.into(), "written".to_owned()).unwrap();
    assert_eq!(released(&backend).tell("load key mine"), "written");
    if backend.has_notices {
        eventually("the old one hears", || old.tell("load key mine") == "written");
        assert_eq!(offer(&new, "mine"), "written");
        old.tell("invalidate key");
        eventually("the new one hears", || new.get(KEY).is_none());
    }
}
