//! Plain data: values with their overrides, deadlines, load records, errors and statistics.

pub(crate) mod backend;
pub(crate) mod error;
pub(crate) mod flight;
pub(crate) mod history;
pub(crate) mod item;
pub(crate) mod lifetime;
pub(crate) mod removal;
pub(crate) mod stats;
