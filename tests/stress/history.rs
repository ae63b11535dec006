//! What the threads saw of one key, and what each step means for a cache with no concurrency.

/// Names a value, and the lease that loads it.
pub type Id = u64;

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub start: u64,
    pub end: u64,
    pub step: Step,
}

/// Each thread's events, in its own order.
pub type History = Vec<Vec<Event>>;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The fresh value.
    Read(Option<Id>),
    ReadStale(Id),
    /// A claim found nothing to serve.
    Wait,
    /// A call shared the result of this load.
    Join(Id),
    Insert(Id),
    /// An atomic change of the fresh value.
    Swap {
        old: Option<Id>,
        new: Option<Id>,
    },
    Invalidate {
        had_value: bool,
    },
    /// Removes the value if it is even.
    InvalidateIfEven {
        removed: bool,
    },
    /// `invalidate_all` begins or ends. Meanwhile it may come back for a key that is loaded.
    Clearing(bool),
    Clear,
    MarkStale {
        had_value: bool,
    },
    Claim {
        lease: Id,
        previous: Option<Id>,
    },
    /// The loader begins, and will see every change so far.
    Begin(Id),
    /// A loading call does not learn whether its result was `stored`.
    Publish {
        lease: Id,
        stored: Option<bool>,
    },
    Release(Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Load {
    lease: Id,
    is_marked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    value: Option<Id>,
    is_stale: bool,
    /// The loads whose results would be stored, oldest first.
    loads: Vec<Load>,
    /// The key has lost its value for lack of room, and its loads may follow.
    is_leaving: bool,
    clearings: u8,
}

impl State {
    fn holding(&self, value: Option<Id>) -> Self {
        Self { value, clearings: self.clearings, ..Self::default() }
    }

    fn with_loads(&self, loads: impl IntoIterator<Item = Load>) -> Self {
        Self { loads: Vec::from_iter(loads), ..self.clone() }
    }

    fn without(&self, lease: Id) -> Self {
        self.with_loads(self.loads.iter().copied().filter(|load| load.lease != lease))
    }

    /// What may become of the key with no step of its own.
    pub fn drifts(&self, may_evict: bool) -> Vec<Self> {
        let mut next = Vec::new();
        if may_evict && self.value.is_some() && !self.loads.is_empty() {
            next.push(Self { loads: self.loads.clone(), is_leaving: true, ..self.holding(None) });
        }
        if may_evict && self.value.is_some() || self.is_leaving || self.clearings > 0 {
            next.push(self.holding(None));
        }
        if self.clearings > 0 {
            next.extend(self.loads.iter().map(|load| self.without(load.lease)));
        }
        next
    }

    /// `None` if the step cannot have happened in this state.
    pub fn after(&self, step: Step) -> Option<Self> {
        let (fresh, loads) = (self.value.filter(|_| !self.is_stale), self.loads.iter().copied());
        let (is_possible, next) = match step {
            Step::Read(seen) => (seen == fresh, self.clone()),
            Step::ReadStale(seen) => (self.is_stale && self.value == Some(seen), self.clone()),
            Step::Wait => (self.value.is_none(), self.clone()),
            Step::Join(lease) => {
                (self.loads.contains(&Load { lease, is_marked: false }), self.clone())
            }
            Step::Insert(value) => (true, self.holding(Some(value))),
            Step::Swap { old, new } => (old == fresh, self.holding(new)),
            Step::Invalidate { had_value } => {
                (had_value == self.value.is_some(), self.holding(None))
            }
            Step::InvalidateIfEven { removed } => {
                let is_even = self.value.is_some_and(|value| value.is_multiple_of(2));
                (removed == is_even, if removed { self.holding(None) } else { self.clone() })
            }
            Step::Clearing(begins) => {
                let clearings = if begins { self.clearings + 1 } else { self.clearings - 1 };
                (true, Self { clearings, ..self.clone() })
            }
            Step::Clear => (true, self.holding(None)),
            Step::MarkStale { had_value } => {
                let marked = self.with_loads(loads.map(|load| Load { is_marked: true, ..load }));
                (had_value == self.value.is_some(), Self { is_stale: had_value, ..marked })
            }
            Step::Claim { lease, previous } => (
                fresh.is_none() && loads.clone().all(|it| it.is_marked) && previous == self.value,
                self.with_loads(loads.chain([Load { lease, is_marked: false }])),
            ),
            Step::Begin(lease) => {
                let begun = |it: Load| Load { is_marked: it.is_marked && it.lease != lease, ..it };
                (true, self.with_loads(loads.map(begun)))
            }
            Step::Publish { lease, stored } => {
                let own = self.loads.iter().position(|load| load.lease == lease);
                let published = own.map(|own| Self {
                    is_stale: self.loads[own].is_marked,
                    loads: self.loads[own + 1..].to_vec(),
                    ..self.holding(Some(lease))
                });
                let is_as_told = stored.is_none_or(|stored| stored == own.is_some());
                (is_as_told, published.unwrap_or_else(|| self.clone()))
            }
            Step::Release(lease) => (true, self.without(lease)),
        };
        is_possible.then_some(next)
    }
}

impl Step {
    /// The value or load that the caller was shown.
    pub fn seen(self) -> Option<Id> {
        match self {
            Self::Read(id) | Self::Swap { old: id, .. } | Self::Claim { previous: id, .. } => id,
            Self::ReadStale(id) | Self::Join(id) => Some(id),
            _ => None,
        }
    }

    /// Whether it ends both the key's value and its load.
    pub fn outdates(self) -> bool {
        matches!(
            self,
            Self::Insert(_)
                | Self::Swap { .. }
                | Self::Invalidate { .. }
                | Self::InvalidateIfEven { removed: true }
                | Self::Clear
        )
    }
}
