//! Hearing of other processes' invalidations, and knowing when some may have been missed.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::hold::{Backoff, random_token};
use super::link::Link;
use super::{Error, ErrorKind, Event};

const VERSION: u8 = 1;
const RESUBSCRIBE_AFTER: Duration = Duration::from_millis(500);

/// The local copies that notices act on. It must not keep its cache alive.
pub(super) trait Copies: Send + Sync + 'static {
    fn is_dropped(&self) -> bool;
    /// `false` if `key` cannot be decoded.
    fn invalidate(&self, key: &[u8]) -> bool;
    /// Marks every copy stale and fences the loads in flight.
    fn mark_all_stale(&self);
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The first attempt is under way, and nothing has been loaded yet.
    Starting,
    Listening,
    /// Values loaded now may miss their notices.
    Deaf,
    /// The store has no notices, or refuses them to this process. No return to `Listening` can be
    /// counted on to mark the copies.
    Absent,
}

pub(super) struct Notices {
    pub(super) channel: String,
    /// Tells this cache's own notices from the others'.
    origin: [u8; 16],
    state: Mutex<State>,
}

impl Notices {
    pub(super) fn new(channel: String) -> Result<Arc<Self>, Error> {
        let origin = random_token()?.to_be_bytes();
        Ok(Arc::new(Self { channel, origin, state: Mutex::new(State::Starting) }))
    }

    pub(super) fn compose(&self, key: &[u8]) -> Vec<u8> {
        [&[VERSION][..], &self.origin, key].concat()
    }

    /// The first loads wait for the first attempt to subscribe, or its success would have to mark
    /// their values stale.
    pub(super) async fn first_attempt(&self, patience: Duration) {
        let mut backoff = Backoff::new(patience);
        while *self.state.lock() == State::Starting && backoff.pause().await {}
        let mut state = self.state.lock();
        if *state == State::Starting {
            *state = State::Deaf;
        }
    }

    pub(super) fn are_heard(&self) -> bool {
        *self.state.lock() == State::Listening
    }

    pub(super) fn are_absent(&self) -> bool {
        *self.state.lock() == State::Absent
    }

    /// Starts the thread that listens for as long as `copies` exist.
    pub(super) fn start(
        self: Arc<Self>,
        link: Arc<Link>,
        copies: Arc<dyn Copies>,
    ) -> Result<(), Error> {
        let thread = thread::Builder::new().name("herdless-notices".into());
        thread.spawn(move || self.run(&link, &*copies)).map(drop).map_err(Error::unavailable)
    }

    fn run(&self, link: &Link, copies: &dyn Copies) {
        while !copies.is_dropped() {
            let mut listener = |event: Event<'_>| {
                match event {
                    Event::Listening => self.enter(State::Listening, copies),
                    Event::Notice(notice) => self.apply(notice, copies),
                }
                if copies.is_dropped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            let listen = AssertUnwindSafe(|| link.store.listen(&self.channel, &mut listener));
            let ended = catch_unwind(listen)
                .unwrap_or_else(|_| Err(Error::unavailable("listening for notices panicked")));
            let Err(error) = ended else { return self.enter(State::Absent, copies) };
            link.note(&error);
            let is_refused = error.kind() == ErrorKind::Refused;
            self.enter(if is_refused { State::Absent } else { State::Deaf }, copies);
            thread::sleep(RESUBSCRIBE_AFTER.mul_f64(0.5 + fastrand::f64()));
        }
    }

    /// Both ends of a gap mark copies stale: the first those from before it, the second those
    /// loaded during it.
    fn enter(&self, next: State, copies: &dyn Copies) {
        let previous = std::mem::replace(&mut *self.state.lock(), next);
        if previous != next && previous != State::Starting {
            copies.mark_all_stale();
        }
    }

    /// A notice that cannot be read may be about any key.
    fn apply(&self, notice: &[u8], copies: &dyn Copies) {
        let understood = notice
            .strip_prefix(&[VERSION])
            .and_then(<[u8]>::split_first_chunk)
            .is_some_and(|(origin, key)| *origin == self.origin || copies.invalidate(key));
        if !understood {
            copies.mark_all_stale();
        }
    }
}
