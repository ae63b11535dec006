//! Hooks for this project's fuzzers and stress tests. No part of the API.

use super::Cache;

#[doc(hidden)]
impl<K: Eq, V, S> Cache<K, V, S> {
    /// Panics if an internal invariant is broken. Shows `visit` every key, with
    /// its value unless it is a placeholder. No other call may be in progress.
    pub fn check_invariants(&self, visit: impl FnMut(&K, Option<&V>)) {
        self.engine().check(visit);
    }

    /// Runs `work` with the upkeep thread held off. `work` may still call `maintain`.
    pub fn without_upkeep<R>(&self, work: impl FnOnce() -> R) -> R {
        self.engine().without_upkeep(work)
    }
}
