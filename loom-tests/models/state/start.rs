//! The phases that a race starts from, in the specification and in a real cache.

use std::fmt;

use super::real::Real;
use super::spec::{Age, Answer, Key, Name, Op, Running, Spec};
use crate::fixture::{self, seconds};

/// The value that the key starts with.
const FIRST: Name = 1;
/// The lease that is valid at the start, if any is.
pub const HOLDER: Name = 2;
/// Leases that were superseded before the start.
pub const SUPERSEDED: [Name; 2] = [3, 4];
/// The lease that has taken the holder's over, if one has.
pub const SUCCESSOR: Name = 8;
/// Callers that have joined the holder's load, if it has nothing to serve.
pub const JOINED: [Name; 2] = [5, 6];

/// A waiter that makes no call. A dropped lease counts as abandoned only if it has one.
const PATIENT: Name = 7;

const TTL: u64 = 100;
const LEASE: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Idle,
    /// Idle, and stale because it was marked.
    Marked,
    Loading,
    /// Loading, after one failure.
    Retrying,
    /// Loading, and the lease has run out.
    Overdue,
    /// As `Overdue`, and a second load has begun.
    TakenOver,
    BackingOff,
    /// Loading for a waiter, after one abandonment.
    Inherited,
    /// Idle, after two abandonments.
    Paused,
}

#[derive(Clone, Copy)]
pub struct Start(pub Option<Age>, pub Load);

impl Start {
    pub fn has_holder(self) -> bool {
        !matches!(self.1, Load::Idle | Load::Marked | Load::BackingOff | Load::Paused)
    }

    pub fn has_waiters(self) -> bool {
        matches!(
            self,
            Self(None | Some(Age::Gone), Load::Loading | Load::Retrying | Load::Inherited)
        )
    }

    fn failures(self) -> u32 {
        match self.1 {
            Load::Retrying => 1,
            Load::BackingOff => 2,
            _ => 0,
        }
    }

    fn abandonments(self) -> u32 {
        match self.1 {
            Load::Inherited => 1,
            Load::Paused => 2,
            _ => 0,
        }
    }

    fn waiters(self, ops: &[Op]) -> impl Iterator<Item = Name> {
        named(JOINED, ops).chain((self.1 == Load::Inherited).then_some(PATIENT))
    }

    /// Superseded leases and waiters are there only if one of `ops` names them.
    pub fn spec(self, ops: &[Op]) -> Spec {
        let is_taken_over = self.1 == Load::TakenOver;
        let is_overdue = is_taken_over || self.1 == Load::Overdue;
        let holder = Running { is_overdue, is_taken_over, ..Running::new(HOLDER) };
        let successor = is_taken_over.then_some(Running::new(SUCCESSOR));
        let key = Key {
            value: self.0.map(|age| (FIRST, age)),
            loads: self.has_holder().then_some(holder).into_iter().chain(successor).collect(),
            failures: self.failures(),
            abandonments: self.abandonments(),
        };
        let running = || key.loads.iter().map(|load| load.name);
        let held = named(SUPERSEDED, ops).chain(running()).collect();
        let waiters = self.waiters(ops).map(|name| (name, running().collect())).collect();
        Spec { key, held, waiters, ..Spec::default() }
    }

    pub fn real(self, ops: &[Op], threads: usize) -> Real {
        let builder = fixture::builder(if ops.contains(&Op::Evict) { 1 } else { 1000 })
            .ttl(seconds(TTL))
            .refresh_ahead(0.5)
            .stale_while_revalidate(seconds(TTL))
            .lease(seconds(LEASE));
        let real = Real::new(fixture::warm(builder, threads));
        let win = |name| assert!(matches!(real.claim(name), Answer::Lease { .. }));
        for name in named(SUPERSEDED, ops) {
            win(name);
            real.call(Op::Invalidate);
        }
        if let Some(age) = self.0 {
            real.call(Op::Insert(FIRST));
            match (age, self.1) {
                (_, Load::Marked) => _ = real.call(Op::Mark),
                (Age::Fresh, _) => {}
                (Age::Due, _) => real.clock.advance(seconds(TTL / 2)),
                (Age::Stale, _) => real.clock.advance(seconds(TTL)),
                (Age::Gone, _) => real.clock.advance(seconds(2 * TTL)),
            }
        }
        for _ in 0..self.failures() {
            win(HOLDER);
            real.call(Op::Fail(HOLDER));
        }
        for _ in 0..self.abandonments() {
            win(HOLDER);
            real.join_unwatched();
            real.call(Op::Drop(HOLDER));
        }
        if self.has_holder() {
            win(HOLDER);
        }
        if matches!(self.1, Load::Overdue | Load::TakenOver) {
            real.clock.advance(seconds(LEASE));
        }
        if self.1 == Load::TakenOver {
            win(SUCCESSOR);
        }
        self.waiters(ops).for_each(|name| assert_eq!(real.claim(name), Answer::Wait));
        real
    }
}

fn named(names: [Name; 2], ops: &[Op]) -> impl Iterator<Item = Name> {
    names.into_iter().filter(|&name| ops.iter().any(|op| op.name() == Some(name)))
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.0.map_or("Absent".into(), |age| format!("{age:?}"));
        write!(f, "{value}+{:?}", self.1)
    }
}
