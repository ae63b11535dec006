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
    Clear,
    MarkStale {
        had_value: bool,
    },
    Claim {
        lease: Id,
        previous: Option<Id>,
    },
    /// A loading call does not learn whether its result was `stored`.
    Publish {
        lease: Id,
        stored: Option<bool>,
    },
    Release(Id),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    pub value: Option<Id>,
    is_stale: bool,
    lease: Option<Id>,
}

impl State {
    fn holding(value: Option<Id>) -> Self {
        Self { value, ..Self::default() }
    }

    /// `None` if the step cannot have happened in this state.
    pub fn after(self, step: Step) -> Option<Self> {
        let (fresh, empty) = (self.value.filter(|_| !self.is_stale), Self::default());
        let unleased = Self { lease: None, ..self };
        let (is_possible, next) = match step {
            Step::Read(seen) => (seen == fresh, self),
            Step::ReadStale(seen) => (self.is_stale && self.value == Some(seen), self),
            Step::Wait => (self.value.is_none(), self),
            Step::Join(lease) => (self.lease == Some(lease), self),
            Step::Insert(value) => (true, Self::holding(Some(value))),
            Step::Swap { old, new } => (old == fresh, Self::holding(new)),
            Step::Invalidate { had_value } => (had_value == self.value.is_some(), empty),
            Step::InvalidateIfEven { removed } => {
                let is_even = self.value.is_some_and(|value| value.is_multiple_of(2));
                (removed == is_even, if removed { empty } else { self })
            }
            Step::Clear => (true, empty),
            Step::MarkStale { had_value } => {
                (had_value == self.value.is_some(), Self { is_stale: had_value, ..unleased })
            }
            Step::Claim { lease, previous } => (
                fresh.is_none() && self.lease.is_none() && previous == self.value,
                Self { lease: Some(lease), ..self },
            ),
            Step::Publish { lease, stored } => {
                let is_valid = self.lease == Some(lease);
                let next = if is_valid { Self::holding(Some(lease)) } else { self };
                (stored.is_none_or(|stored| stored == is_valid), next)
            }
            Step::Release(lease) => (true, if self.lease == Some(lease) { unleased } else { self }),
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
