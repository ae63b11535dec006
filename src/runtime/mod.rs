//! What the cache needs of its surroundings: atomics, time, waiting and threads.

pub(crate) mod fork;
pub(crate) mod housekeeper;
pub(crate) mod owner;
pub(crate) mod park;
pub(crate) mod pool;
pub(crate) mod signal;
pub(crate) mod succession;
pub(crate) mod sync;
pub(crate) mod task;
pub(crate) mod time;
pub(crate) mod util;
