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

#[derive(Clone, Copy)]
pub struct Running {
    pub name: Name,
    pub is_marked: bool,
    pub is_overdue: bool,
    pub is_taken_over: bool,
}

impl Running {
    pub fn new(name: Name) -> Self {
        Self { name, is_marked: false, is_overdue: false, is_taken_over: false }
    }

    fn has_lease(&self) -> bool {
        !self.is_marked && !self.is_taken_over
    }
}

#[derive(Clone, Default)]
pub struct Key {
    pub value: Option<(Name, Age)>,
    /// The loads that may still store a result, in the order in which they began.
    pub loads: Vec<Running>,
    pub failures: u32,
    /// Leases dropped in a row while somebody waited.
    pub abandonments: u32,
}

#[derive(Clone, Default)]
pub struct Spec {
    pub key: Key,
    /// The leases that callers hold, valid or not.
    pub held: Vec<Name>,
    /// Each waiter's loads, or none if it waits out a backoff.
    pub waiters: BTreeMap<Name, Vec<Name>>,
    pub ended: BTreeMap<Name, News>,
    pub has_other_key: bool,
    /// The policy is free to turn a new key away instead of evicting.
    pub rejects_newcomers: bool,
}

/// A call changes the key in one step, and tells the waiters of some loads in a second.
pub type Message = Vec<(Name, News)>;

fn to_each(loads: &[Running], news: News) -> Message {
    loads.iter().map(|load| (load.name, news)).collect()
}

impl Spec {
    pub fn change(&mut self, op: Op) -> (Answer, Message) {
        let key = &mut self.key;
        let servable = key.value.filter(|(_, age)| *age != Age::Gone);
        let fresh = servable.filter(|(_, age)| *age != Age::Stale);
        let answer = match op {
            Op::Get => Answer::Got(fresh.map(|(value, _)| value)),
            Op::Claim(name) => self.claim(name),
            Op::Wait(_) => Answer::Done,
            Op::Publish(name) | Op::Fail(name) | Op::Drop(name) | Op::Renew(name) => {
                return self.use_lease(op, name);
            }
            Op::Mark => {
                key.value = servable.map(|(value, _)| (value, Age::Stale)).or(key.value);
                key.loads.iter_mut().for_each(|load| load.is_marked = true);
                Answer::Bool(servable.is_some())
            }
            Op::Insert(value) => {
                let message = to_each(&key.loads, News::ClaimAgain);
                self.store((value, Age::Fresh), Vec::new());
                return (Answer::Done, message);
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
        (answer, Vec::new())
    }

    pub fn tell(&mut self, message: Message) {
        for (load, news) in message {
            self.ended.entry(load).or_insert(news);
        }
    }

    /// The first value among a waiter's loads, or else the news of the last.
    pub fn news(&self) -> BTreeMap<Name, News> {
        let of = |load| self.ended.get(load).copied().unwrap_or(News::Nothing);
        let news = self.waiters.iter().map(|(&name, loads)| {
            let value = loads.iter().map(of).find(|news| matches!(news, News::Value(_)));
            (name, value.or(loads.last().map(of)).unwrap_or(News::BackingOff))
        });
        news.collect()
    }

    pub fn len(&self) -> usize {
        usize::from(self.key.value.is_some()) + usize::from(self.has_other_key)
    }

    fn claim(&mut self, name: Name) -> Answer {
        let Key { value, ref mut loads, failures, abandonments } = self.key;
        let leader = loads.iter_mut().rfind(|load| load.has_lease());
        let is_led = leader.as_ref().is_some_and(|leader| !leader.is_overdue);
        match value {
            Some((value, Age::Fresh)) => Answer::Fresh(value),
            _ if !is_led && failures < 2 && abandonments < 2 => {
                leader.into_iter().for_each(|leader| leader.is_taken_over = true);
                loads.push(Running::new(name));
                self.held.push(name);
                Answer::Lease { previous: value.map(|(value, _)| value) }
            }
            Some((value, Age::Due)) => Answer::Fresh(value),
            Some((value, Age::Stale)) => Answer::Stale(value),
            Some((_, Age::Gone)) | None => {
                let joined = loads.iter().filter(|load| is_led && !load.is_marked);
                let pause = (!is_led && abandonments >= 2).then_some(PAUSE);
                self.waiters.insert(name, joined.map(|load| load.name).chain(pause).collect());
                Answer::Wait
            }
        }
    }

    fn use_lease(&mut self, op: Op, name: Name) -> (Answer, Message) {
        if !self.held.contains(&name) {
            return (Answer::Skipped, Vec::new());
        }
        let position = self.key.loads.iter().position(|load| load.name == name);
        if op == Op::Renew(name) {
            let own = position.map(|at| &mut self.key.loads[at]).filter(|own| own.has_lease());
            return (Answer::Bool(own.map(|own| own.is_overdue = false).is_some()), Vec::new());
        }
        self.held.retain(|&held| held != name);
        let own = position.map(|at| (at, self.key.loads.remove(at)));
        let mut message = Vec::new();
        let (answer, news) = match op {
            Op::Publish(_) => {
                if let Some((at, own)) = own {
                    let later = self.key.loads.split_off(at);
                    message = to_each(&self.key.loads, News::Value(name));
                    self.store((name, if own.is_marked { Age::Stale } else { Age::Fresh }), later);
                }
                (Answer::Bool(own.is_some()), News::Value(name))
            }
            Op::Fail(_) => {
                if own.is_some() {
                    (self.key.failures, self.key.abandonments) = (self.key.failures + 1, 0);
                }
                (Answer::Done, News::Error)
            }
            _ => {
                let is_awaited = self.waiters.values().any(|loads| loads.contains(&name));
                self.key.abandonments += u32::from(own.is_some() && is_awaited);
                (Answer::Done, News::ClaimAgain)
            }
        };
        message.push((name, news));
        (answer, message)
    }

    fn store(&mut self, value: (Name, Age), loads: Vec<Running>) {
        self.key = Key::default();
        self.has_other_key &= self.rejects_newcomers;
        if !self.has_other_key {
            (self.key.value, self.key.loads) = (Some(value), loads);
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
