//! One load across a fleet of processes, through Redis, memcached or a [`Store`] of your own.
//!
//! Open a [`Fleet`], and [`share`](Fleet::share) a cache with it. `docs/fleet.md` gives the
//! guarantees, each failure mode and the stored formats.

mod breaker;
mod codec;
mod cutoffs;
mod envelope;
mod errand;
mod error;
mod fleet;
mod hold;
mod link;
mod lock;
mod name;
mod notices;
mod store;
mod stores;
mod terms;
mod tier;

pub use codec::{Codec, MessagePack};
use cutoffs::Cutoffs;
pub use error::{Error, ErrorKind};
pub use fleet::{Fleet, FleetBuilder};
use hold::Backoff;
pub use lock::Lock;
pub use store::{Event, Store};
pub use stores::open_store;
pub use tier::FleetStats;
use tier::Tier;
