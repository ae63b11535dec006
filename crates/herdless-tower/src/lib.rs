#![doc = include_str!("../README.md")]

mod body;
mod directives;
mod entry;
mod exchange;
mod fields;
mod key;
mod layer;
mod policy;
mod purge;
mod reply;
mod request;
mod settings;

pub use body::CacheBody;
pub use entry::Entry;
pub use herdless;
pub use key::Key;
pub use layer::{CacheLayer, CacheService, ResponseFuture, cache_builder};
pub use purge::UrlError;
