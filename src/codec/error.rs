//! The error that a codec returns. The shared tier uses the same one for its own failures.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// A failure of a [`Codec`](super::Codec) or of the shared tier. Its message never holds a URL or a password.
#[derive(Clone, Debug)]
#[allow(dead_code, reason = "only the shared tier reads the flags")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    /// A refusal whose cause comes and goes, such as full memory.
    pub(crate) may_pass: bool,
    /// The store made the change, and only its notice failed.
    pub(crate) is_of_the_notice: bool,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL or a setting is not valid.
    Config,
    /// The server could not be reached, or gave no answer in time. The request may or may not
    /// have taken effect. Return this kind from a `Store` of your own to count a
    /// failure towards the circuit breaker.
    Unavailable,
    /// The server answered with a refusal: for example, the value is too large, memory is full,
    /// or a load's lease had been lost.
    Refused,
    /// A key or a value could not be encoded or decoded.
    Codec,
}

impl Error {
    /// Makes an error, for a `Store` or [`Codec`](super::Codec) of your own.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self { kind, message, may_pass: false, is_of_the_notice: false }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn codec(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Codec, message)
    }
}

/// Runs a user's codec or store, and makes its panic an error of `kind`.
pub(crate) fn catch_panic<T>(
    kind: ErrorKind,
    subject: &str,
    call: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(Error::new(kind, format_args!("{subject} panicked"))))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let class = match self.kind {
            ErrorKind::Config => "invalid fleet setting",
            ErrorKind::Unavailable => "the shared store is unavailable",
            ErrorKind::Refused => "the shared store refused",
            ErrorKind::Codec => "the codec failed",
        };
        write!(f, "{class}: {}", self.message)
    }
}

impl std::error::Error for Error {}
