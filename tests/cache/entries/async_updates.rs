//! An update that awaits.

use std::future::{pending, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::Poll;

use futures::channel::oneshot;
use futures::executor::block_on;
use herdless::{Cache, Item, LoadOptions, Update, UpdateError};

use crate::support::*;

type Updated = Result<Option<u32>, UpdateError>;

/// An update of `KEY` that has begun or queued, and the sender of its answer.
fn held(cache: &Numbers) -> (Started<'_, Updated>, oneshot::Sender<Update<u32>>) {
    let (answer, update) = oneshot::channel();
    (started(cache.entry(KEY).update_async(|_| async { update.await.unwrap() })), answer)
}

fn append(cache: &Numbers, key: u32, digit: u32) -> impl Future<Output = Updated> {
    cache.entry(key).update_async(move |old| ready(Update::Set(old.unwrap_or(0) * 10 + digit)))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn racing_updates_each_run_once_and_alone() {
    let cache = Cache::builder(10).lease(secs(3_600)).wait_timeout(secs(3_600)).build().unwrap();
    let [calls, inside] = [(); 2].map(|()| Arc::new(AtomicU32::new(0)));
    let tasks = (0..500).map(|_| {
        let (cache, calls, inside): (Numbers, _, _) =
            (cache.clone(), calls.clone(), inside.clone());
        tokio::spawn(async move {
            let increment = |count: Option<u32>| async move {
                calls.fetch_add(1, SeqCst);
                assert_eq!(inside.fetch_add(1, SeqCst), 0);
                tokio::task::yield_now().await;
                inside.fetch_sub(1, SeqCst);
                Update::Set(count.unwrap_or(0) + 1)
            };
            cache.entry(KEY).update_async(increment).await.unwrap();
        })
    });
    futures::future::try_join_all(tasks).await.unwrap();
    assert_eq!((cache.get(&KEY), calls.load(SeqCst), cache.stats().loads), (Some(500), 500, 0));
}

#[test]
fn updates_run_in_order_and_hold_up_neither_reads_nor_other_keys() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert(KEY, 9);
    let (mut first, answer) = held(&cache);
    let [mut second, cancelled, mut third] = [2, 0, 3].map(|n| started(append(&cache, KEY, n)));
    assert_eq!((cache.get(&KEY), cache.get_or_load(&KEY, || ok(0))), (Some(9), Ok(9)));
    assert_eq!(block_on(append(&cache, 0, 5)), Ok(Some(5)));
    drop(cancelled);
    answer.send(Update::Set(1)).unwrap();
    assert_eq!(poll(&mut first), Poll::Ready(Ok(Some(1))));
    assert!(poll(&mut third).is_pending());
    assert_eq!(poll(&mut second), Poll::Ready(Ok(Some(12))));
    assert_eq!(poll(&mut third), Poll::Ready(Ok(Some(123))));
}

#[test]
fn a_cancelled_or_panicking_update_changes_nothing_and_lets_the_next_run() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    let (cancelled, _answer) = held(&cache);
    let mut next = started(append(&cache, KEY, 1));
    drop(cancelled);
    assert_eq!(poll(&mut next), Poll::Ready(Ok(Some(1))));

    clock.advance(TTL - NANO);
    let panics = cache.entry(KEY).update_async(|_| async { panic_quietly() });
    assert!(catch_unwind(AssertUnwindSafe(|| block_on(panics))).is_err());
    assert_eq!(block_on(cache.entry(KEY).update_async(|_| ready(Update::Keep))), Ok(Some(1)));
    clock.advance(NANO);
    assert_eq!(block_on(append(&cache, KEY, 2)), Ok(Some(2)));
}

#[test]
fn every_write_supersedes_a_running_update_but_not_its_turn() {
    let writes: [(fn(&Numbers), _); 4] = [
        (|cache| cache.insert(KEY, 5), 52),
        (|cache| _ = cache.update(KEY, |_| Update::Set(5)), 52),
        (|cache| _ = cache.invalidate(&KEY), 2),
        (|cache| cache.invalidate_all(), 2),
    ];
    for (write, afterwards) in writes {
        for (is_present, update) in
            [(true, Update::Set(1)), (false, Update::Set(1)), (true, Update::Remove)]
        {
            let (cache, _) = mocked(|cache| cache);
            is_present.then(|| cache.insert(KEY, 9));
            let (mut overtaken, answer) = held(&cache);
            write(&cache);
            let mut next = started(append(&cache, KEY, 2));
            answer.send(update).unwrap();
            assert_eq!(poll(&mut overtaken), Poll::Ready(Err(UpdateError::Superseded)));
            assert_eq!(poll(&mut next), Poll::Ready(Ok(Some(afterwards))));
        }
    }
}

