//! A rolling deploy: this code beside processes that run each release's.

pub mod peer;

use std::env;
use std::process::Command;
use std::thread;
use std::time::Duration;

use herdless::{LoadOptions, MockClock};

use crate::eventually;
use crate::peer::Peer;
use crate::replica::{Held, KEY, contend, item, join, offer, offer_at, offer_with, value_of};
use crate::servers::Backend;

const LONG: Duration = Duration::from_secs(600);

macro_rules! beside_release {
    ($release:ident: $($test:ident),+) => {
        mod $release {
            use crate::servers::Backend;
            on_backends!([redis, three_memcached, cluster]: $($test),+);
            $(fn $test(backend: Backend) { super::$test(&backend, stringify!($release)) })+
        }
    };
}

beside_release!(first:
    each_reads_what_the_other_stored,
    each_waits_for_the_others_load_and_lock,
    each_honours_the_others_invalidations
);
beside_release!(second:
    each_reads_what_the_other_stored,
    each_waits_for_the_others_load_and_lock,
    each_honours_the_others_invalidations,
    each_honours_the_others_tags_clears_and_writes
);

fn released(backend: &Backend, release: &str) -> Peer {
    let folder = env::var("HERDLESS_RELEASED_PEERS").expect(".ci/fleet builds the peers");
    Peer::start(Command::new(format!("{folder}/{release}_peer")).arg(&backend.url))
}

fn each_reads_what_the_other_stored(backend: &Backend, release: &str) {
    let (mut old, clock) = (released(backend, release), MockClock::new());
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

fn each_waits_for_the_others_load_and_lock(backend: &Backend, release: &str) {
    let (mut old, fleet) = (released(backend, release), backend.fleet());
    let new = join(&fleet, |cache| cache);
    assert_eq!(old.tell("load key ?"), "loading");
    let waiting = contend(&new, LoadOptions::new(), "mine");
    assert_eq!([old.tell("theirs"), value_of(waiting)], ["theirs"; 2]);

    new.invalidate_everywhere(KEY).unwrap();
    let (held, mut old) = (Held::start(&new), released(backend, release));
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

fn each_honours_the_others_invalidations(backend: &Backend, release: &str) {
    let (mut old, [new]) = (released(backend, release), backend.replicas());
    assert_eq!(old.tell("load key ?"), "loading");
    new.invalidate_everywhere(KEY).unwrap();
    assert_eq!([old.tell("late"), old.tell("get key")], ["late", "none"]);

    let held = Held::start(&new);
    assert_eq!(old.tell("invalidate key"), "Ok(())");
    held.give("late");
    assert_eq!((new.get(KEY), old.tell("load key next")), (None, "next".into()));

    new.insert_everywhere(KEY.into(), "written".to_owned()).unwrap();
    assert_eq!(released(backend, release).tell("load key mine"), "written");
    if backend.has_notices {
        eventually("the old one hears", || old.tell("load key mine") == "written");
        assert_eq!(offer(&new, "mine"), "written");
        old.tell("invalidate key");
        eventually("the new one hears", || new.get(KEY).is_none());
    }
}

fn each_honours_the_others_tags_clears_and_writes(backend: &Backend, release: &str) {
    let (mut old, [new]) = (released(backend, release), backend.replicas());
    let tagged = |value: &str| item(value).tag("released");
    // Each call is a new process's, which shows what the store holds and hears no earlier notice.
    let join = || join(&backend.fleet(), |cache| cache);
    let ours = |value: &str| offer_with(&join(), LoadOptions::new(), tagged(value)).unwrap().value;
    let theirs = |value: &str| {
        let mut old = released(backend, release);
        let answer = old.tell(&format!("load key {value}"));
        assert_eq!(old.tell("faults"), "0");
        answer
    };
    // Each side's change, on each side's value, at rest and while it loads.
    for (command, is_by_old) in
        [("tag released", true), ("tag", false), ("all", true), ("all", false)]
    {
        let change = |old: &mut Peer| match command {
            _ if is_by_old => assert_eq!(old.tell(command), "Ok(())"),
            "all" => new.invalidate_all_everywhere().unwrap(),
            _ => new.invalidate_tag_everywhere("released").unwrap(),
        };
        new.invalidate_everywhere(KEY).unwrap();
        assert_eq!([ours("1"), theirs("mine")], ["1"; 2]);
        change(&mut old);
        assert_eq!([theirs("2"), ours("mine")], ["2"; 2]);
        change(&mut old);
        assert_eq!([ours("3"), theirs("mine")], ["3"; 2]);
        change(&mut old);
        assert_eq!([ours("4"), theirs("mine")], ["4"; 2]);

        new.invalidate_everywhere(KEY).unwrap();
        let held = Held::start(&join());
        change(&mut old);
        held.end(Ok(tagged("late"))).unwrap();
        assert_eq!(ours("5"), "5");

        new.invalidate_everywhere(KEY).unwrap();
        let mut loader = released(backend, release);
        assert_eq!(loader.tell("load key ?"), "loading");
        change(&mut old);
        assert_eq!([loader.tell("late"), ours("6")], ["late", "6"]);
    }
    assert_eq!([old.tell("write key theirs"), ours("mine")], ["Ok(())", "theirs"]);
}
