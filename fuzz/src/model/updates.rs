//! The steps of an async update, between which any other step may come.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

use arbitrary::Arbitrary;
use herdless::RemovalCause::Invalidated;
use herdless::{Update, UpdateError};

use super::loads::poll_once;
use super::reference::Stored;
use super::setup::Terms;
use super::{World, id};
use crate::{Key, Value};

#[derive(Arbitrary, Debug)]
pub enum UpdateStep {
    Begin,
    /// One of those that are running, for whatever key. `None` cancels it.
    End(u8, Option<Decision>),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Decision {
    Keep,
    Remove,
    Set { keeps_deadline: bool },
    Item(Terms),
}

pub struct RunningUpdate<'c> {
    key: Key,
    load: usize,
    /// The fresh value that its closure was given.
    old: Option<Stored>,
    answer: Rc<Cell<Option<Update<Value>>>>,
    call: Pin<Box<dyn Future<Output = Result<Option<Value>, UpdateError>> + 'c>>,
}

impl World<'_> {
    pub(super) fn update_step(&mut self, key: Key, step: UpdateStep) {
        match step {
            UpdateStep::Begin => self.begin_update(key),
            UpdateStep::End(which, decision) => {
                if let Some(which) = usize::from(which).checked_rem(self.updates.len()) {
                    let update = self.updates.swap_remove(which);
                    let load = update.load;
                    if let Some(decision) = decision {
                        self.end_update(update, decision, which as u32);
                    }
                    self.model.release(load);
                }
            }
        }
    }

    /// An update that has to wait is given up.
    fn begin_update(&mut self, key: Key) {
        let is_next = self.updates.iter().all(|other| other.key != key);
        let load = is_next.then(|| self.model.claim_for_update(key)).flatten();
        let (old, answer, shown) = (self.model.fresh_entry(key), Rc::default(), Rc::default());
        let (to_take, to_show): (Rc<Cell<Option<_>>>, Rc<Cell<_>>) =
            (Rc::clone(&answer), Rc::clone(&shown));
        let mut call = Box::pin(self.cache.entry(key).update_async(move |current| {
            to_show.set(Some(id(current)));
            poll_fn(move |_| to_take.take().map_or(Poll::Pending, Poll::Ready))
        }));
        assert!(poll_once(&mut call).is_pending());
        assert_eq!(shown.get(), load.map(|_| old.map(|old| old.id)), "what the closure saw");
        self.updates.extend(load.map(|load| RunningUpdate { key, load, old, answer, call }));
    }

    fn end_update(&mut self, update: RunningUpdate, decision: Decision, weight: u32) {
        let RunningUpdate { key, load, old, answer, call } = update;
        let (model, value) = (&mut self.model, self.mint.value(weight + 1));
        answer.set(Some(match decision {
            Decision::Keep => Update::Keep,
            Decision::Remove => Update::Remove,
            Decision::Set { keeps_deadline: false } => Update::Set(value.clone()),
            Decision::Set { keeps_deadline: true } => Update::SetKeepingDeadline(value.clone()),
            Decision::Item(terms) => Update::SetItem(terms.apply(value.clone().into())),
        }));
        let expected = match decision {
            Decision::Keep => Ok(old.map(|old| old.id)),
            _ if !model.may_update(load) => Err(UpdateError::Superseded),
            Decision::Item(terms) if model.is_outdated(load, terms) => Err(UpdateError::Superseded),
            Decision::Remove => {
                model.remove(key, Invalidated);
                Ok(None)
            }
            Decision::Set { keeps_deadline } => {
                model.update(key, old, &value, keeps_deadline);
                Ok(Some(value.id))
            }
            Decision::Item(terms) => {
                model.insert(key, &value, terms);
                Ok((!terms.is_absent()).then_some(value.id))
            }
        };
        assert_eq!(poll_once(call).map_ok(id), Poll::Ready(expected));
    }
}
