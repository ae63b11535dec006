//! Entries, the table that links them, and the memory that they live in.
//!
//! All of the crate's `unsafe` is here. No safe item that is visible outside this folder can
//! cause undefined behaviour, whatever its caller does:
//!
//! - An entry is reached through a *pin*, and every reference to it borrows both that pin and
//!   the table. A listener or predicate runs under no pin, so its references borrow a *hold*,
//!   which keeps just those entries allocated.
//! - Callers cannot make a state word, or pair one with another entry. They get a
//!   [`Found`](table::Found) from a lookup and hand it to a [`Writer`](table::Writer), whose
//!   compare-and-swap fails if the word has changed since.
//! - A writer panics if it is given an entry of another table, and cannot leave its thread.
//! - Every closure and destructor that runs here may panic, block or call the table again.
//!   Forgetting a pin or a hold leaks memory, and forgetting a vacancy blocks its shard.
//!
//! Outside itself this folder relies on the primitives in `runtime::sync`, on `contain_panic`
//! catching every panic, and on the clock's horizon never exceeding `NO_TICK`.
//!
//! # Who may touch an entry
//!
//! An entry goes through three stages:
//!
//! 1. *Unshared*: one writer is building it, and no slot or state word leads to it yet.
//! 2. *Shared*: other threads may have found it. The thread that moves its slot past it
//!    *retires* it, but it stays shared until the pins of that moment and all holds on it end.
//! 3. *Unreachable*: those have ended, or the table is being dropped. One thread destroys it:
//!    the one that has the stripe into which it was retired, or the one that drops the table.
//!
//! | Field | Unshared | Shared | Unreachable |
//! |---|---|---|---|
//! | `state` | The builder writes it | Any pinned thread loads it. A writer changes it, and any pinned thread may mark an unseen word as seen, by compare-and-swap only | The destroyer loads it, to see if there is a value |
//! | `hash`, `info`, `key`, `detail`, `extras` | The builder writes them | Nobody writes them. Any thread with a pin or hold reads them, and the stripe that is waiting for a hold reads the weight | The destroyer drops them |
//! | `value` | The builder writes it, unless the entry is a placeholder | Until it has a value, only a pinned thread touches it that has its first lease or, if it never had one, the lock of its home bucket. From then on, as `key` | The destroyer drops it, if there is one |
//! | `access`, `last_used` | The builder writes them | Any pinned thread loads and changes them, relaxed | Nobody touches them |
//!
//! A word that names a history or a flight owns one count of its `Arc`.
//! The thread whose compare-and-swap displaces the word takes that count over, and retires it.
//! Marking a word as seen leaves the count with it, and filling an unseen one keeps it for the next miss.
//!
//! A shared entry may also move to another cell, but only once no thread has a reference to it:
//! see `table/compact.rs`. So nothing may keep the address of an entry that has a value past its
//! pin or hold.

#![allow(unsafe_code)]

pub(crate) mod entry;
pub(crate) mod fork;
pub(crate) mod lock;
pub(crate) mod reclaim;
pub(crate) mod state;
pub(crate) mod table;
