//! The public calls. Each checks its settings or hashes its key, and hands the work down.

#[cfg(doctest)]
mod bounds;
pub(crate) mod builder;
pub(crate) mod cache;
pub(crate) mod entry;
pub(crate) mod hash;
pub(crate) mod loading;
