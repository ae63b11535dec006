//! Why a loading call has no value.

use std::fmt;
use std::sync::Arc;

use crate::value::flight::Fault;

/// Why a loading call has no value. A call that may take a stale value gets
/// that instead, in every case but `Recursive`.
///
/// It is a [`std::error::Error`] whenever `E` can be printed, so `E` may be a
/// `String` or an `anyhow::Error`. Match on `Failed` to reach the loader's error.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// The loader's error, shared by every caller of that load and by those
    /// who come while the key backs off.
    Failed(Arc<E>),
    /// The loader that this call waited for panicked.
    Panicked,
    /// The call's deadline passed, or a cache-owned load ran out of time.
    Timeout,
    /// The queue behind the load cap is full.
    Overloaded,
    /// A loader asked for the key that it is loading.
    Recursive,
    /// The loader found that the key has no value.
    NotFound,
    /// The load could not run in the background: the cache was shut down, or the spawner
    /// dropped the load, as one does whose runtime has shut down.
    ShutDown,
}

impl<E: Send + Sync + 'static> LoadError<E> {
    /// `None` for the error of a loader with another error type.
    pub(crate) fn from_fault(fault: &Fault) -> Option<Self> {
        match fault {
            Fault::Error(error) => error.clone().downcast().ok().map(Self::Failed),
            Fault::Panicked => Some(Self::Panicked),
            Fault::Timeout => Some(Self::Timeout),
        }
    }
}

impl<E> Clone for LoadError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Failed(error) => Self::Failed(error.clone()),
            Self::Panicked => Self::Panicked,
            Self::Timeout => Self::Timeout,
            Self::Overloaded => Self::Overloaded,
            Self::Recursive => Self::Recursive,
            Self::NotFound => Self::NotFound,
            Self::ShutDown => Self::ShutDown,
        }
    }
}

impl<E: fmt::Display> fmt::Display for LoadError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The alternate form makes anyhow print its causes too.
            Self::Failed(error) => write!(f, "the load failed: {error:#}"),
            Self::Panicked => f.write_str("the loader panicked"),
            Self::Timeout => f.write_str("timed out waiting for a load"),
            Self::Overloaded => f.write_str("too many loads are waiting to start"),
            Self::Recursive => f.write_str("a loader asked for its own key"),
            Self::NotFound => f.write_str("the loader found no value for the key"),
            Self::ShutDown => f.write_str(
                "the load could not run: the cache or its spawner's runtime has shut down",
            ),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for LoadError<E> {}
