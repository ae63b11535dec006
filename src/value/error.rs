//! Why a loading call has no value.

use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::value::flight::Fault;

/// Why a loading call has no value to return.
///
/// If the key has a stale value that the call may take, the call returns that instead of an error,
/// except for `Recursive` and `NotFound`.
///
/// This is a [`std::error::Error`] whenever the loader's error `E` implements `Debug` and
/// `Display`. So `E` may be a `String` or an `anyhow::Error`. For that reason it has no
/// [`source`](Error::source): call [`chained`](Self::chained) to get one.
///
/// | To get | Call |
/// |---|---|
/// | A reference to the loader's error | [`loader_error`](Self::loader_error) |
/// | An `Arc<E>`, whatever went wrong | [`into_shared`](Self::into_shared) |
/// | The loader's error and the cache's own as separate types | [`into_loader_error`](Self::into_loader_error) |
/// | An error whose `source` is the loader's, for anyhow or a `Box` | [`chained`](Self::chained), [`chained_dyn`](Self::chained_dyn) |
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// The loader returned this error. It is in an `Arc` because every caller of that load gets it,
    /// and so do those that come during the key's [backoff](crate::Builder::backoff).
    Failed(Arc<E>),
    /// The loader that this call waited for panicked.
    Panicked,
    /// The call [waited too long](crate::Builder::wait_timeout), or a background load [ran too
    /// long](crate::Loader::timeout).
    Timeout,
    /// Too many loads are [waiting to start](crate::Builder::max_queued_loads).
    Overloaded,
    /// A loader asked for the key that it is loading, directly or through other loaders.
    Recursive,
    /// The loader found that the key has no value. See [`Item::absent`](crate::Item::absent).
    NotFound,
    /// A background load could not run. Either the cache was [shut down](crate::Cache::shut_down),
    /// or the load's [`Task`](crate::Task) was dropped, as happens once its runtime has shut down.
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

    /// Returns the loader's error as `Ok`, and any of the cache's own, such as a timeout, as `Err`.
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
    /// Every variant but `Failed` is returned as it is, in a type that no longer mentions `E`.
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

    /// Returns the loader's error. If the call failed for another reason, such as a timeout,
    /// `convert` turns that reason into an `E`.
    ///
    /// If `E` is an `anyhow::Error` or a boxed error, pass `Into::into` as `convert`.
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
    /// Of an error that a loader's run ended with.
    pub(crate) fn to_fault(&self) -> Fault {
        match self {
            Self::Failed(error) => Fault::Error(error.clone()),
            Self::Timeout => Fault::Timeout,
            _ => Fault::Panicked,
        }
    }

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
/// [`LoadError::chained`] or [`LoadError::chained_dyn`].
///
/// Its message does not repeat the loader's, so a report that prints the whole chain of sources
/// shows that only once.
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
