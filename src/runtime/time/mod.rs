//! Time as a count of nanoseconds, and the three clocks that supply it.

mod alarms;
mod ticker;

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

pub(crate) use alarms::Alarm;
use alarms::Alarms;

use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::util::Padded;

/// A point on a cache's clock, or a span of it.
pub(crate) type Nanos = u64;

/// The longest span, about 73 years. No clock reaches it, and a time plus two
/// such spans still fits the state word.
pub(crate) const FOREVER: Nanos = 1 << 61;

/// A tick that makes no entry look fresh, which sends the reader to [`Clock::now`].
const NO_TICK: Nanos = i64::MAX as Nanos;

pub(crate) fn nanos(span: Duration) -> Nanos {
    span.as_nanos().min(FOREVER.into()) as Nanos
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Coarse,
    Precise,
    Mock,
}

struct Source {
    /// At most `NO_TICK`. Relaxed throughout: a time publishes nothing else.
    tick: Padded<AtomicU64>,
    kind: Kind,
    alarms: Arc<Alarms>,
}

impl Source {
    fn new(kind: Kind, tick: Nanos, alarms: Arc<Alarms>) -> Arc<Self> {
        Arc::new(Self { tick: Padded(AtomicU64::new(tick)), kind, alarms })
    }
}

static REAL_ALARMS: LazyLock<Arc<Alarms>> = LazyLock::new(Arc::default);
static COARSE: LazyLock<Arc<Source>> =
    LazyLock::new(|| Source::new(Kind::Coarse, NO_TICK, REAL_ALARMS.clone()));

/// Where a cache reads the time. See [`Builder::clock`](crate::Builder::clock).
#[derive(Clone)]
pub struct Clock(Arc<Source>);

impl Clock {
    /// The default: a tick that one shared thread advances about every
    /// millisecond while any cache is in use.
    ///
    /// A value can outlive its TTL by as long as the tick lags, which is longer
    /// than a millisecond when the machine is starved of CPU.
    pub fn coarse() -> Self {
        ticker::start();
        Self(COARSE.clone())
    }

    /// Reads the processor's clock on every call. Use it where a TTL is a hard
    /// deadline, and in a child process after `fork`, which has no tick.
    ///
    /// Nor does a child get back the timer thread, if the parent had started it. Its
    /// tasks, bulk calls and cache-owned loads then do not time out.
    pub fn precise() -> Self {
        ticker::calibrate();
        Self(Source::new(Kind::Precise, NO_TICK, REAL_ALARMS.clone()))
    }

    /// The time if one load can tell it, and otherwise later than every deadline.
    #[inline]
    pub(crate) fn tick(&self) -> Nanos {
        let tick = self.0.tick.load(Ordering::Relaxed);
        // SAFETY: the ticker and the mock clock cap what they store. Knowing it
        // spares each hit the mask in `Word::is_fresh_at`.
        unsafe { std::hint::assert_unchecked(tick <= NO_TICK) };
        tick
    }

    /// The time by which values are stamped and judged.
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self.tick() {
            NO_TICK => self.now_without_tick(),
            tick => tick,
        }
    }

    #[inline(never)]
    fn now_without_tick(&self) -> Nanos {
        if self.0.kind == Kind::Coarse {
            ticker::wake();
        }
        ticker::real_time()
    }

    /// The time without the tick's lag, for leases and waits.
    pub(crate) fn exact(&self) -> Nanos {
        if self.is_mock() { self.tick() } else { ticker::real_time() }
    }

    pub(crate) fn is_mock(&self) -> bool {
        self.0.kind == Kind::Mock
    }

    /// Wakes `waker` at `deadline`, unless the alarm is dropped first.
    pub(crate) fn alarm(&self, deadline: Nanos, waker: Waker) -> Alarm {
        let alarm = self.0.alarms.set(deadline, waker);
        if self.is_mock() {
            // The clock may have passed the deadline before the alarm was set.
            self.0.alarms.ring(self.tick());
        } else {
            self.0.alarms.ring_in_real_time();
        }
        alarm
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.0.kind).finish()
    }
}

/// A clock for tests, which moves only when told to. Clones share one time.
///
/// It drives TTLs, leases, backoff and timeouts alike.
///
/// ```
/// # use std::time::Duration;
/// let clock = herdless::MockClock::new();
/// let cache = herdless::Cache::builder(10)
///     .ttl(Duration::from_secs(60))
///     .clock(clock.clone())
///     .build()?;
/// cache.insert("key", 1);
/// clock.advance(Duration::from_secs(60));
/// assert_eq!(cache.get("key"), None);
/// # Ok::<(), herdless::BuildError>(())
/// ```
#[derive(Clone, Debug)]
pub struct MockClock(Clock);

impl MockClock {
    /// A clock that stands at zero.
    pub fn new() -> Self {
        Self(Clock(Source::new(Kind::Mock, 0, Arc::default())))
    }

    /// Moves time forward and wakes the callers whose wait has run out. The
    /// clock stops for good at about 73 years.
    pub fn advance(&self, span: Duration) {
        let source = &self.0.0;
        let later = |now: Nanos| (now + nanos(span)).min(FOREVER - 1);
        source.tick.update(Ordering::Relaxed, Ordering::Relaxed, later);
        source.alarms.ring(self.0.tick());
    }
}

impl Default for MockClock {
    fn default() -> Self {
        Self::new()
    }
}

impl From<MockClock> for Clock {
    fn from(mock: MockClock) -> Self {
        mock.0
    }
}
