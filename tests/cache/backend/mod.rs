//! The load cap, and what the cache makes of its backend as a whole.

mod cap;
mod health;
mod permits;
