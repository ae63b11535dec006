//! The named lock.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use herdless::remote::ErrorKind;

use crate::PATIENCE;
use crate::servers::Backend;

const LONG: Duration = Duration::from_secs(600);
const ONCE: Duration = Duration::ZERO;

on_backends!([memory, redis, memcached]:
    a_lock_has_one_holder_until_it_is_released_or_dropped,
    a_lock_times_out_and_its_old_holder_cannot_touch_the_next,
    contenders_take_turns,
);

fn a_lock_has_one_holder_until_it_is_released_or_dropped(backend: Backend) {
    let (here, there) = (backend.fleet(), backend.fleet());
    let name = "nightly report\r\né".repeat(40);
    let lock = here.lock(&name, LONG, ONCE).unwrap().unwrap();
    assert!(there.lock(&name, LONG, Duration::from_millis(30)).unwrap().is_none());
    assert!(there.lock(&format!("{name}2"), LONG, ONCE).unwrap().is_some());
    assert!(lock.renew().unwrap() && lock.release().unwrap());

    drop(block_on(there.lock_async(&name, LONG, ONCE)).unwrap().unwrap());
    assert!(here.lock(&name, LONG, PATIENCE).unwrap().is_some());
    assert_eq!(here.lock(&name, ONCE, ONCE).unwrap_err().kind(), ErrorKind::Config);
}

fn a_lock_times_out_and_its_old_holder_cannot_touch_the_next(backend: Backend) {
    let fleet = backend.fleet();
    let old = fleet.lock("job", Duration::from_millis(50), ONCE).unwrap().unwrap();
    let new = fleet.lock("job", LONG, PATIENCE).unwrap().unwrap();
    assert!(!old.renew().unwrap() && !old.release().unwrap());
    assert!(new.release().unwrap());
}

fn contenders_take_turns(backend: Backend) {
    let count = AtomicU32::new(0);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let fleet = backend.fleet();
                for _ in 0..10 {
                    let lock = fleet.lock("count", LONG, Duration::MAX).unwrap().unwrap();
                    let seen = count.load(Ordering::SeqCst);
                    assert!(lock.renew().unwrap());
                    count.store(seen + 1, Ordering::SeqCst);
                    assert!(lock.release().unwrap());
                }
            });
        }
    });
    assert_eq!(count.into_inner(), 40);
}
