//! Why a loading call has no value.

use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::value::flight::Fault;

/// Why a loading call has no value. A call that may take a stale value gets
/// that instead, in every case but `Recursive` and `NotFound`.
///
/// It is a [`std::error::Error`] whenever `E` can be printed, so `E` may be a
/// `String` or an `anyhow::Error`.
///
/// | To get | Call |
/// |---|---|
/// | A look at the loader's error | [`loader_error`](Self::loader_error) |
/// | An `Arc<E>` in every case | [`into_shared`](Self::into_shared) |
/// | The loader's error and the cache's as two types | [`into_loader_error`](Self::into_loader_error) |
/// | An error whose `source` is the loader's, for anyhow or a `Box` | [`chained`](Self::chained), [`chained_dyn`](Self::chained_dyn) |
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// The loader's error, shared by every caller of that load and by those
    /// who come while the key backs off.
    Failed(Arc<E>),
    /// The loader that this call waited for panicked.
    Panicked,
    /// The call's deadline passed, or a background load ran out of time.
    Timeout,
    /// Too many loads are [waiting to start](crate::Builder::max_queued_loads).
    Overloaded,
    /// A loader asked for the key that it is loading, directly or through other loaders.
    Recursive,
    /// The loader found that the key has no value. See [`Item::absent`](crate::Item::absent).
    NotFound,
    /// The load could not run in the background: the cache was shut down, or the spawner
    /// dropped the load. A spawner does that once its runtime has shut down.
    ShutDown,
}

impl<E> LoadError<E> {
    /// The loader's error, if that is why the call failed.
    ///
    /// ```
    /// # let cache = herdless::Cache::<u32, u32>::new(10);
    /// let error = cache.get_or_load(&7, || Err("no route")).unwrap_err();
    /// assert_eq!(error.loader_error(), Some(&"no route"));
    /// ```
    pub fn loader_error(&self) -> Option<&E> {
        if let Self::Failed(error) = self { Some(error) } else { None }
    }

    /// Separates the loader's error from the cache's own.
    ///
    /// ```
    /// # use std::{convert::Infallible, io, sync::Arc};
    /// # use herdless::{Cache, LoadError};
    /// #[derive(Debug, thiserror::Error)]
    /// enum AppError {
    ///     #[error(transparent)]
    ///     Disk(Arc<io::Error>),
    ///     #[error(transparent)]
    ///     Cache(LoadError<Infallible>),
    /// }
    ///
    /// # let cache = Cache::<u32, u32>::new(10);
    /// let result = cache
    ///     .get_or_load(&7, || Err(io::Error::other("bad block")))
    ///     .map_err(|error| error.into_loader_error().map_or_else(AppError::Cache, AppError::Disk));
    /// assert!(matches!(result, Err(AppError::Disk(_))));
    /// ```
    ///
    /// # Errors
    /// Every variant but `Failed` comes back unchanged, in a type that does not name `E`.
    pub fn into_loader_error(self) -> Result<Arc<E>, LoadError<Infallible>> {
        Err(match self {
            Self::Failed(error) => return Ok(error),
            Self::Panicked => LoadError::Panicked,
            Self::Timeout => LoadError::Timeout,
            Self::Overloaded => LoadError::Overloaded,
            Self::Recursive => LoadError::Recursive,
            Self::NotFound => LoadError::NotFound,
            Self::ShutDown => LoadError::ShutDown,
        })
    }

    /// The loader's error. Any other failure, such as a timeout, is made an `E` by `convert`.
    ///
    /// `Into::into` will do for `convert` if `E` is an `anyhow::Error` or a boxed error.
    ///
    /// ```
    /// # use std::{io, sync::Arc};
    /// # let cache = herdless::Cache::<u32, u32>::new(10);
    /// let result: Result<u32, Arc<io::Error>> = cache
    ///     .get_or_load(&7, || Err(io::ErrorKind::NotFound.into()))
    ///     .map_err(|error| error.into_shared(io::Error::other));
    /// assert_eq!(result.unwrap_err().kind(), io::ErrorKind::NotFound);
    /// ```
    pub fn into_shared(self, convert: impl FnOnce(LoadError<Infallible>) -> E) -> Arc<E> {
        self.into_loader_error().unwrap_or_else(|own| Arc::new(convert(own)))
    }

    /// The same error, with the loader's as its [`source`](Error::source). After `?` into anyhow
    /// or a boxed error, the loader's error and its causes can then be downcast.
    ///
    /// ```
    /// # use std::io;
    /// # use herdless::{Cache, LoadError};
    /// fn size(cache: &Cache<u32, u32>) -> anyhow::Result<u32> {
    ///     let load = || Err(io::Error::from(io::ErrorKind::NotFound));
    ///     Ok(cache.get_or_load(&7, load).map_err(LoadError::chained)?)
    /// }
    ///
    /// let error = size(&Cache::new(10)).unwrap_err();
    /// let cause = error.root_cause().downcast_ref::<io::Error>();
    /// assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::NotFound));
    /// ```
    pub fn chained(self) -> ChainedError<E>
    where
        E: Error + 'static,
    {
        ChainedError { error: self, as_source: |error| error }
    }

    /// As [`chained`](Self::chained), for a loader that returns an `anyhow::Error` or a
    /// `Box<dyn Error + Send + Sync>`. The source is the error inside it.
    ///
    /// ```
    /// # use std::{error::Error, num::ParseIntError};
    /// # let cache = herdless::Cache::<u32, u32>::new(10);
    /// let load = || anyhow::Ok("seven".parse()?);
    /// let error = cache.get_or_load(&7, load).unwrap_err().chained_dyn();
    /// assert!(error.source().is_some_and(|source| source.is::<ParseIntError>()));
    /// ```
    pub fn chained_dyn(self) -> ChainedError<E>
    where
        E: AsRef<dyn Error + Send + Sync>,
    {
        ChainedError { error: self, as_source: |error| error.as_ref() }
    }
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

// No `source`: that would need `E: Error`, which `String` and `anyhow::Error` are not.
impl<E: fmt::Debug + fmt::Display> Error for LoadError<E> {}

/// A [`LoadError`] whose [`source`](Error::source) is the loader's error. From
/// [`LoadError::chained`].
///
/// Its message leaves out the loader's, which a report of the whole chain prints next.
pub struct ChainedError<E> {
    error: LoadError<E>,
    as_source: fn(&E) -> &(dyn Error + 'static),
}

impl<E> ChainedError<E> {
    /// The error that this was made from.
    pub fn load_error(&self) -> &LoadError<E> {
        &self.error
    }
}

impl<E> Clone for ChainedError<E> {
    fn clone(&self) -> Self {
        Self { error: self.error.clone(), as_source: self.as_source }
    }
}

impl<E: fmt::Debug> fmt::Debug for ChainedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<E> fmt::Display for ChainedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.error.clone().into_loader_error() {
            Ok(_) => f.write_str("the load failed"),
            Err(own) => own.fmt(f),
        }
    }
}

impl<E: fmt::Debug> Error for ChainedError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.error.loader_error().map(self.as_source)
    }
}
