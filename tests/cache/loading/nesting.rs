//! Loaders that load other keys.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier, OnceLock};
use std::task::Poll;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{join_all, select};
use herdless::{Cache, Item, LoadError, LoadOptions, Loader, LoadingCache, MockClock};
use parking_lot::Mutex;

use crate::support::*;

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
    super::abandonment::abandon(&cache, PARENT);
    super::abandonment::abandon(&cache, PARENT);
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

/// A `LoadingCache` on `tasks`, whose loader is given the cache.
fn nesting<F>(
    tasks: &Tasks,
    cap: usize,
    batch: Option<usize>,
    load: impl Fn(Loading, Vec<u32>) -> F + Send + Sync + 'static,
) -> Arc<OnceLock<Loading>>
where
    F: Future<Output = u32> + Send + 'static,
{
    let own = Arc::new(OnceLock::<Loading>::new());
    let handle = Arc::downgrade(&own);
    let load = move |keys: Vec<u32>| {
        let loading = load(handle.upgrade().unwrap().get().unwrap().clone(), keys.clone());
        loading.map(|value| ok(keys.into_iter().map(move |key| (key, Item::new(key + value)))))
    };
    let loader = match batch {
        Some(largest) => Loader::spawned_batch(tasks.spawner(), largest, TTL, load),
        None => Loader::spawned(tasks.spawner(), move |key, _| {
            load(vec![key]).map(|rows| Ok(rows?.next().unwrap().1))
        }),
    };
    let builder = Cache::builder(1_000).clock(MockClock::new()).max_concurrent_loads(cap);
    own.set(builder.build_loading(loader).unwrap()).unwrap();
    own
}

type Loading = LoadingCache<u32, u32, Down>;

/// Queries that end only when the test lets them, all at once.
#[derive(Clone, Default)]
struct Queries(Arc<Mutex<Vec<oneshot::Sender<()>>>>);

impl Queries {
    async fn run(self) -> u32 {
        let (end, ended) = oneshot::channel();
        self.0.lock().push(end);
        ended.await.map_or(u32::MAX, |()| 0)
    }

    /// Returns how many there were in each round.
    fn end_all(&self, tasks: &Tasks) -> Vec<usize> {
        let round = || {
            tasks.run();
            let ends = std::mem::take(&mut *self.0.lock()).into_iter();
            Some(ends.filter_map(|end| end.send(()).ok()).count()).filter(|count| *count > 0)
        };
        std::iter::from_fn(round).collect()
    }
}

#[test]
fn a_loader_that_asks_for_a_hundred_keys_at_once_stays_under_the_cap() {
    for (cap, rounds) in [(32, vec![32, 32, 32, 4]), (1, vec![1; 100])] {
        for way in ["get_many", "get", "own loaders"] {
            let (tasks, queries) = (Tasks::default(), Queries::default());
            let backend = queries.clone();
            let own = nesting(&tasks, cap, None, move |cache, keys| {
                let (backend, parts) = (backend.clone(), Vec::from_iter(1..=100));
                async move {
                    let query = || backend.clone().run().map(ok);
                    let own = |key| cache.cache().get_or_load_async(key, query);
                    match way {
                        _ if keys != [PARENT] => return backend.clone().run().await,
                        "get_many" => drop(cache.get_many_async(&parts).await),
                        "get" => drop(join_all(parts.iter().map(|key| cache.get_async(key))).await),
                        _ => drop(join_all(parts.iter().map(own)).await),
                    }
                    cache.cache().len() as u32
                }
            });
            let cache = own.get().unwrap().clone();
            let mut value = tasks.start(async move { cache.get_async(&PARENT).await });
            assert_eq!(queries.end_all(&tasks), rounds, "{way}");
            assert_eq!(value.take(), Some(Ok(100)), "{way}");
        }
    }
}

#[test]
fn a_lent_permit_stays_taken_when_its_lender_ends() {
    let (tasks, queries) = (Tasks::default(), Queries::default());
    let backend = queries.clone();
    let own = nesting(&tasks, 1, None, move |cache, keys| {
        let backend = backend.clone();
        async move {
            if keys != [PARENT] {
                return backend.run().await;
            }
            // It leaves as soon as its load has begun.
            let has_begun = poll_fn(|context| {
                context.waker().wake_by_ref();
                if backend.0.lock().is_empty() { Poll::Pending } else { Poll::Ready(()) }
            });
            select(pin!(cache.get_async(&1)), has_begun).await;
            0
        }
    });
    let cache = own.get().unwrap().clone();
    let mut values = tasks.start(async move { cache.get_many_async(&[PARENT, 2]).await });
    assert_eq!(queries.end_all(&tasks), [1, 1]);
    assert_eq!(values.take(), Some(vec![Ok(Some(0)), Ok(Some(2))]));
}

#[test]
fn two_caches_with_full_caps_may_need_each_others_keys() {
    // A key needs one of the other cache that is 100 less.
    for starts in [[200..264, 0..0], [100..164, 100..164]] {
        let (tasks, pair) = (Tasks::default(), Arc::new(OnceLock::<[Loading; 2]>::new()));
        let own = [1, 0].map(|other| {
            let pair = Arc::downgrade(&pair);
            nesting(&tasks, 32, None, move |_, keys| {
                let other = pair.upgrade().unwrap().get().unwrap()[other].clone();
                async move {
                    let Some(part) = keys[0].checked_sub(100) else { return 0 };
                    other.get_async(&part).await.map_or(1, |_| 0)
                }
            })
        });
        let caches = pair.get_or_init(|| own.each_ref().map(|own| own.get().unwrap().clone()));
        let calls = caches
            .clone()
            .into_iter()
            .zip(starts)
            .flat_map(|(cache, keys)| keys.map(move |key| (cache.clone(), key)));
        let call = |(cache, key): (Loading, u32)| {
            (key, tasks.start(async move { cache.get_async(&key).await }))
        };
        let calls: Vec<_> = calls.map(call).collect();
        tasks.run();
        calls.into_iter().for_each(|(key, mut value)| assert_eq!(value.take(), Some(Ok(key))));
    }
}

