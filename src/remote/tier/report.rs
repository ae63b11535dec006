//! After a loader has run: share its value, and free the lease however it ended.
//!
//! A value is stamped with generations from before its load began. Its tags are known only now, so
//! for a tag that was not read then, the log must show that its generation is still the same.

use std::sync::Arc;
use std::time::Duration;

use super::evidence::{Evidence, Home, Names, Record, RecordId, Records};
use super::holders::OwnHold;
use super::{Encode, Namespace, deadlines};
use crate::load::tier::{Keep, Loaded, Report};
use crate::remote::envelope::{Deadlines, Envelope, Proof, Stamp, TtlSource, UnixNanos, unix_now};
use crate::remote::lease::ServerLease;
use crate::remote::telemetry::Counted;
use crate::remote::transport::{Batch, Incarnation, Pending, Priority, Reply};
use crate::remote::{Error, ErrorKind, records};
use crate::runtime::time::nanos;
use crate::value::lifetime::{Overrides, Tags};

/// How long the tags of a value that could not be shared wait for the key's next load.
const HINT_KEEP: Duration = Duration::from_secs(600);

/// The handle in a `SharedLease`, with what the store had when the load began.
pub(super) struct HeldLease {
    pub lease: Arc<ServerLease>,
    pub hold: Arc<OwnHold>,
    pub witness: Vec<u8>,
    pub incarnation: Option<Incarnation>,
    pub home: Home,
    /// The namespace's, and those of the tags that the key's last value had.
    pub generations: Vec<(RecordId, Arc<Record>)>,
    pub spare: Option<Arc<Record>>,
    pub log: Option<Arc<Record>>,
    pub load_began: UnixNanos,
}

impl HeldLease {
    fn generation(&self, id: &RecordId) -> Option<Arc<Record>> {
        self.generations.iter().find(|(known, _)| known == id).map(|(_, record)| record.clone())
    }
}

/// A value that lacks only its stamp.
pub(super) struct Draft {
    pub value: Vec<u8>,
    pub tags: Option<Arc<Tags>>,
    pub ttl_source: TtlSource,
    pub deadlines: Deadlines,
    pub load_ended: UnixNanos,
}

impl Draft {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.tags.iter().flat_map(|tags| tags.iter().map(|tag| &**tag))
    }

    fn keep(&self) -> Duration {
        Duration::from_nanos(self.deadlines.gone_at - self.load_ended)
    }

    /// The generations that it names, each made to outlast it.
    pub fn lasting_records(&self, names: &Names, home: Home) -> Vec<RecordId> {
        names.of_value(home, self.tags()).iter().map(|id| id.outlasting(self.keep())).collect()
    }

    /// Its stored form, and how long the server is to keep it.
    pub fn seal(&self, proof: Proof, spare: Option<Proof>) -> (Vec<u8>, Duration) {
        let Self { ref value, ttl_source, deadlines, load_ended, .. } = *self;
        let load_millis = (load_ended - deadlines.load_began).div_ceil(1_000_000);
        let load_millis = load_millis.try_into().unwrap_or(u32::MAX);
        let stamp = Some(Stamp { ttl_source, load_millis, proof, spare });
        (Envelope { deadlines, stamp, tags: self.tags().collect(), value }.to_bytes(), self.keep())
    }

    /// No value, but its tags, which the key's next load then reads before it begins.
    fn hint(&self) -> (Vec<u8>, Duration) {
        let at = self.deadlines.load_began;
        let deadlines = Deadlines::default().shifted(1);
        // The value makes the head unlike any other.
        let (tags, value) = (self.tags().collect(), &at.to_be_bytes());
        (Envelope { deadlines, stamp: None, tags, value }.to_bytes(), HINT_KEEP)
    }
}

/// Replaces the old value with none.
pub(super) fn long_gone() -> (Vec<u8>, Duration) {
    (Envelope::default().to_bytes(), Duration::from_millis(1))
}

/// One result on its way to the server.
struct Ending {
    /// Those of the local copy.
    terms: Option<Overrides>,
    /// `None` for a load that had no shared lease.
    held: Option<HeldLease>,
    step: Step,
}

enum Step {
    /// Waits for the generations of tags that were not read before the load.
    Unproven(Draft, Vec<RecordId>),
    /// With the generations that the value names, which are being read again.
    Published(Pending, Vec<(RecordId, Arc<Record>)>),
    Released(Pending),
    /// A tag was invalidated during the load.
    Superseded(Pending),
    Local,
}

