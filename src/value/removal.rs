//! Why a value left.

/// Why a value left the cache, as the [removal listener](crate::Builder::removal_listener) is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RemovalCause {
    /// It was past its TTL and both stale windows, or unused for its time to idle. Such a value
    /// counts as expired even if a write or an invalidation is what removed it.
    Expired,
    /// The cache needed its room, or it was heavier than the whole capacity.
    Evicted,
    /// An insert, an update or a load brought a new value for its key.
    Replaced,
    /// A call such as [`invalidate`](crate::Cache::invalidate) removed it, or a loader found that
    /// its key no longer has a value.
    Invalidated,
}
