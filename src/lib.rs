#![doc = include_str!("../README.md")]

#[cfg(doctest)]
mod bounds;
mod builder;
mod cache;
mod counters;
mod engine;
mod entry;
mod flight;
mod hash;
mod housekeeper;
mod item;
mod lifetime;
mod load;
mod loading;
mod observe;
mod owner;
mod park;
mod policy;
mod reclaim;
#[cfg(feature = "remote")]
pub mod remote;
mod signal;
mod state;
mod stats;
mod sync;
mod table;
mod time;
mod util;

pub use builder::{BuildError, Builder};
pub use cache::{Cache, Pinned};
pub use engine::{RemovalCause, Update};
pub use hash::{DefaultHasher, RandomState};
pub use item::{Item, Previous, Served, Source};
pub use load::{Claim, Lease, LoadError, LoadOptions, Waiter};
#[cfg(feature = "tokio")]
pub use loading::tokio_spawner;
pub use loading::{Loader, LoadingCache, Progress, Schedule, Task, WarmUp};
pub use stats::Stats;
pub use time::{Clock, MockClock};

#[cfg(doctest)]
#[doc = include_str!("../docs/observability.md")]
mod observability_page {}

#[cfg(all(doctest, feature = "remote"))]
#[doc = include_str!("../docs/fleet.md")]
mod fleet_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/settings.md")]
mod settings_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/migrating.md")]
mod migrating_page {}