/// What is known of a load's tags.
enum TagHistory {
    Untouched(Vec<Arc<Record>>),
    Invalidated,
    Unknown(Error),
}

impl Namespace {
    /// The first requests go out at once, whether or not the future is polled.
    pub(super) fn report<V>(
        self: Arc<Self>,
        encode: &Encode<V>,
        reports: Vec<Report<'_, V>>,
    ) -> impl Future<Output = Vec<Keep>> + use<V> {
        let (mut batch, mut records) = (self.fleet.transport.batch(), Records::default());
        let begin = |report| self.begin(encode, report, &mut batch, &mut records);
        let mut endings: Vec<_> = reports.into_iter().map(begin).collect();
        drop(batch);
        async move {
            self.prove_all(&mut endings, &mut records).await;
            let (mut keeps, mut refused) = (Vec::with_capacity(endings.len()), Vec::new());
            for Ending { terms, held, step } in endings {
                let limit = self.local_limit(held.is_some());
                let is_kept = match held {
                    Some(held) => self.conclude(held, step, &mut records, &mut refused).await,
                    None => true,
                };
                keeps.push(if is_kept {
                    terms.map_or(Keep::Limited(limit), Keep::Yes)
                } else {
                    Keep::No
                });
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

    fn begin<V>(
        &self,
        encode: &Encode<V>,
        report: Report<'_, V>,
        batch: &mut Batch,
        records: &mut Records,
    ) -> Ending {
        let held =
            report.lease.map(|lease| *lease.0.downcast::<HeldLease>().expect("this tier made it"));
        let is_failure = matches!(report.result, Loaded::Failure);
        let (mut terms, mut draft) = (None, None);
        if let Loaded::Value(value, overrides) = report.result {
            let load_began = held.as_ref().map_or_else(unix_now, |held| held.load_began);
            let load_ended = unix_now().max(load_began);
            let deadlines = deadlines::deadlines(&self.expiry, &overrides, load_began..load_ended);
            let (ttl, limit) = (deadlines.expires - load_ended, self.local_ttl(held.is_some()));
            terms = Some(deadlines::local(overrides.clone(), ttl, limit));
            if held.is_some() && deadlines.gone_at > load_ended {
                let (ttl_source, tags) = (deadlines::ttl_source(&overrides), overrides.tags);
                let value = encode(value).inspect_err(|error| self.warn(Counted::Unshared, error));
                draft = value.ok().map(|value| Draft {
                    value,
                    tags,
                    ttl_source,
                    deadlines,
                    load_ended,
                });
            }
        }
        let step = match (&held, draft) {
            (None, _) => Step::Local,
            (Some(held), _) if is_failure => Step::Released(held.lease.release(batch)),
            (Some(held), None) => Step::Published(
                held.lease.publish(batch, long_gone(), held.witness.clone()),
                vec![],
            ),
            (Some(held), Some(draft)) => {
                let ids = self.names.of_value(held.home, draft.tags());
                if let Some(generations) = ids.iter().map(|id| held.generation(id)).collect() {
                    self.publish(held, &draft, generations, batch, records)
                } else {
                    let unread = ids.iter().filter(|id| held.generation(id).is_none());
                    records.request(batch, unread, Priority::FollowUp);
                    Step::Unproven(draft, ids)
                }
            }
        };
        Ending { terms, held, step }
    }

    fn publish(
        &self,
        held: &HeldLease,
        draft: &Draft,
        generations: Vec<Arc<Record>>,
        batch: &mut Batch,
        records: &mut Records,
    ) -> Step {
        let evidence = Evidence { generations, incarnation: held.incarnation };
        let spare = held.home.spare.zip(held.spare.clone());
        let spare = spare.map(|(copy, generation)| evidence.with(generation).proof(copy));
        let sealed = draft.seal(evidence.proof(held.home.copy), spare);
        let published = held.lease.publish(batch, sealed, held.witness.clone());
        let ids = draft.lasting_records(&self.names, held.home);
        records.request(batch, &ids, Priority::FollowUp);
        Step::Published(published, ids.into_iter().zip(evidence.generations).collect())
    }

    /// Takes every `Unproven` ending a step further.
    async fn prove_all(&self, endings: &mut [Ending], records: &mut Records) {
        // The log is read last: an invalidation writes it first, so it shows each that came before
        // the generations were read.
        let mut logs = Vec::new();
        for ending in &*endings {
            let (Some(held), Step::Unproven(_, ids)) = (&ending.held, &ending.step) else {
                continue;
            };
            for id in ids.iter().filter(|id| held.generation(id).is_none()) {
                let _ = records.get(id).await;
            }
            logs.push(self.names.of_log(held.home));
        }
        records.request(&mut self.fleet.transport.batch(), &logs, Priority::FollowUp);
        for log in &logs {
            let _ = records.get(log).await;
        }

        let mut batch = self.fleet.transport.batch();
        for ending in endings {
            let (Some(held), Step::Unproven(draft, ids)) = (&ending.held, &ending.step) else {
                continue;
            };
            ending.step = match self.prove(held, draft, ids, records).await {
                Ok(TagHistory::Untouched(all)) => {
                    self.publish(held, draft, all, &mut batch, records)
                }
                Ok(TagHistory::Invalidated) => Step::Superseded(held.lease.release(&mut batch)),
                Ok(TagHistory::Unknown(cause)) | Err(cause) => {
                    self.warn(Counted::Unshared, &cause);
                    let hint = held.lease.publish(&mut batch, draft.hint(), held.witness.clone());
                    Step::Published(hint, Vec::new())
                }
            };
        }
    }

    /// Every record that it needs has been read.
    async fn prove(
        &self,
        held: &HeldLease,
        draft: &Draft,
        ids: &[RecordId],
        records: &mut Records,
    ) -> Result<TagHistory, Error> {
        let log = records.get(&self.names.of_log(held.home)).await?;
        let earlier = held.log.as_ref().filter(|earlier| earlier.incarnation == log.incarnation);
        let (mut generations, mut is_proven) = (Vec::new(), true);
        for (id, tag) in ids.iter().zip([""].into_iter().chain(draft.tags())) {
            if let Some(known) = held.generation(id) {
                generations.push(known);
                continue;
            }
            let generation = records.get(id).await?;
            let was_logged = earlier.and_then(|earlier| {
                records::was_logged(&earlier.bytes, &log.bytes, records::tag_hash(tag))
            });
            let is_from_0_2 = records::is_unlogged(&generation.bytes);
            if was_logged == Some(true) {
                return Ok(TagHistory::Invalidated);
            } else if is_from_0_2 && records::time_of(&generation.bytes) >= held.load_began {
                // A time in the future is a wrong clock's, and must not stop all caching here.
                if records::time_of(&generation.bytes) <= unix_now() {
                    return Ok(TagHistory::Invalidated);
                }
                is_proven = false;
            }
            is_proven &= was_logged.is_some();
            generations.push(generation);
        }
        let cause = "the store cannot show that a load's tags were not invalidated while it ran";
        Ok(if is_proven {
            TagHistory::Untouched(generations)
        } else {
            TagHistory::Unknown(Error::refused(cause))
        })
    }

    /// `false` if an invalidation may have superseded the load.
    async fn conclude(
        &self,
        held: HeldLease,
        step: Step,
        records: &mut Records,
        refused: &mut Vec<Arc<ServerLease>>,
    ) -> bool {
        let (published, generations) = match step {
            Step::Published(published, generations) => (published.await, generations),
            Step::Released(released) => {
                if let Ok(Reply::Done(false)) = released.await {
                    self.lost_lease(&held, "had nothing to store");
                }
                return true;
            }
            Step::Superseded(released) => {
                let _ = released.await;
                return false;
            }
            Step::Unproven(..) | Step::Local => return true,
        };
        match published {
            Ok(Reply::Done(true)) => {}
            Ok(Reply::Late) => self.lost_lease(&held, "was stored all the same"),
            // The cache itself knows which of its loads to keep.
            Ok(_) if held.hold.is_passed_on() => {}
            Ok(_) => {
                self.lost_lease(&held, "was not stored, as the key may have been invalidated");
                return false;
            }
            Err(error) => {
                self.warn(Counted::Unshared, &error);
                refused.extend((error.kind() == ErrorKind::Refused).then_some(held.lease));
            }
        }
        for (id, named) in generations {
            if records.get(&id).await.is_ok_and(|now| now.bytes != named.bytes) {
                return false;
            }
        }
        true
    }

    fn lost_lease(&self, held: &HeldLease, consequence: &str) {
        if held.hold.is_passed_on() {
            return;
        }
        let took = unix_now().saturating_sub(held.load_began);
        let is_overlong = took > nanos(self.fleet.settings.renewal_limit);
        let load =
            if is_overlong { "a load that took longer than renewal_limit" } else { "a load" };
        let cause = Error::refused(format!("{load} had lost its lease, and {consequence}"));
        self.warn(Counted::LostLease, &cause);
    }
}
