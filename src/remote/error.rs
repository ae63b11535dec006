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

    pub(super) fn passing(mut self) -> Self {
        self.may_pass = true;
        self
    }

    /// Whether trying again for long is of use.
    pub(super) fn may_pass(&self) -> bool {
        self.may_pass || self.kind() == ErrorKind::Unavailable
    }

    pub(super) fn of_the_notice(mut self) -> Self {
        self.is_of_the_notice = true;
        self
    }

    pub(super) fn is_of_the_notice(&self) -> bool {
        self.is_of_the_notice
    }

    pub(super) fn endless_redirection() -> Self {
        Self::unavailable("the cluster's nodes keep redirecting a request")
    }
}
