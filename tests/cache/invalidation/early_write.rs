//! A write that comes between a call's claim and its wait for the background load that it starts.

use std::cell::Cell;
use std::future::pending;
use std::sync::mpsc;

use futures::FutureExt;
use herdless::{Cache, Item, Loader, MockClock};

use crate::support::ok;

type Write = Box<dyn FnOnce()>;

thread_local! {
    /// Runs when a `Meddling` key is cloned after so many other clones.
    static AT_CLONE: Cell<Option<(u32, Write)>> = const { Cell::new(None) };
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Meddling(u32);

impl Clone for Meddling {
    fn clone(&self) -> Self {
        match AT_CLONE.take() {
            Some((0, meddle)) => meddle(),
            later => AT_CLONE.set(later.map(|(clones, meddle)| (clones - 1, meddle))),
        }
        Self(self.0)
    }
}

/// A call clones its key between winning the lease and waiting for the load that it starts.
#[test]
fn a_write_just_after_the_claim_answers_the_caller_of_a_background_load() {
    for (is_bulk, clones) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let (spawn, _never_run) = mpsc::channel();
        let loader = Loader::spawned(
            move |task| spawn.send(task).unwrap(),
            |_, _| async { ok(Item::new(1)) },
        );
        let builder = Cache::builder(10).clock(MockClock::new());
        let loading = builder.build_loading(loader).unwrap();
        // While another key's superseded loader runs, a caller does not take its own load over.
        let mut other =
            Box::pin(loading.cache().get_or_load_async(&Meddling(1), pending::<Result<u32, ()>>));
        assert!((&mut other).now_or_never().is_none());
        loading.cache().invalidate(&Meddling(1));

        let cache = loading.cache().clone();
        AT_CLONE.set(Some((clones, Box::new(move || cache.insert(Meddling(0), 2)))));
        let answer = match is_bulk {
            true => loading
                .get_many_async([&Meddling(0)])
                .now_or_never()
                .map(|mut all| all.remove(0).map(Option::unwrap)),
            false => loading.get_async(&Meddling(0)).now_or_never(),
        };
        assert_eq!(answer, Some(Ok(2)), "bulk: {is_bulk}, at clone {clones}");
    }
}
