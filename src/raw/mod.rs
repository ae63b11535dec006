//! Entries, the table that links them, and the memory that they live in.
//!
//! All of the crate's `unsafe` is here. No safe item that is visible outside this folder can
//! cause undefined behaviour, whatever its caller does:
//!
//! - An entry is reached only through a pin, and the references borrow that pin. The few that
//!   outlast a pin, for a listener or a predicate, borrow a hold.
//! - A state word changes only through a [`Writer`](table::Writer), which retires what the
//!   change displaces. It panics if it is given an entry of another table.
//! - User code may panic, block or call the cache at any point where it runs.
//!
//! # Who may touch an entry
//!
//! An entry is *unshared* until a slot or a state word leads to it, and *shared* from then on.
//! The thread whose compare-and-swap unlinks it retires it. Once its grace period and every hold
//! on it have ended it is *unreachable*, as it is when its table is dropped.
//!
//! | Field | While unshared | While shared | Once unreachable |
//! |---|---|---|---|
//! | `state` | Its maker writes it | Anyone pinned loads it, and a writer changes it by compare-and-swap | The destroyer loads it, to see if there is a value |
//! | `hash`, `info`, `key`, `detail`, `extras` | Its maker writes them | Anyone pinned or holding reads them; nobody writes | The destroyer drops them |
//! | `value` | Its maker writes it, unless the entry is a placeholder | While the word says placeholder, only the holder of the shard's lock touches it. After that, as `key` | The destroyer drops it, if there is one |
//! | `access`, `last_used` | Its maker writes them | Anyone pinned loads and stores them, relaxed | Nobody |
//!
//! A stale or loading word owns one count of the record that it names. The winner of the
//! compare-and-swap that displaces the word takes that count over, and retires it.

#![allow(unsafe_code)]

pub(crate) mod entry;
pub(crate) mod reclaim;
pub(crate) mod state;
pub(crate) mod table;
