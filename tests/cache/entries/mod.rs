//! The calls that need no loader, and the settings and types around them.

mod async_updates;
mod key_forms;
mod listener;
mod reads_and_writes;
mod settings;
mod stats;
mod types;
mod updates;
