//! The specification's calls, made on a real cache.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use herdless::{Claim, Lease, MockClock, Waiter};

use super::spec::{Answer, Name, News, Op};
use crate::fixture::{self, Bell, Cache};
use crate::token::Token;

const KEY: u32 = 0;
const OTHER_KEY: u32 = 100;

struct Outage;

pub struct Real {
    pub cache: Cache,
    pub clock: MockClock,
    leases: RefCell<BTreeMap<Name, Rc<Lease<Token, Token>>>>,
    waiters: RefCell<BTreeMap<Name, Watch>>,
}

impl Real {
    pub fn new((cache, clock): (Cache, MockClock)) -> Self {
        Self { cache, clock, leases: RefCell::default(), waiters: RefCell::default() }
    }

    pub fn call(&self, op: Op) -> Answer {
        let (cache, key) = (&self.cache, Token::new(KEY));
        match op {
            Op::Get => return Answer::Got(fixture::get(cache, KEY)),
            Op::Claim(name) => {
                let answer = self.claim(name);
                if answer == Answer::Wait {
                    self.call(Op::Wait(name));
                }
                return answer;
            }
            Op::Wait(name) => {
                let mut watch = self.waiters.borrow_mut().remove(&name).expect("it has joined");
                watch.poll();
                self.waiters.borrow_mut().insert(name, watch);
            }
            Op::Publish(name) => {
                let publish = |lease: Lease<_, _>| Answer::Bool(lease.publish(Token::new(name)));
                return self.take(name).map_or(Answer::Skipped, publish);
            }
            Op::Fail(name) | Op::Drop(name) => match self.take(name) {
                Some(lease) if op == Op::Fail(name) => lease.fail(Outage),
                Some(lease) => drop(lease),
                None => return Answer::Skipped,
            },
            Op::Renew(name) => {
                let lease = self.leases.borrow().get(&name).cloned();
                return lease.map_or(Answer::Skipped, |lease| Answer::Bool(lease.renew()));
            }
            Op::Mark => return Answer::Bool(cache.mark_stale(&key)),
            Op::Insert(value) => cache.insert(key, Token::new(value)),
            Op::Invalidate => return Answer::Bool(cache.invalidate(&key)),
            Op::Evict => cache.insert(Token::new(OTHER_KEY), Token::new(0)),
        }
        Answer::Done
    }

    /// A caller that is told to wait joins the load, but does not park yet.
    pub fn claim(&self, name: Name) -> Answer {
        match self.cache.claim(&Token::new(KEY)) {
            Claim::Fresh(value) => Answer::Fresh(value.label()),
            Claim::Stale(value) => Answer::Stale(value.label()),
            Claim::Lease(lease) => {
                let previous = lease.previous().map(|previous| previous.value().label());
                self.leases.borrow_mut().insert(name, Rc::new(lease));
                Answer::Lease { previous }
            }
            Claim::Wait(waiter) => {
                self.waiters.borrow_mut().insert(name, Watch::new(waiter));
                Answer::Wait
            }
        }
    }

    /// Makes the running load one that somebody has waited for.
    pub fn join_unwatched(&self) {
        fixture::waiter(&self.cache, KEY);
    }

    pub fn news(&self) -> BTreeMap<Name, News> {
        self.waiters.borrow_mut().iter_mut().map(|(&name, watch)| (name, watch.news())).collect()
    }

    fn take(&self, name: Name) -> Option<Lease<Token, Token>> {
        let lease = self.leases.borrow_mut().remove(&name)?;
        Some(Rc::into_inner(lease).expect("no renewal races with the end of its own lease"))
    }
}

/// A task that waits.
struct Watch {
    waiter: Rc<Waiter<Token>>,
    task: Pin<Box<dyn Future<Output = Option<Token>>>>,
    result: Poll<Option<Name>>,
    bell: Option<Arc<Bell>>,
}

impl Watch {
    fn new(waiter: Waiter<Token>) -> Self {
        let waiter = Rc::new(waiter);
        let shared = waiter.clone();
        let task = Box::pin(async move { shared.wait_async().await });
        Self { waiter, task, result: Poll::Pending, bell: None }
    }

    fn poll(&mut self) {
        let (bell, waker) = Bell::new();
        let result = self.task.as_mut().poll(&mut Context::from_waker(&waker));
        (self.result, self.bell) = (result.map(|value| value.map(|v| v.label())), Some(bell));
    }

    fn news(&mut self) -> News {
        if self.result.is_pending() {
            let is_asleep = self.bell.as_ref().is_some_and(|bell| !bell.has_rung());
            self.poll();
            assert!(!(is_asleep && self.result.is_ready()), "a waiter was left asleep");
        }
        match (self.result, self.waiter.error::<Outage>()) {
            (Poll::Pending, None) => News::Nothing,
            (Poll::Pending, Some(_)) => News::BackingOff,
            (Poll::Ready(Some(value)), _) => News::Value(value),
            (Poll::Ready(None), Some(_)) => News::Error,
            (Poll::Ready(None), None) => News::ClaimAgain,
        }
    }
}
