//! What the tier asks of a server, and the interface of the code that asks it in batches.
// Only the built-in stores use all of it.
#![cfg_attr(not(any(feature = "redis", feature = "memcached")), allow(dead_code))]

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::remote::envelope::{head, is_blank};
use crate::remote::records::{Kind, TagHash};
use crate::remote::{Error, Event};

#[derive(Clone)]
pub(in crate::remote) struct Request {
    pub name: Arc<str>,
    pub op: Op,
    /// Overrides the server that the name belongs to. See [`Driver::independent_servers`].
    pub server: Option<usize>,
}

/// Each is safe to send twice, as a retry on a new connection may.
#[derive(Clone)]
pub(in crate::remote) enum Op {
    /// Gives `Value`.
    Get,
    /// Gives the stored `Value`, unless the caller has seen it. Otherwise tries for the lease, and
    /// gives `Won` or `Busy`.
    Claim(Claim),
    /// The first step of a write: takes the lease from whoever holds it. Gives `Won`, or `Busy` if
    /// another was quicker.
    Seize {
        owner: u128,
        lease: Duration,
    },
    /// Gives a record as a `Value`. One that is missing is created, and kept for `keep`.
    Ensure {
        kind: Kind,
        keep: Duration,
        /// Whether one that exists is to be kept that long too.
        extends: bool,
    },
    /// As `Store::acquire`. This and all that follow give `Done`.
    Acquire {
        owner: u128,
        lease: Duration,
    },
    Renew {
        owner: u128,
        lease: Duration,
    },
    /// Removes the owner's placeholder too.
    Release {
        owner: u128,
    },
    /// Without the lease it still stores the value, and gives `Late`, if the stored head is
    /// `witness`. That proves that nothing has invalidated or replaced it since the claim.
    Publish {
        owner: u128,
        value: Vec<u8>,
        keep: Duration,
        witness: Vec<u8>,
    },
    /// The second step of a write. It does nothing without the lease, so one that arrives late
    /// cannot replace a later change.
    Write {
        owner: u128,
        value: Vec<u8>,
        keep: Duration,
        notice: Notice,
    },
    /// Removes the value and the lease, whoever holds it.
    Invalidate {
        notice: Option<Notice>,
    },
    /// Sends a notice, and changes nothing.
    Announce {
        notice: Notice,
    },
    /// Replaces a generation with the next.
    Advance {
        keep: Duration,
    },
    /// Appends to a tag log, if there is one.
    Log {
        tag: TagHash,
        keep: Duration,
    },
}

#[derive(Clone)]
pub(in crate::remote) struct Claim {
    pub owner: u128,
    pub lease: Duration,
    /// The [`head`] of a stored value that the caller has found of no use.
    pub seen: Vec<u8>,
    /// A holder from whom the lease may be taken.
    pub oust: Option<u128>,
}

#[derive(Clone)]
pub(in crate::remote) struct Notice {
    pub channel: Arc<str>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::remote) enum Reply {
    Value(Found),
    Done(bool),
    /// `witness` is the head of what is stored now, or empty if the store keeps no placeholders.
    Won {
        witness: Vec<u8>,
        incarnation: Option<Incarnation>,
    },
    /// Another holds the lease. Not every store says who.
    Busy {
        holder: Option<u128>,
    },
    /// The value was stored, though its lease had been lost.
    Late,
    /// Not carried out: the name belongs to another server, which the driver now knows.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Moved,
}

/// Stands for one unbroken history of a server's data. It changes whenever the server may have gone
/// back to older data, as after a restart or a failover.
pub(in crate::remote) type Incarnation = u64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::remote) struct Found {
    pub bytes: Option<Vec<u8>>,
    /// That of the server which answered, if it says.
    pub incarnation: Option<Incarnation>,
}

pub(in crate::remote) type RequestResult = Result<Reply, Error>;

/// How often a request may be `Moved` before it fails.
pub(in crate::remote) const MAX_MOVES: u32 = 8;

impl Request {
    pub fn new(name: &Arc<str>, op: Op) -> Self {
        Self { name: name.clone(), op, server: None }
    }

