//! An in-process cache that turns a stampede into one load.
//!
//! When a key is missing or expired, one caller loads it. The others take the
//! old value, or wait for that one load. Reads take no lock, and
//! threads and tasks on any executor share the same loads.
//!
//! # Where to start
//!
//! | To | See |
//! |---|---|
//! | Read, write and load with a closure | [`Cache`], [`Cache::get_or_load`] |
//! | Set TTLs, timeouts and limits, and serve old values | [`Builder`] |
//! | Refresh in the background, and warm up | [`LoadingCache`], [`Loader`] |
//! | Give one value or one call its own settings | [`Item`], [`LoadOptions`] |
//! | Use a composite key, or a loader that may find nothing | [`Cache::entry`] |
//! | Drive a load by hand | [`Cache::claim`] |
//! | Test without sleeping | [`MockClock`] |
//!
//! The [manual] has guides to the settings, loading, eviction, memory and more.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | Fresh | Within its time to live (TTL) |
//! | Stale | Past its TTL, but within a *stale window*, where a loading call may still serve it |
//! | Loading call | A call that runs a loader if it has to, such as [`Cache::get_or_load`] |
//! | Lease | One caller's right to load a key, for a [limited time](Builder::lease) |
//! | Backoff | The [pause](Builder::backoff) between the loads of a key that keeps failing |
//! | Load cap | The [limit](Builder::max_concurrent_loads) on loaders that run at once |
//! | Upkeep | The [work](Cache::maintain) that a background thread does every second |
//!
//! # Features
//!
//! All are off by default.
//!
//! - `tokio`: `tokio_spawner`, for a [`Loader`] that runs on tokio, and `Clock::tokio`.
//! - `metrics`, `tracing`: each cache reports to those crates.
//! - `redis`, `redis-tls`, `memcached`: the `remote` module, for one load across
//!   processes. The `remote` feature is that module without a store, and `json` adds a codec to it.

#![deny(unsafe_code)]

mod api;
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
mod value;

pub use api::builder::{BuildError, Builder};
pub use api::cache::{Cache, Iter, Pinned};
pub use api::entry::{AsKey, CacheEntry, Equivalent, LoadingEntry, ToKey, UpdateError};
pub use api::hash::{DefaultHasher, RandomState};
pub use api::loading::{Loader, LoadingCache, Progress, Schedule, WarmUp};
pub use engine::{EvictionPolicy, RemovalCause, Update};
pub use load::{Claim, Lease, LoadOptions, Waiter};
pub use runtime::task::Task;
#[cfg(feature = "tokio")]
pub use runtime::task::tokio_spawner;
pub use runtime::time::{Clock, MockClock};
pub use value::error::{ChainedError, LoadError};
pub use value::item::{Item, Previous, Served, Source};
pub use value::stats::Stats;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
