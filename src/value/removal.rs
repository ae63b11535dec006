//! Why a value left.

/// Why a value left the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RemovalCause {
    /// It was past its TTL and every stale window, or idle for too long.
    Expired,
    /// The cache was full, or the value alone outweighed its capacity.
    Evicted,
    /// An insert, an update or a load took its place.
    Replaced,
    /// A call removed it.
    Invalidated,
}
