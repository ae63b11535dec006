//! The least-recently-used order.
//!
//! A hit cannot reorder a list, since it writes only to its entry. So entries wait in the queue of
//! the last use that the policy knows of, and one that comes to the front with a later use goes back.
//! A hand sees all those queues as one, in the place of probation.

use super::hand::PROBATION;
use super::node::Node;
use super::{Era, Handle, Residents, Turn};

impl Turn<'_> {
    pub(super) fn push_used(&mut self, handle: Handle, last_use: Era) {
        self.hand.push(PROBATION, Node::new(handle).with_last_use(last_use), true);
    }

    pub(super) fn least_recent<R: Residents>(&mut self, residents: &mut R) -> Option<R::Entry> {
        // Bounded, or busy readers could keep the search going for ever.
        let mut reprieves = None;
        loop {
            let Some(node) = self.pop(PROBATION, true) else {
                self.gather().then_some(())?;
                continue;
            };
            let Some(entry) = residents.find(node.handle()) else { continue };
            let (access, is_loading) = (residents.access(entry), residents.is_loading(entry));
            let reprieves = reprieves.get_or_insert(self.hand.size() + 1);
            if *reprieves == 0 || (access.count() == 0 && !is_loading) {
                return Some(entry);
            }
            *reprieves -= 1;
            residents.set_access(entry, access.with_count(0));
            let now = self.policy.era();
            self.push_used(node.handle(), now.back(if is_loading { 0 } else { access.idle(now) }));
        }
    }
}
