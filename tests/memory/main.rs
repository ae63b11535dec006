//! What waits to be freed is bounded, and user code holds up nobody else.

mod async_listener;
mod bound;
mod crowd;
mod reentry;
mod scans;
mod small;
mod support;
mod tasks;
mod user_code;
