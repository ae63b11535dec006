//! The guard of a ticket.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Backend, Ending, Ticket, Turn};

/// The right to run a loader, or a place in the queue for it. Dropping it passes it on.
pub(crate) struct Permit<'c> {
    backend: Cow<'c, Arc<Backend>>,
    /// `None` only once it has moved to another guard.
    ticket: Option<Ticket>,
    turn: Option<Turn>,
    /// What the backend is told if the permit is dropped now.
    pub ending: Ending,
}

impl<'c> Permit<'c> {
    pub fn new(backend: &'c Arc<Backend>, ticket: Ticket, turn: Option<Turn>) -> Self {
        Self { backend: Cow::Borrowed(backend), ticket: Some(ticket), turn, ending: Ending::Unused }
    }

    /// What to wait for before running, if anything.
    pub fn turn(&self) -> Option<&Turn> {
        self.turn.as_ref()
    }

    /// Whether it had to queue, and loads that have callers still do.
    pub fn is_in_demand(&self) -> bool {
        self.turn.is_some() && self.backend.is_in_demand()
    }

    /// Has the load count as beginning now, if a permit is free to exchange this one for.
    pub fn restart(&mut self) {
        let new = self.backend.try_enter(self.backend.clock.now());
        if let Some(old) = new.and_then(|new| self.ticket.replace(new)) {
            self.backend.leave(old, Ending::Unused);
        }
    }

    pub fn detach(mut self) -> Permit<'static> {
        let (backend, ticket) = (Cow::Owned(Arc::clone(&self.backend)), self.ticket.take());
        Permit { backend, ticket, turn: self.turn.take(), ending: self.ending }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.backend.leave(ticket, self.ending);
        }
    }
}
