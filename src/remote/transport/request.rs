//! What the tier asks of a server, and the interface of the code that asks it in batches.
// Only the built-in stores use all of it.
#![cfg_attr(not(any(feature = "redis", feature = "memcached")), allow(dead_code))]

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::remote::envelope::{head, is_blank};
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
    /// Gives the stored `Value`, unless its [`head`] is `seen`: the caller has found that one of
    /// no use. Otherwise tries for the lease, and gives `Won`, or `Done(false)` if it is held.
    Claim {
        owner: u128,
        lease: Duration,
        seen: Vec<u8>,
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
    Invalidate {
        notice: Notice,
    },
    /// Replaces the value and removes the lease, whoever holds it.
    Write {
        value: Vec<u8>,
        keep: Duration,
        notice: Notice,
    },
    /// Stores `mark` for good, unless the stored one sorts after it.
    Raise {
        mark: String,
        notice: Option<Notice>,
    },
}

#[derive(Clone)]
pub(in crate::remote) struct Notice {
    pub channel: Arc<str>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::remote) enum Reply {
    Value(Option<Vec<u8>>),
    Done(bool),
    /// `witness` is the head of what is stored now, or empty if the store keeps no placeholders.
    Won {
        witness: Vec<u8>,
    },
    /// The value was stored, though its lease had been lost.
    Late,
    /// Not carried out: the name belongs to another server, which the driver now knows.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Moved,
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

    pub fn into_value(self) -> Option<Vec<u8>> {
        match self {
            Self::Value(value) => value,
            _ => None,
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

    /// The server's label in metrics and traces.
    fn address(&self, server: usize) -> String;

    /// The number of servers that fail and restart without replicas or any knowledge of each
    /// other, so that each needs its own copy of a mark.
    fn independent_servers(&self) -> Option<usize> {
        None
    }

    /// Whether names pass from server to server, so that a mark cannot be kept beside the values
    /// that it concerns.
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
    owner: u128,
    lease: Duration,
    seen: &[u8],
    step: &dyn Fn(Op) -> RequestResult,
) -> RequestResult {
    let is_unseen = |value: &Vec<u8>| !is_blank(value) && head(value) != seen;
    let unseen = || Ok::<_, Error>(step(Op::Get)?.into_value().filter(is_unseen));
    let release = || step(Op::Release { owner });
    if let Some(value) = unseen()? {
        return Ok(Reply::Value(Some(value)));
    }
    if !step(Op::Acquire { owner, lease }).inspect_err(|_| _ = release())?.is_done() {
        return Ok(Reply::Done(false));
    }
    // The last holder may have published between the read and the lease.
    match unseen() {
        Ok(None) => Ok(Reply::Won { witness: Vec::new() }),
        found => release().and(found).map(Reply::Value),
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
