//! How the public types fit into other people's code.

use std::error::Error;
use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use anyhow::Context;
use herdless::{Cache, Claim, Item, LoadError, LoadOptions, Loader, LoadingCache};

use crate::support::*;

#[test]
fn a_load_error_passes_through_the_question_mark() {
    fn boxed(cache: &Numbers) -> Result<u32, Box<dyn Error + Send + Sync>> {
        Ok(cache.get_or_load(&0, || Err(io::Error::other("no route")))?)
    }
    fn from_a_string(cache: &Numbers) -> anyhow::Result<u32> {
        Ok(cache.get_or_load(&1, || Err(String::from("no route")))?)
    }
    fn from_anyhow(cache: &Numbers) -> anyhow::Result<u32> {
        let load = || Err(io::Error::other("no route")).context("connecting");
        cache.get_or_load(&2, load).context("finding the user")
    }
    let cache = Cache::new(10);
    assert_eq!(boxed(&cache).unwrap_err().to_string(), "the load failed: no route");
    assert_eq!(from_a_string(&cache).unwrap_err().to_string(), "the load failed: no route");
    assert_eq!(
        format!("{:#}", from_anyhow(&cache).unwrap_err()),
        "finding the user: the load failed: connecting: no route"
    );
}

#[test]
fn the_loaders_error_can_be_reached_through_anyhow() {
    let cache = Cache::<u32, u32>::new(10);
    let error = cache.get_or_load(&KEY, || Err(io::Error::from(io::ErrorKind::NotFound)));
    let error = anyhow::Error::from(error.unwrap_err());
    let Some(LoadError::<io::Error>::Failed(cause)) = error.downcast_ref() else { panic!() };
    assert_eq!(cause.kind(), io::ErrorKind::NotFound);
}

fn the_caches_own_errors<E>() -> [LoadError<E>; 6] {
    use LoadError::*;
    [Panicked, Timeout, Overloaded, Recursive, NotFound, ShutDown]
}

#[test]
fn every_caller_gets_the_very_error_that_the_loader_returned() {
    let (cache, _) = mocked(|cache| cache);
    let fail = || cache.get_or_load(&KEY, || Err(io::Error::other("no route"))).unwrap_err();
    let (_, second, backing_off) = (fail(), fail(), fail());
    assert_eq!(second.loader_error().unwrap().to_string(), "no route");
    let shared = second.into_shared(|own| panic!("{own} is not the loader's"));
    assert!(Arc::ptr_eq(&shared, &backing_off.into_loader_error().unwrap()));
}

#[test]
fn conversions_keep_each_of_the_caches_own_errors() {
    for (error, own) in the_caches_own_errors::<io::Error>().iter().zip(the_caches_own_errors()) {
        assert!(error.loader_error().is_none());
        assert_eq!(error.clone().into_loader_error().unwrap_err(), own);
        let shared = error.clone().into_shared(io::Error::other);
        assert_eq!(shared.get_ref().unwrap().downcast_ref(), Some(&own));
        let chained = error.clone().chained();
        assert_eq!((chained.to_string(), chained.source().is_none()), (own.to_string(), true));
        assert_eq!(chained.load_error().clone().into_loader_error().unwrap_err(), own);
    }
}

#[test]
fn a_chained_error_can_be_downcast_to_each_cause_after_the_question_mark() {
    type Boxed = Box<dyn Error + Send + Sync>;
    #[derive(Debug, thiserror::Error)]
    #[error("querying")]
    struct Query(#[source] io::Error);

    fn passed_on<T: From<E>, E>(error: E) -> T {
        let pass_on = |result: Result<(), E>| Ok(result?);
        pass_on(Err(error)).unwrap_err()
    }
    fn failure<E: Send + Sync + 'static>(wrap: fn(Query) -> E) -> LoadError<E> {
        let load = || Err(wrap(Query(io::Error::other("no route"))));
        Numbers::new(1).get_or_load(&KEY, load).err().unwrap()
    }
    let errors: [anyhow::Error; 3] = [
        passed_on(failure(|error| error).chained()),
        passed_on(failure(anyhow::Error::from).chained_dyn()),
        passed_on(failure(Boxed::from).chained_dyn()),
    ];
    for error in errors {
        assert_eq!(format!("{error:#}"), "the load failed: querying: no route");
        assert!(error.chain().any(|cause| cause.is::<Query>()));
        assert!(error.root_cause().is::<io::Error>());
    }
    let boxed: Boxed = passed_on(failure(|error| error).chained());
    assert!(boxed.source().unwrap().is::<Query>());
}

#[test]
fn an_error_type_needs_no_traits() {
    struct Opaque(u8);
    let cache = Cache::<u32, u32>::new(10);
    let error = cache.get_or_load(&KEY, || Err(Opaque(4))).err();
    assert!(matches!(error.clone(), Some(LoadError::Failed(cause)) if cause.0 == 4));
}

#[test]
fn debug_output_shows_no_key_or_value() {
    let cache = Cache::new(10);
    cache.insert("secret", "secret");
    cache.mark_stale("secret");
    let loader = Loader::blocking(|_: &&str, _| ok(Item::new("secret")));
    let shown = format!("{loader:?}");
    let loading = Cache::builder(10).build_loading(loader).unwrap();
    let parts: [&dyn Debug; 8] = [
        &shown,
        &Cache::<u32, u32>::builder(1),
        &cache,
        &cache.pin(),
        &cache.claim(&"secret"),
        &loading,
        &loading.warm_up(["secret"]),
        &LoadOptions::new(),
    ];
    let text = format!("{parts:?}");
    assert!(text.contains("Cache { len: 1, weight: 1, capacity: 10, .. }"), "{text}");
    assert!(text.contains("Lease") && !text.contains("secret"), "{text}");
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<Cache<String, String>>();
    crosses_threads::<LoadingCache<String, String, io::Error>>();
    crosses_threads::<Claim<String, String>>();
    crosses_threads::<LoadError<io::Error>>();
    crosses_threads::<herdless::Schedule>();
    crosses_threads::<herdless::MockClock>();
};