#[test]
fn an_item_whose_tag_was_invalidated_meanwhile_is_not_stored() {
    for (tag, result) in [("red", Err(UpdateError::Superseded)), ("blue", Ok(Some(1)))] {
        let (cache, _) = mocked(|cache| cache);
        let (mut update, answer) = held(&cache);
        cache.invalidate_tag(tag);
        answer.send(Update::SetItem(Item::new(1).tag("red"))).unwrap();
        assert_eq!(
            (poll(&mut update), cache.get(&KEY)),
            (Poll::Ready(result), result.ok().flatten())
        );
    }
}

#[test]
fn updates_and_loads_wait_for_each_other() {
    let (cache, _) = mocked(|cache| cache);
    let load = lease(&cache, KEY);
    let mut update = started(append(&cache, KEY, 2));
    assert!(load.publish(1));
    assert_eq!(poll(&mut update), Poll::Ready(Ok(Some(12))));

    for (update, loaded) in [(Update::Set(3), 3), (Update::Keep, 4), (Update::Remove, 4)] {
        cache.invalidate(&KEY);
        let (mut running, answer) = held(&cache);
        let mut load = started(cache.get_or_load_async(&KEY, || ready(ok(4))));
        answer.send(update).unwrap();
        assert!(matches!(poll(&mut running), Poll::Ready(Ok(_))));
        assert_eq!(poll(&mut load), Poll::Ready(Ok(loaded)));
    }
}

#[test]
fn a_hung_update_or_load_holds_the_other_up_for_one_lease() {
    let (cache, clock) = mocked(|cache| cache.lease(secs(5)));
    let (mut hung, answer) = held(&cache);
    let mut load = started(cache.get_or_load_async(&KEY, || ready(ok(4))));
    clock.advance(secs(5));
    assert_eq!(poll(&mut load), Poll::Ready(Ok(4)));
    answer.send(Update::Set(1)).unwrap();
    assert_eq!(poll(&mut hung), Poll::Ready(Err(UpdateError::Superseded)));

    let hung = lease(&cache, 0);
    let mut update = started(append(&cache, 0, 2));
    clock.advance(secs(5));
    assert_eq!((poll(&mut update), hung.publish(1)), (Poll::Ready(Ok(Some(2))), false));
}

#[test]
fn an_update_whose_turn_does_not_come_times_out_without_running() {
    let (cache, clock) = mocked(|cache| cache.lease(secs(3_600)));
    let _updating = started(cache.entry(KEY).update_async(|_| pending()));
    let _loading = lease(&cache, 0);
    for key in [KEY, 0] {
        let entry = cache.entry(key).options(LoadOptions::new().timeout(secs(1)));
        let mut late = started(entry.update_async(|_| async { panic!("it must not run") }));
        clock.advance(secs(1));
        assert_eq!(poll(&mut late), Poll::Ready(Err(UpdateError::Timeout)));
    }
}

#[test]
fn a_kept_deadline_holds_even_if_it_passes_during_the_update() {
    for (takes, left) in [(secs(1), Some(2)), (secs(2), None)] {
        let (cache, clock) = mocked(|cache| cache);
        cache.insert_with_ttl(KEY, 1, secs(2));
        let (mut update, answer) = held(&cache);
        clock.advance(takes);
        answer.send(Update::SetKeepingDeadline(2)).unwrap();
        assert_eq!((poll(&mut update), cache.get(&KEY)), (Poll::Ready(Ok(Some(2))), left));
        clock.advance(secs(1));
        assert_eq!(cache.get(&KEY), None);
    }
}

#[test]
fn a_finished_update_keeps_no_key_alive() {
    let (cache, key) = (Cache::<Arc<u32>, u32>::new(10), Arc::new(KEY));
    assert_eq!(block_on(cache.entry(&key).update_async(|_| ready(Update::Keep))), Ok(None));
    until("the key to be dropped", || {
        cache.maintain();
        Arc::strong_count(&key) == 1
    });
}
