//! The state machine, driven by hand.

use futures::FutureExt;
use herdless::{Claim, Item};

use crate::support::*;

#[test]
fn a_key_goes_from_lease_to_fresh_to_stale_to_waiting() {
    let (cache, clock) = mocked(|cache| serving_stale(cache).lease(secs(3600)));
    let first = lease(&cache, KEY);
    assert_eq!((first.key(), first.previous().is_none()), (&KEY, true));
    let waiting = waiter(&cache, KEY);
    assert!(first.publish(1));
    assert_eq!(waiting.wait(), Some(1));
    assert!(matches!(cache.claim(&KEY), Claim::Fresh(1)));

    clock.advance(TTL);
    let second = lease(&cache, KEY);
    assert_eq!(second.previous().map(|old| (*old.value(), old.age())), Some((1, TTL)));
    assert!(matches!(cache.claim(&KEY), Claim::Stale(1)));
    clock.advance(WINDOW);
    let waiting = waiter(&cache, KEY);
    assert_eq!(waiting.wait_async().now_or_never(), None);
    assert!(second.publish(2));
    assert_eq!(waiting.wait_async().now_or_never(), Some(Some(2)));
}

#[test]
fn exactly_one_racer_wins_a_claim_or_a_takeover() {
    let (cache, clock) = mocked(|cache| cache);
    let mut held = Vec::new();
    for _ in 0..2 {
        let claims = race(4, |_| (0..1_000).map(|key| cache.claim(&key)).collect::<Vec<_>>());
        let mut won = Vec::new();
        for claim in claims.iter().flatten() {
            if let Claim::Lease(lease) = claim {
                won.push(*lease.key());
            }
        }
        won.sort();
        assert!(won.into_iter().eq(0..1_000));
        held.push(claims);
        clock.advance(DEFAULT_LEASE);
    }
}

#[test]
fn a_lease_is_published_from_another_thread_with_its_own_ttl() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    let held = lease(&cache, KEY);
    assert!(std::thread::spawn(|| held.publish(Item::new(1).ttl(secs(1)))).join().unwrap());
    assert_eq!(cache.get(&KEY), Some(1));
    clock.advance(secs(1));
    assert_eq!(cache.get(&KEY), None);
}

#[test]
fn a_renewed_lease_stays_exclusive_until_it_is_lost() {
    let (cache, clock) = mocked(|cache| cache);
    let held = lease(&cache, KEY);
    for _ in 0..3 {
        clock.advance(DEFAULT_LEASE - NANO);
        waiter(&cache, KEY);
        assert!(held.renew());
    }
    clock.advance(DEFAULT_LEASE);
    let successor = lease(&cache, KEY);
    assert!(!held.renew() && successor.renew());
    cache.invalidate(&KEY);
    assert!(!successor.renew());
}

#[test]
fn a_lost_lease_cannot_end_its_heirs() {
    let (cache, clock) = mocked(|cache| cache);
    let dropped = lease(&cache, KEY);
    cache.invalidate(&KEY);
    let failing = lease(&cache, KEY);
    clock.advance(DEFAULT_LEASE);
    let (successor, waiting) = (lease(&cache, KEY), waiter(&cache, KEY));
    drop(dropped);
    failing.fail(Down);
    assert!(successor.publish(1));
    assert_eq!(waiting.wait(), Some(1));
}

#[test]
fn a_waiter_learns_the_error_and_sits_out_the_backoff() {
    let (cache, clock) = mocked(|cache| cache);
    let (held, waiting) = (lease(&cache, KEY), waiter(&cache, KEY));
    assert_eq!(waiting.error::<Down>(), None);
    held.fail(Down);
    assert_eq!((waiting.wait(), waiting.error()), (None, Some(Down.into())));
    assert_eq!(waiting.error::<String>(), None);

    lease(&cache, KEY).fail(Down);
    let pausing = waiter(&cache, KEY);
    assert_eq!((pausing.wait_async().now_or_never(), pausing.error()), (None, Some(Down.into())));
    clock.advance(millis(50));
    assert_eq!(pausing.wait(), None);
    assert!(lease(&cache, KEY).publish(1));
}

#[test]
fn a_waiter_is_released_when_the_lease_is_dropped_or_runs_out() {
    let (cache, clock) = mocked(|cache| cache);
    let (held, waiting) = (lease(&cache, KEY), waiter(&cache, KEY));
    drop(held);
    assert_eq!(waiting.wait(), None);
    let (_hung, waiting) = (lease(&cache, KEY), waiter(&cache, KEY));
    clock.advance(DEFAULT_LEASE);
    assert_eq!(waiting.wait(), None);
}

#[test]
fn a_lease_and_its_waiter_outlive_the_cache() {
    let (cache, _) = mocked(|cache| cache);
    let (held, waiting) = (lease(&cache, KEY), waiter(&cache, KEY));
    drop(cache);
    assert!(!held.renew() && !held.publish(1));
    assert_eq!(waiting.wait(), Some(1));
}
