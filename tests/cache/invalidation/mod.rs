//! Writes and invalidations, against stored values and running loads.

mod early_write;
mod races;
mod running_loads;
mod tags;
mod two_loaders;
