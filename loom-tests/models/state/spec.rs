//! What one key should do, one call at a time. It shares no code with the cache.

use std::collections::BTreeMap;

/// Who made a call: the name of its lease or waiter, and the value that it writes.
pub type Name = u32;

/// What a caller waits for while the key pauses. Nothing in a race ends it.
const PAUSE: Name = Name::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Get,
    /// Takes over an overdue lease. Told to wait, it parks.
    Claim(Name),
    /// Parks a waiter that joined before the race.
    Wait(Name),
    Publish(Name),
    Fail(Name),
    Drop(Name),
    Renew(Name),
    Mark,
    Insert(Name),
    Invalidate,
    /// Inserts another key into a cache with room for one.
    Evict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Done,
    /// The caller has no lease to use.
    Skipped,
    Bool(bool),
    Got(Option<Name>),
    Fresh(Name),
    Stale(Name),
    Lease {
        previous: Option<Name>,
    },
    Wait,
}

/// What a waiter has been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    Nothing,
    BackingOff,
    Value(Name),
    Error,
    ClaimAgain,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Age {
    Fresh,
    /// Fresh, and within the refresh-ahead share.
    Due,
    Stale,
    /// Past every window, but not swept yet.
    Gone,
}

#[derive(Clone, Default)]
pub struct Key {
    pub value: Option<(Name, Age)>,
    pub valid_lease: Option<Name>,
    pub is_overdue: bool,
    pub failures: u32,
    /// Leases dropped in a row while somebody waited.
    pub abandonments: u32,
}

#[derive(Clone, Default)]
pub struct Spec {
    pub key: Key,
    /// The leases that callers hold, valid or not.
    pub held: Vec<Name>,
    /// Each waiter's load, or `None` if it waits out a backoff.
    pub waiters: BTreeMap<Name, Option<Name>>,
    pub ended: BTreeMap<Name, News>,
    pub has_other_key: bool,
    /// The policy is free to turn a new key away instead of evicting.
    pub rejects_newcomers: bool,
}

/// A call changes the key in one step, and tells a load's waiters in a second.
pub type Message = Option<(Name, News)>;

impl Spec {
    pub fn change(&mut self, op: Op) -> (Answer, Message) {
        let key = &mut self.key;
        let servable = key.value.filter(|(_, age)| *age != Age::Gone);
        let fresh = servable.filter(|(_, age)| *age != Age::Stale);
        let answer = match op {
            Op::Get => Answer::Got(fresh.map(|(value, _)| value)),
            Op::Claim(name) => return self.claim(name),
            Op::Wait(_) => Answer::Done,
            Op::Publish(name) | Op::Fail(name) | Op::Drop(name) | Op::Renew(name) => {
                return self.use_lease(op, name);
            }
            Op::Mark => {
                key.value = servable.map(|(value, _)| (value, Age::Stale)).or(key.value);
                key.valid_lease = None;
                Answer::Bool(servable.is_some())
            }
            Op::Insert(value) => {
                let superseded = key.valid_lease;
                self.store(value);
                return (Answer::Done, superseded.map(|load| (load, News::ClaimAgain)));
            }
            Op::Invalidate => {
                *key = Key::default();
                Answer::Bool(servable.is_some())
            }
            Op::Evict => {
                self.has_other_key |= key.value.is_none() || !self.rejects_newcomers;
                if key.value.is_some() && self.has_other_key {
                    *key = Key::default();
                }
                Answer::Done
            }
        };
        (answer, None)
    }

    pub fn tell(&mut self, message: Message) {
        if let Some((load, news)) = message {
            self.ended.entry(load).or_insert(news);
        }
    }

    pub fn news(&self) -> BTreeMap<Name, News> {
        let of = |load| self.ended.get(&load).copied().unwrap_or(News::Nothing);
        self.waiters.iter().map(|(&name, load)| (name, load.map_or(News::BackingOff, of))).collect()
    }

    pub fn len(&self) -> usize {
        usize::from(self.key.value.is_some()) + usize::from(self.has_other_key)
    }

    fn claim(&mut self, name: Name) -> (Answer, Message) {
        let Key { value, valid_lease, is_overdue, failures, abandonments } = self.key;
        let pause = (abandonments >= 2).then_some(PAUSE);
        let is_open =
            if valid_lease.is_some() { is_overdue } else { failures < 2 && pause.is_none() };
        let answer = match value {
            Some((value, Age::Fresh)) => Answer::Fresh(value),
            _ if is_open => {
                (self.key.valid_lease, self.key.is_overdue) = (Some(name), false);
                self.held.push(name);
                let answer = Answer::Lease { previous: value.map(|(value, _)| value) };
                return (answer, valid_lease.map(|overdue| (overdue, News::ClaimAgain)));
            }
            Some((value, Age::Due)) => Answer::Fresh(value),
            Some((value, Age::Stale)) => Answer::Stale(value),
            Some((_, Age::Gone)) | None => {
                self.waiters.insert(name, valid_lease.or(pause));
                Answer::Wait
            }
        };
        (answer, None)
    }

    fn use_lease(&mut self, op: Op, name: Name) -> (Answer, Message) {
        if !self.held.contains(&name) {
            return (Answer::Skipped, None);
        }
        let is_valid = self.key.valid_lease == Some(name);
        if op == Op::Renew(name) {
            self.key.is_overdue &= !is_valid;
            return (Answer::Bool(is_valid), None);
        }
        self.held.retain(|&held| held != name);
        self.key.valid_lease.take_if(|_| is_valid);
        let (answer, news) = match op {
            Op::Publish(_) => {
                if is_valid {
                    self.store(name);
                }
                (Answer::Bool(is_valid), News::Value(name))
            }
            Op::Fail(_) => {
                if is_valid {
                    (self.key.failures, self.key.abandonments) = (self.key.failures + 1, 0);
                }
                (Answer::Done, News::Error)
            }
            _ => {
                let is_awaited = self.waiters.values().any(|load| *load == Some(name));
                self.key.abandonments += u32::from(is_valid && is_awaited);
                (Answer::Done, News::ClaimAgain)
            }
        };
        (answer, Some((name, news)))
    }

    fn store(&mut self, value: Name) {
        self.key = Key::default();
        self.has_other_key &= self.rejects_newcomers;
        if !self.has_other_key {
            self.key.value = Some((value, Age::Fresh));
        }
    }
}

impl Op {
    pub fn name(self) -> Option<Name> {
        match self {
            Self::Claim(name) | Self::Wait(name) | Self::Insert(name) => Some(name),
            Self::Publish(name) | Self::Fail(name) | Self::Drop(name) | Self::Renew(name) => {
                Some(name)
            }
            Self::Get | Self::Mark | Self::Invalidate | Self::Evict => None,
        }
    }
}
