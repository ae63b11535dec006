//! A store of the user's around a real one, which lets a test act between two of its calls.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use herdless::remote::{Error, ErrorKind, Event, Fleet, Store};

use crate::replica::{KEY, join, offer};
use crate::servers::Backend;
use crate::{PATIENCE, eventually};

on_backends!([redis]:
    a_write_removes_a_copy_that_was_loaded_between_its_steps,
    an_invalidation_that_hangs_in_the_store_is_counted_and_retried,
);

/// Gives `before` the name of each method that is about to be called.
pub fn wrap(backend: &Backend, before: impl Fn(&str) + Send + Sync + 'static) -> Arc<dyn Store> {
    Arc::new(Wrapped { inner: backend.store(), before })
}

struct Wrapped<F> {
    inner: Arc<dyn Store>,
    before: F,
}

impl<F: Fn(&str)> Wrapped<F> {
    fn call(&self, method: &str) -> &dyn Store {
        (self.before)(method);
        &*self.inner
    }
}

impl<F: Fn(&str) + Send + Sync + 'static> Store for Wrapped<F> {
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        self.call("get").get(name)
    }
    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.call("acquire").acquire(name, owner, lease)
    }
    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.call("renew").renew(name, owner, lease)
    }
    fn release(&self, name: &str, owner: u128) -> Result<bool, Error> {
        self.call("release").release(name, owner)
    }
    fn publish(&self, name: &str, owner: u128, data: &[u8], keep: Duration) -> Result<bool, Error> {
        self.call("publish").publish(name, owner, data, keep)
    }
    fn invalidate(&self, name: &str, channel: &str, notice: &[u8]) -> Result<(), Error> {
        self.call("invalidate").invalidate(name, channel, notice)
    }
    fn listen(
        &self,
        channel: &str,
        listener: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.inner.listen(channel, listener)
    }
}

fn a_write_removes_a_copy_that_was_loaded_between_its_steps(backend: Backend) {
    let [there] = backend.replicas();
    offer(&there, "old");
    let other = there.clone();
    let store = wrap(&backend, move |method| {
        if method == "acquire" {
            eventually("the old copy is gone", || other.is_empty());
            assert_eq!(offer(&other, "loaded"), "loaded");
        }
    });
    let fleet = Fleet::builder().timeout(PATIENCE).with_store(store).unwrap();
    join(&fleet, |cache| cache).insert_everywhere(KEY.into(), "written".to_owned()).unwrap();
    eventually("the loaded copy is gone", || there.is_empty());
    assert_eq!(offer(&there, "mine"), "written");
}

fn an_invalidation_that_hangs_in_the_store_is_counted_and_retried(backend: Backend) {
    let [there] = backend.replicas();
    offer(&there, "old");
    let (gate, (open, opened)) = (Arc::new(Mutex::new(())), mpsc::channel::<()>());
    let (closed, own_gate, first) = (gate.lock().unwrap(), gate.clone(), Mutex::new(Some(opened)));
    // The first invalidation hangs until the test ends, and the later ones wait at the gate.
    let store = wrap(&backend, move |_| {
        let first = first.lock().unwrap().take();
        match first {
            Some(opened) => _ = opened.recv(),
            None => drop(own_gate.lock()),
        }
    });
    let fleet = Fleet::builder().timeout(Duration::from_millis(100)).with_store(store).unwrap();
    let here = join(&fleet, |cache| cache);
    assert_eq!(here.invalidate_everywhere(KEY).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(here.fleet_stats().unconfirmed, 1);
    drop(closed);
    eventually("a retry is confirmed", || here.fleet_stats().unconfirmed == 0 && there.is_empty());
    drop(open);
}
