//! The cache under simulated traffic: named incidents, and seeded runs over random settings.
//! docs/simulator.md describes both.

mod checks;
mod named;
mod random_plan;
mod seeded;
mod sim;
mod whole_backend;
