//! One load across a fleet of processes, through Redis, memcached or a [`Store`] of your own.
//!
//! Open a [`Fleet`], and [`share`](Fleet::share) a cache with it. The
//! [guide](crate::manual::fleet) gives the guarantees and each failure mode.

// Requests flow down from `tier` (one cache) and `lock`, through `lease`, to `transport` (a queue
// and a circuit breaker for each server), and then to one of the `stores` or to the user's.

mod background;
mod envelope;
mod error;
mod fleet;
mod lease;
mod lock;
mod name;
mod records;
mod store;
mod stores;
mod telemetry;
mod tier;
mod transport;

use crate::codec;
#[cfg(feature = "json")]
pub use codec::Json;
pub use codec::{Codec, MessagePack};
pub use error::{Error, ErrorKind};
pub use fleet::{Fleet, FleetBuilder};
pub use lock::Lock;
pub use store::{Event, Store};
pub use stores::open_store;
pub use telemetry::FleetStats;
