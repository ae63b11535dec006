//! What the calls on an entry allocate, and how large their futures are.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use herdless::{Cache, Item, Loader, MockClock, Update};

use crate::support::*;

fn at_once(call: impl Future + Send) {
    assert!(pin!(call).poll(&mut Context::from_waker(Waker::noop())).is_ready());
}

#[test]
fn a_hit_allocates_nothing() {
    let loader = Loader::blocking(|_: &(Arc<str>, String, u32), _| ok(Item::new(0)));
    let loading = Cache::builder(10).clock(MockClock::new()).build_loading(loader).unwrap();
    let (cache, key) = (loading.cache(), ("ann", "home", 7));
    cache.entry(key).get_or_insert_with(|| 1);
    let hits = || {
        let entry = || cache.entry(key);
        assert_eq!((entry().get(), entry().get_or_insert_with(|| 0)), (Some(1), 1));
        assert_eq!((entry().get_or_load(|| ok(0)), loading.entry(key).get()), (Ok(1), Ok(1)));
        assert_eq!(entry().get_or_load_optional(|| ok(None)), Ok(Some(1)));
        at_once(entry().get_or_load_async(|| ready(ok(0))));
        at_once(entry().get_or_load_optional_async(|| ready(ok(None))));
        at_once(entry().get_or_insert_with_async(|| ready(0)));
        at_once(entry().get_or_load_with_async(|_| ready(ok(Item::new(0)))));
        at_once(entry().get_or_spawn(drop, |_| ready(ok(Item::new(0)))));
        at_once(loading.entry(key).get_async());
        at_once(loading.entry(key).get_served_async());
    };
    // A pin now and then helps other threads' epochs along, which may allocate.
    assert_eq!((0..20).map(|_| allocation_counter::measure(hits).count_total).min(), Some(0));
}

#[test]
fn a_future_adds_at_most_256_bytes_to_its_closure() {
    async fn large<T>(held: [u8; 512], output: T) -> T {
        let buffer = [held[0]; 2048];
        ready(()).await;
        std::hint::black_box(buffer);
        output
    }
    let loader = Loader::blocking(|_: &(String, u32), _| ok(Item::new([0u64; 64])));
    let loading = Cache::builder(10).build_loading(loader).unwrap();
    let (entry, held, value) = (|| loading.cache().entry(("ann", 7)), [0u8; 512], || [0u64; 64]);
    let item = move |_| large(held, ok(Item::new(value())));
    let added = [
        size_of_val(&entry().get_or_load_async(move || large(held, ok(value())))) - 512,
        size_of_val(&entry().get_or_load_optional_async(move || large(held, ok(None)))) - 512,
        size_of_val(&entry().get_or_insert_with_async(move || large(held, value()))) - 512,
        size_of_val(&entry().get_or_load_with_async(item)) - 512,
        size_of_val(&entry().get_or_spawn(drop, item)) - 512,
        size_of_val(&entry().update_async(move |_| large(held, Update::Keep))) - 512,
        size_of_val(&loading.entry(("ann", 7)).get_async()),
        size_of_val(&loading.entry(("ann", 7)).get_served_async()),
    ];
    assert!(added.iter().all(|bytes| *bytes <= 256), "{added:?}");
}
