//! Hearing of other processes' invalidations, and knowing when some may have been missed.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use parking_lot::Mutex;

use super::copies::{Copies, Recheck};
use crate::remote::background::{jittered, sleep, spawn, timeout};
use crate::remote::error::catch_panic;
use crate::remote::lease::random_token;
use crate::remote::telemetry::CacheTelemetry;
use crate::remote::transport::{Notice, Transport};
use crate::remote::{Error, ErrorKind, Event, Fleet, name};
use crate::runtime::signal::Signal;

const KEY: u8 = 1;
const TAG: u8 = 2;
const ALL: u8 = 3;

const RESUBSCRIBE_AFTER: Duration = Duration::from_millis(750);
const RESUBSCRIBE_AFTER_REFUSAL: Duration = Duration::from_secs(5);

/// Composes one cache's notices.
#[derive(Clone)]
pub(super) struct NoticeComposer {
    channel: Arc<str>,
    /// Tells this cache's own notices from the others'. It ends with the database, if that is known.
    origin: [u8; 16],
}

impl NoticeComposer {
    pub fn new(namespace: &str, database: Option<u32>) -> Result<Self, Error> {
        let token = random_token()?;
        let origin = database.map_or(token, |database| token << 40 | u128::from(database) << 8);
        Ok(Self { channel: name::channel(namespace).into(), origin: origin.to_be_bytes() })
    }

    /// Whether a notice from `origin` is this cache's own, or about another database: Redis has one
    /// set of channels for them all.
    fn ignores(&self, origin: &[u8; 16]) -> bool {
        // A random token is odd.
        let database =
            |origin: [u8; 16]| (origin[15] == 0).then_some(u128::from_be_bytes(origin) << 88);
        let databases = database(*origin).zip(database(self.origin));
        *origin == self.origin || databases.is_some_and(|(theirs, ours)| theirs != ours)
    }

    pub fn about_key(&self, key: &[u8]) -> Notice {
        self.compose(KEY, key)
    }

    /// With `None`, about the whole namespace.
    pub fn about_tag(&self, tag: Option<&str>) -> Notice {
        self.compose(if tag.is_some() { TAG } else { ALL }, tag.unwrap_or_default().as_bytes())
    }

    fn compose(&self, kind: u8, subject: &[u8]) -> Notice {
        Notice {
            channel: self.channel.clone(),
            bytes: [&[kind][..], &self.origin, subject].concat(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reception {
    /// The first attempt is under way, and nothing has been loaded yet.
    Starting,
    Listening,
    /// Values loaded now may miss their notices.
    Interrupted,
    /// The store has no notices, or refuses them to this process. No return to `Listening` can be
    /// counted on to recheck the copies.
    Absent,
}

pub(super) struct Subscription {
    notices: NoticeComposer,
    reception: Mutex<Reception>,
    /// Finished when the first attempt to subscribe has ended, either way.
    first_attempt: Signal<()>,
    copies: Arc<dyn Copies>,
    recheck: Arc<Recheck>,
    /// On a Cluster, how far a clear's other requests may lag behind its notice.
    settling_time: Option<Duration>,
    telemetry: Arc<CacheTelemetry>,
}

impl Subscription {
    /// Starts the thread that listens for as long as `copies` exist.
    pub fn start(
        fleet: &Fleet,
        notices: NoticeComposer,
        copies: Arc<dyn Copies>,
        telemetry: Arc<CacheTelemetry>,
    ) -> Result<Arc<Self>, Error> {
        let subscription = Arc::new(Self {
            notices,
            reception: Mutex::new(Reception::Starting),
            first_attempt: Signal::new(),
            recheck: Recheck::new(copies.clone(), fleet.settings.recheck_window),
            settling_time: fleet.transport.driver.is_cluster().then_some(fleet.transport.timeout),
            copies,
            telemetry,
        });
        let (own, transport) = (subscription.clone(), fleet.transport.clone());
        let thread = thread::Builder::new().name("herdless-notices".into());
        thread.spawn(move || own.run(&transport)).map_err(Error::unavailable)?;
        Ok(subscription)
    }

    pub fn reception(&self) -> Reception {
        *self.reception.lock()
    }

    /// Waits for the first attempt to subscribe. A value that was loaded before it could miss a
    /// notice, and would have to be rechecked.
    pub async fn first_attempt(&self, patience: Duration) {
        if self.reception() == Reception::Starting {
            timeout(patience, self.first_attempt.finished()).await;
            let mut reception = self.reception.lock();
            if *reception == Reception::Starting {
                *reception = Reception::Interrupted;
            }
        }
    }

    fn run(&self, transport: &Transport) {
        let mut has_warned = false;
        while !self.copies.is_dropped() {
            let mut listener = |event: Event<'_>| {
                match event {
                    Event::Listening if self.enter(Reception::Listening) => {
                        has_warned = false;
                        self.telemetry.subscribed();
                    }
                    Event::Listening => {}
                    Event::Notice(notice) if self.apply(notice) => {}
                    // It may be about any key.
                    Event::Notice(_) => self.recheck.start(),
                }
                if self.copies.is_dropped() {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            let listen = || transport.driver.listen(&self.notices.channel, &mut listener);
            let Err(error) = catch_panic(ErrorKind::Unavailable, "listening for notices", listen)
            else {
                self.enter(Reception::Absent);
                return self.telemetry.unsubscribed(None);
            };
            transport.note(&error);
            self.telemetry.unsubscribed((!mem::replace(&mut has_warned, true)).then_some(&error));
            let (reception, pause) = match error.kind() {
                ErrorKind::Refused => (Reception::Absent, RESUBSCRIBE_AFTER_REFUSAL),
                _ => (Reception::Interrupted, RESUBSCRIBE_AFTER),
            };
            self.enter(reception);
            thread::sleep(jittered(pause));
        }
    }

    /// Says whether that is a change. Both ends of a gap start a recheck: the first for the
    /// copies from before it, the second for those loaded during it.
    fn enter(&self, next: Reception) -> bool {
        let previous = mem::replace(&mut *self.reception.lock(), next);
        self.first_attempt.finish(());
        if previous != next && previous != Reception::Starting {
            self.recheck.start();
        }
        previous != next
    }

    /// `false` if the notice cannot be read.
    fn apply(&self, notice: &[u8]) -> bool {
        let Some((&[kind, ref origin @ ..], subject)) = notice.split_first_chunk::<17>() else {
            return false;
        };
        match (kind, str::from_utf8(subject)) {
            _ if self.notices.ignores(origin) => {}
            (KEY, _) => return self.copies.remove(subject),
            (TAG, Ok(tag)) => self.copies.remove_tagged(Some(tag)),
            (ALL, _) => {
                self.copies.remove_tagged(None);
                // Version 0.2 does not wait with the notice until every generation has changed.
                if let Some(pause) = self.settling_time.filter(|_| origin[15] != 0) {
                    let copies = self.copies.clone();
                    spawn(async move {
                        sleep(pause).await;
                        copies.remove_tagged(None);
                    });
                }
            }
            _ => return false,
        }
        true
    }
}
