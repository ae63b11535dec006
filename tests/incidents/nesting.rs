//! Loaders that load other keys.

use std::sync::{Arc, Barrier, OnceLock};

use futures::FutureExt;
use futures::channel::oneshot;
use herdless::{Cache, Item, LoadError, Loader, LoadingCache, MockClock};

use crate::support::*;
use crate::tasks::Tasks;

const PARENT: u32 = 0;

#[test]
fn spawned_loaders_under_a_cap_share_a_key_that_both_need() {
    let (tasks, own) =
        (Tasks::default(), Arc::new(OnceLock::<LoadingCache<u32, u32, Down>>::new()));
    let handle = Arc::downgrade(&own);
    let loader = Loader::spawned(tasks.spawner(), move |key, _| {
        let cache = handle.upgrade().unwrap().get().unwrap().clone();
        async move {
            let parent = if key == PARENT { 100 } else { cache.get_async(&PARENT).await.unwrap() };
            ok(Item::new(parent + key))
        }
    });
    let builder = Cache::builder(10).clock(MockClock::new()).max_concurrent_loads(2);
    let cache = own.get_or_init(|| builder.build_loading(loader).unwrap()).clone();
    let twin = cache.clone();
    let mut values = tasks.start(async move { twin.get_many_async(&[1, 2]).await });
    tasks.run();
    assert_eq!(values.take(), Some(vec![Ok(Some(101)), Ok(Some(102))]));
    assert_eq!(cache.cache().stats().loads, 3);
}

#[test]
fn loaders_under_a_cap_wait_together_for_a_paused_key() {
    let ((cache, clock), tasks) = (mocked(|cache| cache.max_concurrent_loads(2)), Tasks::default());
    crate::abandonment::abandon(&cache, PARENT);
    crate::abandonment::abandon(&cache, PARENT);
    let mut values = [1, 2].map(|key| {
        let cache = cache.clone();
        tasks.start(async move {
            let parent = || cache.get_or_load_async(&PARENT, || async { ok(100) });
            cache.get_or_load_async(&key, parent).await.ok()
        })
    });
    tasks.run();
    clock.advance(millis(50));
    tasks.run();
    assert_eq!(values.each_mut().map(|value| value.take()), [Some(Some(100)); 2]);
}

/// Two keys of one cache, and then a key in each of two.
fn pairs_of_caches() -> [[Numbers; 2]; 2] {
    let [one, two, three] = [(); 3].map(|()| mocked(|cache| cache).0);
    [[one.clone(), one], [two, three]]
}

/// What the loader that is told of the cycle brings.
const BROKE_THE_CYCLE: u32 = 99;

fn unless_recursive(other: Value) -> Result<u32, Down> {
    ok(if other == Err(LoadError::Recursive) { BROKE_THE_CYCLE } else { other.unwrap() })
}

#[test]
fn threads_that_need_each_other_are_told_at_once() {
    for caches in pairs_of_caches() {
        let both_loading = Arc::new(Barrier::new(2));
        let calls = [0, 1].map(|own| {
            let (caches, both_loading, other) = (caches.clone(), both_loading.clone(), 1 - own);
            let call = move || {
                caches[own as usize].get_or_load(&own, || {
                    both_loading.wait();
                    unless_recursive(caches[other as usize].get_or_load(&other, no_load))
                })
            };
            Executor::Threads.start(call, std::future::pending())
        });
        Rig::expect(calls, Ok(BROKE_THE_CYCLE));
    }
}

#[test]
fn tasks_that_need_each_other_are_told_at_once() {
    for caches in pairs_of_caches() {
        let (tasks, (go, both_loading)) = (Tasks::default(), oneshot::channel());
        let both_loading = both_loading.shared();
        let mut values = [0, 1].map(|own| {
            let (caches, both_loading, other) = (caches.clone(), both_loading.clone(), 1 - own);
            tasks.start(async move {
                let load = || async {
                    both_loading.await.unwrap();
                    let cache = &caches[other as usize];
                    unless_recursive(cache.get_or_load_async(&other, || async { no_load() }).await)
                };
                caches[own as usize].get_or_load_async(&own, load).await.ok()
            })
        });
        tasks.run();
        go.send(()).unwrap();
        tasks.run();
        assert_eq!(values.each_mut().map(|value| value.take()), [Some(Some(BROKE_THE_CYCLE)); 2]);
    }
}

#[test]
fn a_ring_of_background_loads_is_found() {
    let (tasks, own) =
        (Tasks::default(), Arc::new(OnceLock::<LoadingCache<u32, u32, Down>>::new()));
    let handle = Arc::downgrade(&own);
    let loader = Loader::spawned(tasks.spawner(), move |key: u32, _| {
        let cache = handle.upgrade().unwrap().get().unwrap().clone();
        async move { unless_recursive(cache.get_async(&((key + 1) % 5)).await).map(Item::new) }
    });
    let builder = Cache::builder(10).clock(MockClock::new());
    let cache = own.get_or_init(|| builder.build_loading(loader).unwrap()).clone();
    let mut value = tasks.start(async move { cache.get_async(&0).await });
    tasks.run();
    assert_eq!(value.take(), Some(Ok(BROKE_THE_CYCLE)));
}

#[test]
fn a_wait_that_was_cancelled_is_no_part_of_a_cycle() {
    let (cache, _clock) = mocked(|cache| cache);
    let [(finish_first, first_may_end), (go, second_may_go)] = [(); 2].map(|()| oneshot::channel());
    let mut second = Box::pin(cache.get_or_load_async(&2, || async {
        second_may_go.await.unwrap();
        unless_recursive(cache.get_or_load_async(&1, || async { no_load() }).await)
    }));
    let mut first = Box::pin(cache.get_or_load_async(&1, || async {
        assert_eq!(cache.get_or_load_async(&2, || async { no_load() }).now_or_never(), None);
        first_may_end.await.unwrap();
        ok(1)
    }));
    assert_eq!(((&mut second).now_or_never(), (&mut first).now_or_never()), (None, None));
    go.send(()).unwrap();
    assert_eq!((&mut second).now_or_never(), None);
    finish_first.send(()).unwrap();
    assert_eq!((first.now_or_never(), second.now_or_never()), (Some(Ok(1)), Some(Ok(1))));
}