#[test]
fn blocking_loaders_that_wait_leave_threads_for_their_loads() {
    let own = Arc::new(OnceLock::<Loading>::new());
    let handle = Arc::downgrade(&own);
    let loader = Loader::blocking(move |key: &u32, _| {
        let cache = handle.upgrade().unwrap().get().unwrap().clone();
        ok(Item::new(key.checked_sub(1).map_or(0, |part| cache.get(&part).unwrap() + 1)))
    });
    let builder = Cache::builder(100).clock(MockClock::new()).max_concurrent_loads(1);
    let cache = own.get_or_init(|| builder.build_loading(loader).unwrap()).clone();
    assert_eq!(Executor::Threads.start(move || cache.get(&20), pending()).join(), Ok(20));
}

#[test]
fn a_batch_may_hold_a_document_and_its_part() {
    const DOCUMENT: u32 = 10;
    for cap in [1, 32] {
        let tasks = Tasks::default();
        let own = nesting(&tasks, cap, Some(3), |cache, keys| async move {
            let part = if keys.contains(&DOCUMENT) { cache.get_async(&1).await } else { Ok(1) };
            part.unwrap() - 1
        });
        let cache = own.get().unwrap().clone();
        let keys = [[DOCUMENT, 1, 2], [1, DOCUMENT, 2]][cap % 2];
        let mut values = tasks.start(async move { cache.get_many_async(&keys).await });
        tasks.run();
        assert_eq!(values.take(), Some(keys.map(|key| Ok(Some(key))).into()));
    }
}

#[test]
fn the_loads_that_a_batch_loader_asks_for_are_batched() {
    let (tasks, sizes) = (Tasks::default(), Arc::new(Mutex::new(Vec::new())));
    let seen = sizes.clone();
    let own = nesting(&tasks, 1, Some(20), move |cache, keys| {
        seen.lock().push(keys.len());
        let parts = Vec::from_iter(if keys[0] < 20 { 100..150 } else { 0..0 });
        async move {
            let parts = join_all(parts.iter().map(|key| cache.get_async(key))).await;
            parts.iter().filter(|part| part.is_err()).count() as u32
        }
    });
    let (cache, keys) = (own.get().unwrap().clone(), Vec::from_iter(0..20));
    let mut values = tasks.start(async move { cache.get_many_async(&keys).await });
    tasks.run();
    assert_eq!(values.take(), Some((0..20).map(|key| Ok(Some(key))).collect()));
    assert_eq!(*sizes.lock(), [20, 20, 20, 10]);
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
            Executor::Threads.start(call, pending())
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

#[test]
fn a_load_is_not_held_back_for_a_loader_that_waits_for_it() {
    for asks_first in [false, true] {
        let (tasks, queries) = (Tasks::default(), Queries::default());
        let (backend, is_first) = (queries.clone(), AtomicBool::new(true));
        let own = nesting(&tasks, 2, None, move |cache, _| {
            let (backend, is_first) = (backend.clone(), is_first.swap(false, Relaxed));
            async move {
                if is_first {
                    backend.run().await;
                    assert_eq!(cache.get_async(&KEY).await, Ok(KEY));
                }
                0
            }
        });
        let cache = own.get().unwrap();
        cache.refresh(&KEY);
        tasks.run();
        cache.cache().invalidate(&KEY);
        if asks_first {
            queries.0.lock().pop().unwrap().send(()).unwrap();
        }
        cache.refresh(&KEY);
        queries.end_all(&tasks);
        assert_eq!(
            (cache.cache().get(&KEY), cache.cache().stats().loads_in_flight),
            (Some(KEY), 0)
        );
    }
}

#[test]
fn a_loader_that_reloads_its_own_key_is_recursive_and_not_superseded() {
    let cache = Cache::new(10);
    let outer = cache.get_or_load(&7, || {
        let inner = cache.get_or_load_with(&7, LoadOptions::new().reload(), |_| ok(2.into()));
        assert_eq!(inner, Err(LoadError::Recursive));
        ok(1)
    });
    assert_eq!((outer, cache.get(&7)), (Ok(1), Some(1)));
}

#[test]
fn an_owned_loader_that_reloads_its_own_key_is_recursive() {
    let handle = Arc::new(OnceLock::<LoadingCache<u32, bool, Down>>::new());
    let (own, has_asked) = (Arc::downgrade(&handle), AtomicBool::new(false));
    let loader = Loader::blocking(move |key, _| {
        // Asking every time would turn a failure of this test into a stack overflow.
        let inner = (!has_asked.swap(true, Relaxed)).then(|| {
            own.upgrade().unwrap().get().unwrap().get_with(key, LoadOptions::new().reload())
        });
        ok((inner == Some(Err(LoadError::Recursive))).into())
    });
    let cache = handle.get_or_init(|| Cache::builder(10).build_loading(loader).unwrap());
    assert_eq!(cache.get(&7), Ok(true));
}
