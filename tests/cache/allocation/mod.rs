//! What each call asks of the allocator, and how large its future is.

mod entry_calls;
mod futures;
mod hits;
mod usual_miss;
