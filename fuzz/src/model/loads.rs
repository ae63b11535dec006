//! The steps that claim, load and wait.

use std::future::ready;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::{Claim, Item, LoadError, LoadOptions, Previous, Source, Waiter};

use super::reference::{Accept, Claimant, Verdict};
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
        answer: Answer,
    },
    /// With no options, which most states take several of to reach.
    PlainCall {
        succeeds: bool,
    },
}

/// What a call's loader returns. An outer `None` is an error.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Answer {
    Item(Option<(Terms, u8)>),
    Value {
        succeeds: bool,
    },
    /// Whether it finds a row.
    Optional(Option<bool>),
    Certain,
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
    /// The last has the lease.
    loads: Vec<usize>,
    /// The end of the lease, as it was when the waiter came.
    until: Nanos,
    /// How many tag invalidations there had been by then.
    tags_invalidated: usize,
}

pub fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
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
                self.call(key, accept, takes.map_or(0, Span::nanos), answer);
            }
            LoadStep::PlainCall { succeeds } => {
                self.call(key, Accept::Stale, 0, Answer::Value { succeeds });
            }
        }
    }

    fn claim(&mut self, key: Key) {
        match (self.cache.claim(&key), self.model.claim(key, Accept::Stale, Claimant::Manual)) {
            (Claim::Fresh(value), Verdict::Fresh(id))
            | (Claim::Stale(value), Verdict::Stale(id)) => {
                assert_eq!(value.id, id);
            }
            (Claim::Lease(lease), Verdict::Lead { load, previous }) => {
                assert_eq!(lease.previous().map(|previous| previous.value().id), previous);
                self.leases.push((load, lease));
            }
            (Claim::Wait(waiter), Verdict::Follow { leader }) => {
                let (loads, until) = (self.model.joinable(key), self.model.loads[leader].lease_end);
                let tags_invalidated = self.model.invalidated_tags.len();
                self.waiters.push(Waiting { waiter, loads, until, tags_invalidated });
            }
            (Claim::Wait(waiter), Verdict::BackOff { error }) => {
                assert_eq!(waiter.error().as_deref(), Some(&error));
                assert!(poll_once(waiter.wait_async()).is_pending());
            }
            (Claim::Wait(waiter), Verdict::Paused) => {
                assert_eq!(waiter.error::<u32>(), None);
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
                let old = self.model.loads[load].previous_terms;
                let is_valid = self.model.publish(load, previous.value(), terms.added_to(old));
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
            (Settle::Drop | Settle::Unchanged(_), _) => self.model.abandon(load),
        }
    }

    /// A whole loading call, which is given up if it has to wait.
    fn call(&mut self, key: Key, accept: Accept, takes: Nanos, answer: Answer) {
        let Self { cache, clock, model, mint, .. } = self;
        let (loaded, claimant) = match answer {
            Answer::Item(item) => (item, Claimant::Call),
            Answer::Value { succeeds } => (succeeds.then(|| (Terms::default(), 1)), Claimant::Call),
            Answer::Optional(row) => {
                let terms = |is_found| if is_found { Terms::default() } else { Terms::absent() };
                (row.map(|is_found| (terms(is_found), 1)), Claimant::Call)
            }
            Answer::Certain => (Some((Terms::default(), 1)), Claimant::CertainCall),
        };
        let loaded = loaded.map(|(terms, weight)| (mint.value((weight % 6).into()), terms));
        let served = |verdict| match verdict {
            Verdict::Fresh(id) => Poll::Ready(Ok((id, Source::Fresh))),
            Verdict::Stale(id) => Poll::Ready(Ok((id, Source::Stale))),
            Verdict::BackOff { error } => Poll::Ready(Err(LoadError::Failed(error.into()))),
            _ => Poll::Pending,
        };
        let (verdict, error) = (model.claim(key, accept, claimant), model.loads.len() as u32);
        let (mut expected, mut elapsed) = (served(verdict), 0);
        if let Verdict::Lead { load, .. } = verdict {
            elapsed = model.advance(takes);
            if model.is_in_doubt() {
                return;
            }
            expected = if let Some((value, terms)) = &loaded {
                assert!(model.publish(load, value, *terms));
                let found = (!terms.is_absent()).then_some((value.id, Source::Loaded));
                Poll::Ready(found.ok_or(LoadError::NotFound))
            } else {
                model.fail(load, error);
                served(model.fall_back(key, accept).unwrap_or(Verdict::BackOff { error }))
            };
        }

        let load = || {
            assert!(matches!(verdict, Verdict::Lead { .. }), "expected {verdict:?}");
            clock.advance(Duration::from_nanos(elapsed));
            loaded.ok_or(error)
        };
        let options = match accept {
            Accept::Stale => LoadOptions::new(),
            Accept::Fresh => LoadOptions::new().fresh_only(),
            Accept::Reloaded => LoadOptions::new().reload(),
        };
        // Half the keys take the blocking form, unless it would never return.
        let blocks = key.is_multiple_of(2) && expected.is_ready();
        let entry = cache.entry(key).options(options);
        let got = match answer {
            Answer::Item(_) => {
                let load = |old: Option<Previous<Value>>| {
                    if let Verdict::Lead { previous, .. } = verdict {
                        assert_eq!(old.map(|old| old.value().id), previous);
                    }
                    load().map(|(value, terms)| terms.apply(Item::new(value)))
                };
                let got = if blocks {
                    Poll::Ready(cache.get_or_load_with(&key, options, load))
                } else {
                    poll_once(cache.get_or_load_with_async(&key, options, |old| ready(load(old))))
                };
                return assert_eq!(got.map_ok(|served| (served.value.id, served.source)), expected);
            }
            Answer::Value { .. } => {
                let load = || load().map(|(value, _)| value);
                match (blocks, accept) {
                    (true, Accept::Stale) => Poll::Ready(cache.get_or_load(&key, load)),
                    (false, Accept::Stale) => {
                        poll_once(cache.get_or_load_async(&key, || ready(load())))
                    }
                    (true, _) => Poll::Ready(entry.get_or_load(load)),
                    (false, _) => poll_once(entry.get_or_load_async(|| ready(load()))),
                }
            }
            Answer::Optional(_) => {
                let load = || load().map(|(value, terms)| (!terms.is_absent()).then_some(value));
                let got = if blocks {
                    Poll::Ready(entry.get_or_load_optional(load))
                } else {
                    poll_once(entry.get_or_load_optional_async(|| ready(load())))
                };
                assert!(!matches!(got, Poll::Ready(Err(LoadError::NotFound))));
                got.map(|result| result?.ok_or(LoadError::NotFound))
            }
            Answer::Certain => {
                let load = || load().unwrap().0;
                if blocks {
                    Poll::Ready(Ok(entry.get_or_insert_with(load)))
                } else {
                    poll_once(entry.get_or_insert_with_async(|| ready(load()))).map(Ok)
                }
            }
        };
        assert_eq!(got.map_ok(|value| value.id), expected.map_ok(|(id, _)| id));
    }

    /// A waiter is released when one of its loads brings a value, the last ends or the lease runs out, and no sooner.
    pub(super) fn check_waiters(&mut self) {
        self.waiters.retain(|Waiting { waiter, loads, until, tags_invalidated }| {
            let timed_out = (*until <= self.model.now).then_some(None);
            let outcome = |&load: &usize| self.model.loads[load].outcome_for(*tags_invalidated);
            let first_good = loads.iter().find_map(|load| outcome(load)?).map(Some);
            let expected = first_good.or(loads.last().and_then(outcome)).or(timed_out);
            let got = poll_once(waiter.wait_async()).map(id);
            assert_eq!(got, expected.map_or(Poll::Pending, Poll::Ready), "a waiter");
            got.is_pending()
        });
    }
}
