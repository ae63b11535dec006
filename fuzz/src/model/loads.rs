//! The steps that claim, load and wait.

use std::future::ready;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::{Claim, Item, LoadError, LoadOptions, Previous, Source, Waiter};

use super::reference::{Accept, Verdict};
use super::setup::{Nanos, Span, Terms};
use super::{World, id};
use crate::{Key, Value};

#[derive(Arbitrary, Debug)]
pub enum LoadStep {
    Claim,
    /// With one of the leases held, for whatever key.
    Settle(u8, Settle),
    Call {
        accept: Accept,
        takes: Option<Span>,
        answer: Option<(Terms, u8)>,
    },
    PlainCall {
        succeeds: bool,
    },
}

#[derive(Arbitrary, Debug)]
pub enum Settle {
    Publish(Terms, u8),
    Unchanged(Terms),
    Fail,
    Renew,
    Drop,
}

pub struct Waiting {
    waiter: Waiter<Value>,
    load: usize,
    /// The end of the lease, as it was when the waiter came.
    until: Nanos,
}

fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

impl World<'_> {
    pub(super) fn load_step(&mut self, key: Key, step: LoadStep) {
        match step {
            LoadStep::Claim => self.claim(key),
            LoadStep::Settle(which, settle) => {
                if let Some(which) = usize::from(which).checked_rem(self.leases.len()) {
                    self.settle(which, settle);
                }
            }
            LoadStep::Call { accept, takes, answer } => {
                self.call(key, accept, takes.map_or(0, Span::nanos), answer, false);
            }
            LoadStep::PlainCall { succeeds } => {
                self.call(key, Accept::Stale, 0, succeeds.then(|| (Terms::default(), 1)), true);
            }
        }
    }

    fn claim(&mut self, key: Key) {
        match (self.cache.claim(&key), self.model.claim(key, Accept::Stale)) {
            (Claim::Fresh(value), Verdict::Fresh(id))
            | (Claim::Stale(value), Verdict::Stale(id)) => {
                assert_eq!(value.id, id);
            }
            (Claim::Lease(lease), Verdict::Lead { load, previous }) => {
                assert_eq!(lease.previous().map(|previous| previous.value().id), previous);
                self.leases.push((load, lease));
            }
            (Claim::Wait(waiter), Verdict::Follow { load }) => {
                let until = self.model.loads[load].lease_end;
                self.waiters.push(Waiting { waiter, load, until });
            }
            (Claim::Wait(waiter), Verdict::BackOff { error }) => {
                assert_eq!(waiter.error().as_deref(), Some(&error));
                assert!(poll_once(waiter.wait_async()).is_pending());
            }
            (claim, verdict) => panic!("got {claim:?}, expected {verdict:?}"),
        }
    }

    fn settle(&mut self, which: usize, settle: Settle) {
        let (load, lease) = self.leases.swap_remove(which);
        match (settle, lease.previous().cloned()) {
            (Settle::Publish(terms, weight), _) => {
                let value = self.mint.value((weight % 6).into());
                let is_valid = self.model.publish(load, &value, terms);
                assert_eq!(lease.publish(terms.apply(value.into())), is_valid);
            }
            (Settle::Unchanged(terms), Some(previous)) => {
                let tags = self.model.value(*lease.key()).map_or([false; 2], |old| old.tags);
                let is_valid = self.model.publish(load, previous.value(), terms.with_tags(tags));
                assert_eq!(lease.publish(terms.apply(previous.unchanged())), is_valid);
            }
            (Settle::Fail, _) => {
                self.model.fail(load, load as u32);
                lease.fail(load as u32);
            }
            (Settle::Renew, _) => {
                assert_eq!(lease.renew(), self.model.renew(load));
                self.leases.push((load, lease));
            }
            (Settle::Drop | Settle::Unchanged(_), _) => self.model.release(load),
        }
    }

    /// A whole loading call, which is given up if it has to wait.
    fn call(
        &mut self,
        key: Key,
        accept: Accept,
        takes: Nanos,
        answer: Option<(Terms, u8)>,
        is_plain: bool,
    ) {
        let Self { cache, clock, model, mint, .. } = self;
        let answer = answer.map(|(terms, weight)| (mint.value((weight % 6).into()), terms));
        let served = |verdict| match verdict {
            Verdict::Fresh(id) => Poll::Ready(Ok((id, Source::Fresh))),
            Verdict::Stale(id) => Poll::Ready(Ok((id, Source::Stale))),
            Verdict::BackOff { error } => Poll::Ready(Err(LoadError::Failed(error.into()))),
            _ => Poll::Pending,
        };
        let (verdict, error) = (model.claim(key, accept), model.loads.len() as u32);
        let (mut expected, mut elapsed) = (served(verdict), 0);
        if let Verdict::Lead { load, .. } = verdict {
            elapsed = model.advance(takes);
            if model.is_in_doubt() {
                return;
            }
            expected = if let Some((value, terms)) = &answer {
                assert!(model.publish(load, value, *terms));
                Poll::Ready(Ok((value.id, Source::Loaded)))
            } else {
                model.fail(load, error);
                served(model.fall_back(key, accept).unwrap_or(Verdict::BackOff { error }))
            };
        }

        // Half the keys take the blocking form, unless it would never return.
        let blocks = key.is_multiple_of(2) && expected.is_ready();
        if is_plain {
            let load = || answer.map(|(value, _)| value).ok_or(error);
            let got = if blocks {
                Poll::Ready(cache.get_or_load(&key, load))
            } else {
                poll_once(cache.get_or_load_async(&key, || ready(load())))
            };
            return assert_eq!(got.map_ok(|value| value.id), expected.map_ok(|(id, _)| id));
        }
        let load = |old: Option<Previous<Value>>| {
            let Verdict::Lead { previous, .. } = verdict else { panic!("expected {verdict:?}") };
            assert_eq!(old.map(|old| old.value().id), previous);
            clock.advance(Duration::from_nanos(elapsed));
            answer.map(|(value, terms)| terms.apply(Item::new(value))).ok_or(error)
        };
        let options = match accept {
            Accept::Stale => LoadOptions::new(),
            Accept::Fresh => LoadOptions::new().fresh_only(),
            Accept::Reloaded => LoadOptions::new().reload(),
        };
        let got = if blocks {
            Poll::Ready(cache.get_or_load_with(&key, options, load))
        } else {
            poll_once(cache.get_or_load_with_async(&key, options, |old| ready(load(old))))
        };
        assert_eq!(got.map_ok(|served| (served.value.id, served.source)), expected);
    }

    /// A waiter is released when its load ends or the lease runs out, and no sooner.
    pub(super) fn check_waiters(&mut self) {
        self.waiters.retain(|Waiting { waiter, load, until }| {
            let timed_out = (*until <= self.model.now).then_some(None);
            let expected = self.model.loads[*load].outcome.or(timed_out);
            let got = poll_once(waiter.wait_async()).map(id);
            assert_eq!(got, expected.map_or(Poll::Pending, Poll::Ready), "a waiter");
            got.is_pending()
        });
    }
}
