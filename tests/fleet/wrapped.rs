//! A store of the user's around a real one, which lets a test act between two of its calls.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use herdless::remote::{Error, ErrorKind, Event, Fleet, Store};

use crate::eventually;
use crate::replica::{KEY, join, offer};
use crate::servers::Backend;

on_backends!([redis]:
    a_write_that_hangs_in_the_store_does_not_replace_a_later_one,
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

fn a_write_that_hangs_in_the_store_does_not_replace_a_later_one(backend: Backend) {
    for step in ["acquire", "publish"] {
        let ((resume, resumed), (is_armed, [there, later])) =
            (mpsc::channel::<()>(), (Arc::new(AtomicBool::new(false)), backend.replicas()));
        let (resumed, trap) = (Mutex::new(resumed), is_armed.clone());
        let store = wrap(&backend, move |method| {
            if method == step && trap.swap(false, SeqCst) {
                let _ = resumed.lock().unwrap().recv();
            }
        });
        let fleet = Fleet::builder().timeout(Duration::from_millis(300)).with_store(store).unwrap();
        let here = join(&fleet, |cache| cache);
        offer(&there, "first");
        is_armed.store(true, SeqCst);
        here.insert_everywhere(KEY.into(), "old".to_owned()).unwrap_err();
        eventually("it is written", || {
            here.insert_everywhere(KEY.into(), "new".to_owned()).is_ok()
        });
        drop(resume);
        thread::sleep(Duration::from_millis(300));
        eventually("the first copy is gone", || there.get(KEY).is_none());
        assert_eq!([&there, &later].map(|it| offer(it, "loaded")), ["new"; 2], "{step}");
    }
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
