//! One background load, from the queue to its end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Wake;

use super::Loader;
use crate::load::{Lease, LoadError, Place, Running, Ticket};
use crate::observe::Notice;
use crate::runtime::park::{Caller, unless};
use crate::runtime::signal::Signal;
use crate::runtime::time::{Clock, Nanos, nanos};
use crate::value::flight::{Fault, Outcome};

pub(super) struct Job<K, V, E> {
    pub loader: Arc<Loader<K, V, E>>,
    /// `Some` if a failure might reach no caller.
    pub notice: Option<Arc<Notice>>,
    pub clock: Clock,
    pub lease: Lease<K, V>,
    pub place: Option<Place>,
    pub queue_until: Nanos,
    pub wish: crate::load::Wish,
}

impl<K, V, E> Job<K, V, E>
where
    K: Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    /// `outer` are the loads that wait for this one.
    pub async fn run(self, outer: Vec<Running>) {
        let Self { loader, notice, clock, mut lease, place, queue_until, wish } = self;
        let has_turn = match place.as_ref().and_then(Place::turn) {
            Some(turn) => Caller::Task.wait(turn, &clock, queue_until).await.is_some(),
            None => true,
        };
        if has_turn {
            let Some(still_to_load) = lease.consult(wish).await else { return };
            lease = still_to_load;
        }
        if !(has_turn && lease.begin()) {
            return lease.ticket.release(Outcome::Superseded);
        }

        let (key, ticket) = (lease.key().clone(), lease.ticket.clone());
        let watchdog = Arc::new(Watchdog { loader, notice, key, ticket, ended: Signal::new() });
        let Watchdog { loader, key, ended, .. } = &*watchdog;
        let _alarm = clock.alarm(clock.exact() + nanos(loader.timeout), watchdog.clone().into());
        let load = lease.run(outer, |previous| (loader.load)(key.clone(), previous));
        let result = unless(Caller::Task.wait(ended, &clock, Nanos::MAX), load).await;
        drop(place);

        let is_in_time = ended.finish(());
        let (fault, error) = match result {
            Some(Ok(Ok(item))) if is_in_time => {
                // The executor is the user's, and a panic could end its other tasks.
                if catch_unwind(AssertUnwindSafe(|| drop(lease.complete(item)))).is_err() {
                    watchdog.report(&LoadError::Panicked);
                }
                return;
            }
            Some(Ok(Err(error))) if is_in_time => {
                let error = Arc::new(error);
                (Fault::Error(error.clone()), LoadError::Failed(error))
            }
            Some(Err(_)) if is_in_time => (Fault::Panicked, LoadError::Panicked),
            // The watchdog is ending the lease, and may not be done yet.
            _ => return lease.leave_to_others(),
        };
        // The same loader would panic again, so here a panic backs off too.
        lease.end_with(fault, true);
        watchdog.report(&error);
    }
}

/// Fails a load that runs too long. It is a waker, because the task of a
/// blocking loader cannot be polled meanwhile.
struct Watchdog<K, V, E> {
    loader: Arc<Loader<K, V, E>>,
    notice: Option<Arc<Notice>>,
    key: K,
    ticket: Ticket<K, V>,
    /// Whichever of the load and the alarm sets this ends the lease.
    ended: Signal<()>,
}

impl<K, V, E> Watchdog<K, V, E> {
    fn report(&self, error: &LoadError<E>) {
        self.loader.report(&self.key, error, self.notice.as_deref());
    }
}

impl<K, V, E> Wake for Watchdog<K, V, E> {
    fn wake(self: Arc<Self>) {
        if self.ended.finish(()) {
            self.ticket.fail(Fault::Timeout, true);
            self.report(&LoadError::Timeout);
        }
    }
}
