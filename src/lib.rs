//! An in-process cache that turns a stampede into one load.
//!
//! A *stampede* is many callers finding the same key missing or expired, and each querying the
//! backend for it. Here one caller loads the key. The others get the old value, or wait for that
//! one load. Reads take no lock, and threads and async tasks on any executor share the same loads.
//!
//! ```
//! use std::time::Duration;
//!
//! let names = herdless::Cache::<u64, String>::builder(10_000)
//!     .ttl(Duration::from_secs(60))
//!     .stale_while_revalidate(Duration::from_secs(10))
//!     .build()?;
//! // However many threads ask for key 7 at once, only one runs its query.
//! let query = || Ok::<_, std::io::Error>("Ann".to_owned());
//! assert_eq!(names.get_or_load(&7, query)?, "Ann");
//! assert_eq!(names.get(&7).as_deref(), Some("Ann"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to start
//!
//! | To | See |
//! |---|---|
//! | Read, write and load with a closure | [`Cache`], [`Cache::get_or_load`] |
//! | Set TTLs, timeouts and limits, and serve old values | [`Builder`] |
//! | Refresh in the background, and warm up | [`LoadingCache`], [`Loader`] |
//! | Give one value or one call its own settings | [`Item`], [`LoadOptions`] |
//! | Load many keys with one query | [`Cache::get_or_load_many`], [`Loader::blocking_batch`] |
//! | Use a composite key, or a loader that may find nothing or cannot fail | [`Cache::entry`] |
//! | Get at a loader's error | [`LoadError`] |
//! | Run a load without a closure | [`Cache::claim`] |
//! | Test without sleeping | [`MockClock`] |
//!
//! The [manual] has guides to the settings, loading, eviction, memory and more, with
//! [recipes](manual::recipes) and a [glossary](manual::glossary).
//!
//! # Features
//!
//! All are off by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `tokio_spawner`, and `Clock::tokio` for tests with paused time |
//! | `metrics` | Each cache's statistics, reported to the `metrics` crate |
//! | `tracing` | A span around each load, and events for what goes wrong |
//! | `snapshot` | `Cache::save` and `Cache::restore`, which keep the values across a restart |
//! | `redis`, `redis-tls`, `memcached` | The `remote` module, with which several processes share one load through that server |
//! | `remote` | That module alone, for a server that you connect yourself |
//! | `json` | That module, and a codec that stores its values as JSON |

#![deny(unsafe_code)]

mod api;
#[cfg(any(feature = "remote", feature = "snapshot"))]
mod codec;
mod engine;
mod load;
#[cfg(any(doc, doctest))]
pub mod manual;
mod observe;
mod policy;
mod raw;
#[cfg(feature = "remote")]
pub mod remote;
mod runtime;
#[cfg(feature = "snapshot")]
pub mod snapshot;
mod value;

pub use api::builder::{BuildError, Builder};
pub use api::cache::{Cache, Iter, Pinned};
pub use api::entry::{AsKey, CacheEntry, Equivalent, LoadingEntry, ToKey, UpdateError};
pub use api::hash::{DefaultHasher, RandomState};
pub use api::key::BorrowedKey;
pub use api::loading::{Loader, LoadingCache, Progress, Schedule, WarmUp};
pub use engine::{EvictionPolicy, RemovalCause, Update};
pub use load::{Claim, Lease, LoadOptions, Waiter};
pub use runtime::task::Task;
#[cfg(feature = "tokio")]
pub use runtime::task::tokio_spawner;
pub use runtime::time::{Clock, MockClock};
#[cfg(feature = "snapshot")]
pub use snapshot::Restore;
pub use value::backend::{BackendState, ErrorMeaning};
pub use value::error::{ChainedError, LoadError};
pub use value::item::{Item, Previous, Served, Source};
pub use value::stats::Stats;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
