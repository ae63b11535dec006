//! The record of a run, and the questions that both the tests and the example ask of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use herdless::BackendState;

use super::plan::{Victims, WriteKind};
use super::schedule::Request;
use super::{Key, Millis, Serial};

/// The cached value. It records where it came from, so that its callers can be checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub key: Key,
    /// It reflects every write before this event, and none after.
    pub read: Serial,
    pub loaded_at: Millis,
    /// It came from a query, and not from a write.
    pub is_loaded: bool,
    /// The request whose own loader fetched it.
    pub loaded_by: Option<usize>,
    pub is_tagged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Backend,
    Timeout,
    Overloaded,
    Recursive,
    /// A panic, or an error for which the simulator gives no cause.
    Unexpected,
}

pub type Answer = Result<Row, Failure>;

/// One try of a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub request: Request,
    pub serial: Serial,
    pub began: Millis,
    pub ended: Millis,
    pub answers: Vec<Answer>,
    /// No retry follows.
    pub is_last: bool,
}

impl Call {
    pub fn is_served(&self) -> bool {
        self.answers.iter().all(Result::is_ok)
    }

    pub fn latency(&self) -> Millis {
        self.ended - self.began
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.answers.iter().flatten()
    }

    /// Whether it took any time, for another reason than running its own loader.
    pub fn has_waited(&self) -> bool {
        self.latency() > 0 && !self.rows().any(|row| row.loaded_by == Some(self.request.id))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub keys: Vec<Key>,
    pub sent: Millis,
    /// Those of the fault that struck it, if one did.
    pub victims: Option<Victims>,
    /// When the backend was done with it, whether or not its loader was still there.
    pub answered: Option<Millis>,
    /// When its loader returned or was dropped.
    pub loader_end: Millis,
    /// The events during which its loader ran.
    pub loader_serials: Range<Serial>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub kind: WriteKind,
    pub key: Key,
    pub at: Millis,
    pub serial: Serial,
}

impl Write {
    /// Whether a call that begins after this write must not get `row`.
    fn outdates(&self, row: &Row, request: &Request) -> bool {
        self.kind.covers(self.key, row.key)
            && match self.kind {
                // These two leave the old value to be served until a new one is there.
                WriteKind::Refresh => false,
                WriteKind::MarkStale => request.is_fresh_only,
                WriteKind::InvalidateTag => row.is_tagged,
                _ => true,
            }
    }
}

/// What the cache thought of its backend at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    pub at: Millis,
    pub state: BackendState,
    pub limit: Option<u64>,
}

/// Each list is in the order in which its events began.
#[derive(Debug, PartialEq)]
pub struct Report {
    pub calls: Vec<Call>,
    pub queries: Vec<Query>,
    pub writes: Vec<Write>,
    pub views: Vec<View>,
}

impl Report {
    /// The last try of each request.
    pub fn outcomes(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| call.is_last)
    }

    pub fn calls_for(&self, key: Key) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| call.request.keys.contains(&key))
    }

    pub fn queries_for(&self, key: Key) -> impl Iterator<Item = &Query> {
        self.queries.iter().filter(move |query| query.keys.contains(&key))
    }

    /// The ids of the requests that were served, with nothing that had been invalidated.
    pub fn served(&self) -> BTreeSet<usize> {
        let ids = |call: &Call| (call.is_last && call.is_served()).then_some(call.request.id);
        let outdated = self.outdated().filter_map(|(call, _)| ids(call)).collect();
        &self.calls.iter().filter_map(ids).collect::<BTreeSet<_>>() - &outdated
    }

    /// The share of the requests ending in this time that were served.
    pub fn share_served(&self, during: Range<Millis>) -> f64 {
        let calls = || self.outcomes().filter(|call| during.contains(&call.ended));
        calls().filter(|call| call.is_served()).count() as f64 / calls().count() as f64
    }

    /// How many of the queries that were answered in this time reached a caller.
    pub fn useful_queries(&self, during: Range<Millis>) -> usize {
        let rows = self.calls.iter().flat_map(Call::rows);
        let rows = rows.filter(|row| during.contains(&row.loaded_at));
        rows.map(|row| row.read).collect::<BTreeSet<_>>().len()
    }

    /// The most queries that the backend had at once, whether or not their loaders were still there.
    pub fn most_queries(&self) -> usize {
        let mut open = Vec::<&Query>::new();
        let counts = self.queries.iter().map(|query| {
            open.retain(|other| other.answered.is_none_or(|answered| answered > query.sent));
            open.push(query);
            open.len()
        });
        counts.max().unwrap_or(0)
    }

    /// The call that began last, of those that were not served.
    pub fn last_failure(&self) -> Option<&Call> {
        self.calls.iter().rfind(|call| !call.is_served())
    }

    /// The writes between two events.
    pub fn writes_in(&self, serials: Range<Serial>) -> impl Iterator<Item = &Write> {
        let first = self.writes.partition_point(|write| write.serial < serials.start);
        self.writes[first..].iter().take_while(move |write| write.serial < serials.end)
    }

    /// The calls that got a row which was invalidated before they began, each with that write.
    pub fn outdated(&self) -> impl Iterator<Item = (&Call, &Write)> {
        self.calls.iter().filter_map(|call| {
            let write = call.rows().find_map(|row| {
                let mut since = self.writes_in(row.read + 1..call.serial);
                since.find(|write| write.outdates(row, &call.request))
            });
            Some((call, write?))
        })
    }

    /// The most loaders that ran at once for one key, leaving out those older than `lease`.
    pub fn most_loaders_of_a_key(&self, lease: Millis) -> usize {
        let mut running = BTreeMap::<Key, Vec<&Query>>::new();
        let mut most = 0;
        for query in &self.queries {
            for key in &query.keys {
                let loaders = running.entry(*key).or_default();
                loaders.retain(|other| other.runs_beside(query) && query.sent - other.sent < lease);
                loaders.push(query);
                most = most.max(loaders.len());
            }
        }
        most
    }

    /// The most loaders that ran at once, leaving out those older than `overdue` at the time.
    pub fn most_loaders(&self, overdue: impl Fn(Millis) -> Millis) -> usize {
        let mut running = Vec::<&Query>::new();
        let counts = self.queries.iter().map(|query| {
            let overdue = overdue(query.sent);
            running.retain(|other| other.runs_beside(query) && query.sent - other.sent <= overdue);
            running.push(query);
            running.len()
        });
        counts.max().unwrap_or(0)
    }
}

impl Query {
    pub fn runs_beside(&self, later: &Self) -> bool {
        self.loader_serials.contains(&later.loader_serials.start)
    }
}
