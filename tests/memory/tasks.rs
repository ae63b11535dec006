//! An async call that meets the bound on memory yields, and only calls that add a value wait.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::{BoxFuture, LocalBoxFuture};
use herdless::{LoadOptions, MockClock, Update};

use crate::support::*;

type Cache = herdless::Cache<u32, Value>;
type Call = for<'c> fn(&'c Cache, u32, &'c Census) -> LocalBoxFuture<'c, ()>;

/// Makes calls beside another thread's view until one yields, and then lets that one end.
///
/// A call that slept instead would stop waiting after a while, and then none would yield.
fn assert_yields<'c>(
    name: &str,
    (cache, census): (&Cache, &Census),
    call: impl Fn(u32) -> LocalBoxFuture<'c, ()>,
) {
    (1_000..1_100).for_each(|key| cache.insert(key, census.value()));
    let gate = Gate::default();
    let yielded = thread::scope(|scope| {
        let _opener = gate.opener();
        scope.spawn(|| (cache.pin(), gate.pass()).1);
        until("the view to open", || gate.has_caught());
        let context = &mut Context::from_waker(Waker::noop());
        let yielded = (0..1_000).find_map(|key| {
            let mut call = call(key);
            call.poll_unpin(context).is_pending().then_some(call)
        });
        assert!(census.alive() > 100, "{name}: it yielded before anything was evicted");
        yielded
    });
    block_on(yielded.unwrap_or_else(|| panic!("{name}: no call yielded")));
    assert!(census.peak() <= 151, "{name}: {} values", census.peak());
}

fn load(census: &Census) -> impl Future<Output = Result<Value, ()>> + use<> {
    ready(Ok(census.value()))
}

#[test]
fn a_call_with_its_own_loader_yields() {
    let calls: [(&str, Call); 4] = [
        ("one key", |cache, key, census| {
            async move { drop(cache.get_or_load_async(&key, || load(census)).await.unwrap()) }
                .boxed_local()
        }),
        ("with a timeout", |cache, key, census| {
            let entry =
                cache.entry(key).options(LoadOptions::new().timeout(Duration::from_secs(9)));
            async move { drop(entry.get_or_load_async(|| load(census)).await.unwrap()) }
                .boxed_local()
        }),
        ("many keys", |cache, key, census| {
            let rows = |keys: Vec<u32>| ready(Ok::<_, ()>([(keys[0], census.value())]));
            async move { assert!(cache.get_or_load_many_async([&key], rows).await[0].is_ok()) }
                .boxed_local()
        }),
        ("update", |cache, key, census| {
            let update = cache.entry(key).update_async(|_| ready(Update::Set(census.value())));
            async move { drop(update.await.unwrap()) }.boxed_local()
        }),
    ];
    for (name, call) in calls {
        // The clock stands still, and the wait must not depend on it.
        let cache = Cache::builder(100).clock(MockClock::new()).build().unwrap();
        let census = Census::default();
        assert_yields(name, (&cache, &census), |key| call(&cache, key, &census));
    }
}

#[test]
fn a_spawned_load_yields() {
    let (census, tasks) = (Census::default(), Arc::new(Mutex::new(Vec::<BoxFuture<()>>::new())));
    let (counted, spawned) = (census.clone(), tasks.clone());
    let loader = herdless::Loader::spawned(
        move |task| spawned.lock().unwrap().push(task.boxed()),
        move |_: u32, _| ready(Ok::<_, ()>(counted.value().into())),
    );
    let cache = Cache::builder(100).build_loading(loader).unwrap();
    assert_yields("refresh", (cache.cache(), &census), |key| {
        cache.refresh(&key);
        tasks.lock().unwrap().pop().unwrap()
    });
}

/// Had a removal waited, it would have given up, and the load would not have to wait.
#[test]
fn removals_never_wait() {
    let (cache, census) = (Cache::new(100), Census::default());
    (1_000..1_100).for_each(|key| cache.insert(key, census.value()));
    let gate = Gate::default();
    thread::scope(|scope| {
        let _opener = gate.opener();
        scope.spawn(|| (cache.pin(), gate.pass()).1);
        until("the view to open", || gate.has_caught());
        (1_000..1_050).for_each(|key| _ = cache.invalidate(&key));
        cache.invalidate_all();
        assert!(cache.get_or_load_async(&0, || load(&census)).now_or_never().is_none());
    });
}
