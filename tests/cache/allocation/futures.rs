//! The size of each call's future, and what a call asks of the allocator.

use std::future::ready;
use std::hint::black_box;

use allocation_counter::measure;
use futures::FutureExt;
use herdless::{Cache, Item, LoadOptions, Loader, MockClock};

use crate::support::*;

const MOST_ADDED: usize = 256;
const LARGE: usize = 2048;

async fn large_future() -> Result<u32, Down> {
    let buffer = [1; LARGE];
    ready(()).await;
    Ok(black_box::<[u8; LARGE]>(buffer)[0].into())
}

#[test]
fn a_call_adds_little_to_its_closure() {
    let loader = Loader::blocking(|_, _| ok(Item::new(1)));
    let loading = Cache::<u32, u32>::builder(10).build_loading(loader).unwrap();
    let (cache, options, captured) = (loading.cache(), LoadOptions::new(), [0u8; LARGE]);
    let plain = move || large_future().inspect(move |_| _ = black_box(captured));
    let item = move |_| plain().map(|value| value.map(Item::new));
    let many = move |_| plain().map(|value| value.map(|value| [(KEY, value)]));
    let items = move |_| plain().map(|value| value.map(|value| [(KEY, Item::new(value))]));
    let with_closures = [
        size_of_val(&cache.get_or_load_async(&KEY, plain)),
        size_of_val(&cache.get_or_load_with_async(&KEY, options, item)),
        size_of_val(&cache.get_or_spawn(&KEY, options, drop, item)),
        size_of_val(&cache.get_or_load_many_async(&[KEY], many)),
        size_of_val(&cache.get_or_load_many_with_async(&[KEY], options, items)),
    ];
    let without = [
        size_of_val(&loading.get_async(&KEY)),
        size_of_val(&loading.get_with_async(&KEY, options)),
        size_of_val(&loading.get_many_async(&[KEY])),
    ];
    assert!(with_closures.iter().all(|size| *size <= LARGE + MOST_ADDED), "{with_closures:?}");
    assert!(without.iter().all(|size| *size <= MOST_ADDED), "{without:?}");
}

#[test]
fn nesting_does_not_multiply_the_size() {
    let cache = &mocked(|cache| cache).0;
    let one = || cache.get_or_load_async(&1, large_future);
    let two = || cache.get_or_load_async(&2, one);
    let three = || cache.get_or_load_async(&3, two);
    let four = || cache.get_or_load_async(&4, three);
    let sizes =
        [size_of_val(&one()), size_of_val(&two()), size_of_val(&three()), size_of_val(&four())];
    assert!(sizes.iter().all(|size| *size <= MOST_ADDED), "{sizes:?}");
    // A quarter of the stack of one of tokio's workers.
    let small_stack = std::thread::Builder::new().stack_size(512 << 10);
    let value = std::thread::scope(|scope| {
        small_stack.spawn_scoped(scope, || four().now_or_never()).unwrap().join().unwrap()
    });
    assert!(matches!(value, Some(Ok(1))));
}

#[test]
fn a_tasks_hit_allocates_nothing_whether_fresh_or_stale() {
    let (loader, options) = (Loader::blocking(|_, _| ok(Item::new(2))), LoadOptions::new());
    let builder = Cache::<String, u32>::builder(10).clock(MockClock::new()).max_concurrent_loads(4);
    let loading = builder.build_loading(loader).unwrap();
    let cache = loading.cache();
    ["fresh", "stale"].into_iter().for_each(|key| cache.insert(key.into(), 1));
    cache.mark_stale("stale");
    let _refresh = cache.claim("stale");
    for key in ["fresh", "stale"] {
        let item = |_| large_future().map(|_| ok(Item::new(2)));
        let hits = || async {
            [
                cache.get_or_load_async(key, || large_future().map(|_| ok(2))).await.unwrap(),
                cache.get_or_load_with_async(key, options, item).await.unwrap().value,
                cache.get_or_spawn(key, options, drop, item).await.unwrap().value,
                loading.get_async(key).await.unwrap(),
                loading.get_with_async(key, options).await.unwrap().value,
            ]
        };
        let run = || (0..100).for_each(|_| assert_eq!(hits().now_or_never(), Some([1; 5])));
        // The epoch collector takes a block now and then while other tests' threads retire entries.
        assert!((0..20).any(|_| measure(run).count_total == 0), "{key}");
    }
}
