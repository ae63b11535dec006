//! Who loads a key, who waits, and what each caller gets.

mod abandonment;
mod absence;
mod background;
mod backoff;
mod batches;
mod bulk;
mod bulk_options;
mod claim;
mod failures;
mod late_results;
mod leases;
mod loader_shapes;
mod nesting;
mod options;
mod owned_loader;
mod private;
mod refresh;
mod sharing;
mod warm_up;
