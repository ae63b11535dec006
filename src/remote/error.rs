//! What goes wrong between a process and the shared store.

use std::fmt;

pub(super) use crate::codec::error::catch_panic;
pub use crate::codec::error::{Error, ErrorKind};

impl Error {
    pub(super) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(super) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(super) fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(super) fn endless_redirection() -> Self {
        Self::unavailable("the cluster's nodes keep redirecting a request")
    }
}
