//! After a loader has run: share its value, and free the lease however it ended.

use std::sync::Arc;
use std::time::Duration;

use super::marks::{MarkIds, Marks};
use super::{Encode, Namespace, deadlines};
use crate::load::tier::{Keep, Loaded, Report};
use crate::remote::envelope::{Deadlines, Envelope, UnixNanos, unix_now};
use crate::remote::lease::ServerLease;
use crate::remote::telemetry::Counted;
use crate::remote::transport::{Batch, Pending, Reply};
use crate::remote::{Error, ErrorKind};
use crate::runtime::time::{Nanos, nanos};
use crate::value::lifetime::Overrides;

/// The handle in a `SharedLease`.
pub(super) struct HeldLease {
    pub lease: Arc<ServerLease>,
    pub witness: Vec<u8>,
    pub load_began: UnixNanos,
}

/// One result on its way to the server.
struct Ending {
    local_ttl: Option<Nanos>,
    sent: Option<(HeldLease, Sent)>,
}

enum Sent {
    Release(Pending),
    Publication(Pending, MarkIds),
}

pub(super) fn tags(overrides: &Overrides) -> impl Iterator<Item = &str> {
    overrides.tags.iter().flat_map(|tags| tags.iter().map(|tag| &**tag))
}

/// A value's stored form, and how long the server is to keep it.
pub(super) fn seal(
    value: &[u8],
    overrides: &Overrides,
    deadlines: Deadlines,
    now: UnixNanos,
) -> (Vec<u8>, Duration) {
    let envelope = Envelope { deadlines, tags: tags(overrides).collect(), value };
    (envelope.to_bytes(), Duration::from_nanos(deadlines.gone_at - now))
}

/// Replaces the old value with none.
fn long_gone() -> (Vec<u8>, Duration) {
    (Envelope::default().to_bytes(), Duration::from_millis(1))
}

impl Namespace {
    /// The requests go out at once, whether or not the future is polled.
    pub(super) fn report<V>(
        self: Arc<Self>,
        encode: &Encode<V>,
        reports: Vec<Report<'_, V>>,
    ) -> impl Future<Output = Vec<Keep>> + use<V> {
        let (mut batch, mut marks) = (self.fleet.transport.batch(), Marks::default());
        let send = |report| self.send(encode, report, &mut batch, &mut marks);
        let endings: Vec<_> = reports.into_iter().map(send).collect();
        drop(batch);
        async move {
            let (mut keeps, mut refused) = (Vec::with_capacity(endings.len()), Vec::new());
            for Ending { local_ttl, sent } in endings {
                let is_kept = match sent {
                    Some((held, sent)) => self.conclude(held, sent, &mut marks, &mut refused).await,
                    None => true,
                };
                keeps.push(if is_kept { Keep::Yes(local_ttl) } else { Keep::No });
            }
            // A refused value must free its lease before the caller goes on, and maybe exits.
            let mut batch = self.fleet.transport.batch();
            let releases: Vec<_> = refused.iter().map(|lease| lease.release(&mut batch)).collect();
            drop(batch);
            for release in releases {
                let _ = release.await;
            }
            keeps
        }
    }

    fn send<V>(
        &self,
        encode: &Encode<V>,
        report: Report<'_, V>,
        batch: &mut Batch,
        marks: &mut Marks,
    ) -> Ending {
        let held = report
            .lease
            .map(|lease| *lease.handle.downcast::<HeldLease>().expect("this tier made it"));
        let (mut local_ttl, mut sealed, mut overrides) =
            (None, Some(long_gone()), Overrides::default());
        match report.result {
            Loaded::Failure => sealed = None,
            Loaded::Nothing => {}
            Loaded::Value(value, own_overrides) => {
                overrides = own_overrides;
                let load_began = held.as_ref().map_or_else(unix_now, |held| held.load_began);
                let now = unix_now().max(load_began);
                let deadlines = deadlines::deadlines(&self.expiry, &overrides, load_began..now);
                local_ttl = Some(self.local_ttl(held.is_some()).min(deadlines.expires - now));
                if held.is_some() && deadlines.gone_at > now {
                    match encode(value) {
                        Ok(value) => sealed = Some(seal(&value, &overrides, deadlines, now)),
                        Err(error) => self.warn(Counted::Unshared, &error),
                    }
                }
            }
        }
        let send = |held: HeldLease| {
            let sent = match sealed {
                Some(sealed) => Sent::Publication(
                    held.lease.publish(batch, sealed, held.witness.clone()),
                    marks.request(self, batch, &held.lease.name, tags(&overrides)),
                ),
                None => Sent::Release(held.lease.release(batch)),
            };
            (held, sent)
        };
        Ending { local_ttl, sent: held.map(send) }
    }

    /// `false` if an invalidation may have superseded the load.
    async fn conclude(
        &self,
        held: HeldLease,
        sent: Sent,
        marks: &mut Marks,
        refused: &mut Vec<Arc<ServerLease>>,
    ) -> bool {
        let (published, ids) = match sent {
            Sent::Publication(published, ids) => (published.await, ids),
            Sent::Release(released) => {
                if let Ok(Reply::Done(false)) = released.await {
                    self.lost_lease(&held, "had nothing to store");
                }
                return true;
            }
        };
        match published {
            Ok(Reply::Done(true)) => {}
            Ok(Reply::Late) => self.lost_lease(&held, "was stored all the same"),
            Ok(_) => {
                self.lost_lease(&held, "was not stored, as the key may have been invalidated");
                return false;
            }
            Err(error) => {
                self.warn(Counted::Unshared, &error);
                refused.extend((error.kind() == ErrorKind::Refused).then_some(held.lease));
            }
        }
        // A mark from the future is a wrong clock's, and must not stop all caching here.
        let mark = marks.latest(self, &ids).await.unwrap_or(0);
        !(held.load_began..=unix_now()).contains(&mark)
    }

    fn lost_lease(&self, held: &HeldLease, consequence: &str) {
        let took = unix_now().saturating_sub(held.load_began);
        let is_overlong = took > nanos(self.fleet.settings.renewal_limit);
        let load =
            if is_overlong { "a load that took longer than renewal_limit" } else { "a load" };
        let cause = Error::refused(format!("{load} had lost its lease, and {consequence}"));
        self.warn(Counted::LostLease, &cause);
    }
}
