//! The one queue of loads that wait for a permit.
//!
//! It is first in, first out while its oldest caller has plenty of time. After that it is *behind*,
//! and the newest goes first: serving the oldest would start one load after another just as its
//! caller leaves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::ledger::LoadId;
use crate::runtime::signal::Signal;
use crate::runtime::time::Nanos;

/// How many loads are looked at for one that can still reach its caller.
const SEARCH: usize = 32;

/// Says whether a queued load has been given a permit, or has lost its place.
pub(crate) type Turn = Arc<Signal<bool>>;

/// What the queue knows of a load and its caller.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request {
    /// The name by which callers that join or leave the load know it.
    pub loader: u64,
    /// When the call began.
    pub since: Nanos,
    pub deadline: Nanos,
    /// The load goes on if its caller leaves, and so can fill the cache.
    pub outlives_caller: bool,
    /// Other callers are taking the key's old value, and count on this load to replace it in time.
    pub goes_first: bool,
    /// It queues however long the queue is.
    pub always_queues: bool,
}

/// What to expect of a load that begins now.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    pub now: Nanos,
    pub load_time: Nanos,
    /// How long callers stay, if some have left.
    pub patience: Option<Nanos>,
}

impl Request {
    fn has_used_half_its_time(&self, outlook: Outlook) -> bool {
        let time = self.deadline.saturating_sub(self.since);
        let time = outlook.patience.map_or(time, |patience| patience.min(time));
        outlook.now + outlook.load_time > self.since + time / 2
    }

    fn can_be_answered(&self, Outlook { now, load_time, patience }: Outlook) -> bool {
        // A caller that has outstayed the others' patience has more of its own.
        let leaves_at = patience.map(|patience| self.since + patience).filter(|at| *at >= now);
        now + load_time < leaves_at.map_or(self.deadline, |at| at.min(self.deadline))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    First,
    Awaited,
    /// Its callers have all left, so it could only fill the cache.
    Deserted,
}

/// A rank, and a number in the order of arrival.
type Place = (Rank, u64);

pub(super) struct Waiting {
    pub id: LoadId,
    pub request: Request,
    pub turn: Turn,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Place, Waiting>,
    places: BTreeMap<LoadId, Place>,
    loaders: BTreeMap<u64, LoadId>,
    arrivals: u64,
    /// The call whose load was started last, by when it began, and that load's place in the order.
    started: Option<(Nanos, u64)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether anybody waits for any of its loads.
    pub fn is_awaited(&self) -> bool {
        self.waiting.first_key_value().is_some_and(|((rank, _), _)| *rank != Rank::Deserted)
    }

    fn ranked(&self, rank: Rank) -> impl DoubleEndedIterator<Item = &Waiting> {
        self.waiting.range((rank, 0)..(rank, u64::MAX)).map(|(_, waiting)| waiting)
    }

    pub fn push(&mut self, waiting: Waiting) {
        self.place(if waiting.request.goes_first { Rank::First } else { Rank::Awaited }, waiting);
    }

    fn place(&mut self, rank: Rank, waiting: Waiting) {
        self.arrivals += 1;
        self.places.insert(waiting.id, (rank, self.arrivals));
        self.loaders.insert(waiting.request.loader, waiting.id);
        self.waiting.insert((rank, self.arrivals), waiting);
    }

    pub fn remove(&mut self, id: LoadId) -> Option<Waiting> {
        let waiting = self.waiting.remove(&self.places.remove(&id)?)?;
        self.loaders.remove(&waiting.request.loader);
        Some(waiting)
    }

    /// A load has started without queueing.
    pub fn note_started(&mut self, request: Request) {
        self.started = Some((request.since, self.arrivals + 1));
    }

    pub fn start(&mut self, id: LoadId) -> Option<Waiting> {
        let (_, arrival) = *self.places.get(&id)?;
        self.remove(id).inspect(|waiting| self.started = Some((waiting.request.since, arrival)))
    }

    /// Another load of the call whose load was started last. Half of its keys are no use to it.
    fn sibling(&self) -> Option<&Waiting> {
        let (since, arrival) = self.started?;
        let before = self.waiting.range((Rank::Awaited, 0)..(Rank::Awaited, arrival)).next_back();
        let after = self.waiting.range((Rank::Awaited, arrival)..(Rank::Deserted, 0)).next();
        let neighbours = before.into_iter().chain(after).map(|(_, waiting)| waiting);
        neighbours.into_iter().find(|waiting| waiting.request.since == since)
    }

    /// A new caller waits for the load. Where the newest go first that makes it the newest, so that
    /// a hot key is not buried.
    pub fn join(&mut self, loader: u64, stay: Range<Nanos>, outlook: Outlook) -> Option<()> {
        let id = *self.loaders.get(&loader)?;
        if self.places[&id].0 == Rank::Deserted || self.is_behind(outlook) {
            let mut waiting = self.remove(id)?;
            let request = &mut waiting.request;
            if request.outlives_caller {
                (request.since, request.deadline) =
                    (stay.start.max(request.since), stay.end.max(request.deadline));
            }
            self.push(waiting);
        }
        Some(())
    }

    /// The load's last caller has left.
    pub fn desert(&mut self, loader: u64) -> Option<()> {
        let id = *self.loaders.get(&loader)?;
        let Request { outlives_caller, goes_first, .. } = self.waiting[&self.places[&id]].request;
        if outlives_caller && !goes_first {
            let waiting = self.remove(id)?;
            self.place(Rank::Deserted, waiting);
        }
        Some(())
    }

    /// Makes room in a full queue, by a load whose callers have left or are likely to have. Only a
    /// call with plenty of time gets it, so a caller that loses its place takes nobody else's.
    pub fn give_way_to(&mut self, request: Request, outlook: Outlook) -> Option<Waiting> {
        let is_hopeless = |oldest: &&Waiting| {
            let has_left = |patience| outlook.now > oldest.request.since + 2 * patience;
            oldest.request.outlives_caller
                && !oldest.request.always_queues
                && outlook.patience.is_some_and(has_left)
                && !request.has_used_half_its_time(outlook)
        };
        let hopeless = || self.ranked(Rank::Awaited).next().filter(is_hopeless);
        let id = self.ranked(Rank::Deserted).next().or_else(hopeless)?.id;
        self.remove(id)
    }

    pub fn is_behind(&self, outlook: Outlook) -> bool {
        let oldest = self.ranked(Rank::Awaited).next();
        oldest.is_some_and(|oldest| oldest.request.has_used_half_its_time(outlook))
    }

    /// The load to start next. One that cannot reach a caller starts only if nothing better waits,
    /// and either the backend `is_idle`, or it `has_spare_room` and the load can fill the cache.
    pub fn next(&self, outlook: Outlook, has_spare_room: bool, is_idle: bool) -> Option<LoadId> {
        let newest = || self.ranked(Rank::Awaited).rev().take(SEARCH);
        let awaited = || match self.is_behind(outlook) {
            true => (self.sibling().into_iter().chain(newest()))
                .find(|one| one.request.can_be_answered(outlook)),
            false => self.ranked(Rank::Awaited).next(),
        };
        let hopeless = || {
            let is_worthwhile =
                |one: &&Waiting| is_idle || has_spare_room && one.request.outlives_caller;
            newest().chain(self.ranked(Rank::Deserted).next_back()).find(is_worthwhile)
        };
        Some(self.ranked(Rank::First).next().or_else(awaited).or_else(hopeless)?.id)
    }
}
