//! The one queue of loads that wait for a permit.
//!
//! It is first in, first out while its oldest caller has plenty of time. After that it is *behind*,
//! and the newest goes first: serving the oldest would start one load after another just as its
//! caller leaves. A load that several callers wait for goes before those, since it serves them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::ledger::LoadId;
use crate::runtime::signal::Signal;
use crate::runtime::time::Nanos;

/// How many loads are looked at for one that can still reach its caller.
const SEARCH: usize = 32;

/// How many calls are remembered to have had only some of their loads started.
const STARTED_CALLS: usize = 8;
/// The next load of such a call is worth as much as one that so many callers have joined.
const SIBLING_WORTH: usize = 2;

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
    /// Its caller would rather leave it to a later one than begin it with little time left.
    pub yields: bool,
    /// How many keys it is for.
    pub keys: usize,
    /// Other callers are taking the key's old value, and count on this load to replace it in time.
    pub goes_first: bool,
    /// It queues however long the queue is.
    pub always_queues: bool,
}

/// A new caller of a load that has not begun.
pub(crate) struct Joiner {
    pub loader: u64,
    /// That of the caller's key. Only in a batch does it differ from `loader`.
    pub flight: u64,
    /// The load is now for at least so many keys.
    pub keys: usize,
    pub stay: Range<Nanos>,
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
    /// How many callers have joined it while the queue was behind.
    joiners: usize,
    /// Its flights whose callers have all left.
    deserted: BTreeSet<u64>,
}

impl Waiting {
    pub fn new(id: LoadId, request: Request, turn: Turn) -> Self {
        Self { id, request, turn, joiners: 0, deserted: BTreeSet::new() }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Place, Waiting>,
    places: BTreeMap<LoadId, Place>,
    loaders: BTreeMap<u64, LoadId>,
    arrivals: u64,
    /// The last calls that have had a load started, by when they began, with that load's place in
    /// the order.
    started: Vec<(Nanos, u64)>,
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
        self.remember_started(request.since, self.arrivals + 1);
    }

    pub fn start(&mut self, id: LoadId) -> Option<Waiting> {
        let (_, arrival) = *self.places.get(&id)?;
        self.remove(id).inspect(|waiting| self.remember_started(waiting.request.since, arrival))
    }

    fn remember_started(&mut self, since: Nanos, arrival: u64) {
        let mut started = std::mem::take(&mut self.started);
        started.retain(|call| call.0 != since && self.sibling(*call).is_some());
        started.truncate(STARTED_CALLS - 1);
        started.insert(0, (since, arrival));
        self.started = started;
    }

    /// Another load of a call that has had one started. Half of its keys are no use to it.
    fn sibling(&self, (since, arrival): (Nanos, u64)) -> Option<&Waiting> {
        let before = self.waiting.range((Rank::Awaited, 0)..(Rank::Awaited, arrival)).next_back();
        let after = self.waiting.range((Rank::Awaited, arrival)..(Rank::Deserted, 0)).next();
        let neighbours = before.into_iter().chain(after).map(|(_, waiting)| waiting);
        neighbours.into_iter().find(|waiting| waiting.request.since == since)
    }

    /// Where the newest go first, a new caller makes its load the newest, so that a hot key is not
    /// buried. Returns the load if it is to be left to that caller instead.
    pub fn join(&mut self, joiner: Joiner, outlook: Outlook) -> Option<Waiting> {
        let id = *self.loaders.get(&joiner.loader)?;
        let (place, is_behind) = (self.places[&id], self.is_behind(outlook));
        let Waiting { request, joiners, deserted, .. } = self.waiting.get_mut(&place)?;
        deserted.remove(&joiner.flight);
        request.keys = request.keys.max(joiner.keys);
        if place.0 != Rank::Deserted && !is_behind {
            return None;
        }
        *joiners = if place.0 == Rank::Deserted { 0 } else { *joiners + 1 };
        let Range { start: since, end: deadline } = joiner.stay;
        if request.outlives_caller {
            (request.since, request.deadline) =
                (since.max(request.since), deadline.max(request.deadline));
        } else if request.yields
            && deadline > request.deadline
            && request.has_used_half_its_time(outlook)
            && !(Request { since, deadline, ..*request }).has_used_half_its_time(outlook)
        {
            return self.remove(id);
        }
        let waiting = self.remove(id)?;
        self.push(waiting);
        None
    }

    /// The last caller of one of the load's flights has left.
    pub fn desert(&mut self, loader: u64, flight: u64) -> Option<()> {
        let id = *self.loaders.get(&loader)?;
        let Waiting { request, deserted, .. } = self.waiting.get_mut(&self.places[&id])?;
        deserted.insert(flight);
        if request.outlives_caller && !request.goes_first && deserted.len() >= request.keys {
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
            true => {
                let siblings = self.started.iter().rev().filter_map(|call| self.sibling(*call));
                (siblings.map(|one| (one, SIBLING_WORTH)))
                    .chain(newest().map(|one| (one, one.joiners)))
                    .filter(|(one, _)| one.request.can_be_answered(outlook))
                    .min_by_key(|(_, worth)| Reverse(*worth))
                    .map(|(one, _)| one)
            }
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
