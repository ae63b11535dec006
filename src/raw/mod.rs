//! Entries, the table that links them, and the memory that they live in.

pub(crate) mod entry;
pub(crate) mod reclaim;
pub(crate) mod state;
pub(crate) mod table;