    /// The size of the value that it carries.
    pub fn bytes(&self) -> usize {
        match &self.op {
            Op::Publish { value, .. } | Op::Write { value, .. } => value.len(),
            _ => 0,
        }
    }
}

impl Reply {
    pub fn is_done(&self) -> bool {
        *self == Self::Done(true)
    }

    pub fn into_found(self) -> Found {
        match self {
            Self::Value(found) => found,
            _ => Found::default(),
        }
    }

    /// For a store that keeps no placeholders and names no holders.
    pub fn of_claim(is_won: bool, incarnation: Option<Incarnation>) -> Self {
        if is_won {
            Self::Won { witness: Vec::new(), incarnation }
        } else {
            Self::Busy { holder: None }
        }
    }
}

/// Carries out requests on one or more servers, which it numbers from 0.
pub(in crate::remote) trait Driver: Send + Sync + 'static {
    /// Whether a batch takes about as many round trips as one request.
    fn is_pipelined(&self) -> bool {
        true
    }

    /// Does not block.
    fn server_of(&self, name: &str) -> usize;

    /// Whether [`server_of`](Self::server_of) can tell yet. A first request finds out.
    fn knows_server_of(&self, _name: &str) -> bool {
        true
    }

    /// The database that holds the names, where several share the channels.
    fn database(&self) -> Option<u32> {
        None
    }

    /// The server's label in metrics and traces.
    fn address(&self, server: usize) -> String;

    /// The number of servers that fail and restart without replicas or any knowledge of each
    /// other, so that each needs its own generations and log.
    fn independent_servers(&self) -> Option<usize> {
        None
    }

    /// Whether names pass from server to server, so that a generation cannot be kept beside the
    /// values that name it.
    fn is_cluster(&self) -> bool {
        false
    }

    /// Blocks, and gives an outcome for each request. The outer error means that this server did
    /// not answer, and nothing else counts against its health.
    fn run(
        &self,
        server: usize,
        batch: &[&Request],
        watch: &Watch,
    ) -> Result<Vec<RequestResult>, Error>;

    /// As [`Store::listen`](crate::remote::Store::listen).
    fn listen(&self, _channel: &str, _on_event: OnEvent<'_>) -> Result<(), Error> {
        Ok(())
    }
}

pub(in crate::remote) type OnEvent<'a> = &'a mut dyn FnMut(Event<'_>) -> ControlFlow<()>;

/// Carries out an [`Op::Claim`] as separate steps, where the store cannot do it as one. It stores
/// no placeholder, and frees the lease again unless it gives `Won`.
pub(in crate::remote) fn claim_in_steps(
    &Claim { owner, lease, ref seen, oust }: &Claim,
    step: &dyn Fn(Op) -> RequestResult,
) -> RequestResult {
    let read = || step(Op::Get).map(Reply::into_found);
    let is_unseen = |found: &Found| {
        found.bytes.as_ref().is_some_and(|value| !is_blank(value) && head(value) != seen)
    };
    let release = |owner| step(Op::Release { owner });
    let found = read()?;
    if is_unseen(&found) {
        return Ok(Reply::Value(found));
    }
    oust.map(release).transpose()?;
    if !step(Op::Acquire { owner, lease }).inspect_err(|_| _ = release(owner))?.is_done() {
        return Ok(Reply::of_claim(false, None));
    }
    // The last holder may have published between the read and the lease.
    match read() {
        Ok(found) if !is_unseen(&found) => Ok(Reply::of_claim(true, found.incarnation)),
        found => release(owner).and(found).map(Reply::Value),
    }
}

/// When a call that has no timeout of its own began, so that the watchdog can give up on it.
#[derive(Default)]
pub(in crate::remote) struct Watch(Mutex<Option<Instant>>);

impl Watch {
    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        *self.0.lock() = Some(Instant::now());
        let result = call();
        self.stop();
        result
    }

    pub fn stop(&self) {
        *self.0.lock() = None;
    }

    pub fn is_overdue(&self, timeout: Duration) -> bool {
        self.0.lock().is_some_and(|start| start.elapsed() >= timeout)
    }
}
