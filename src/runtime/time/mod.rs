//! Time as a count of nanoseconds, and the clocks that supply it.

mod alarms;
mod external;
mod tick;
mod ticker;

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

pub(crate) use alarms::Alarm;
use alarms::Alarms;
use external::ExternalTime;
pub(crate) use tick::NO_TICK;
use tick::Tick;

/// A point on a cache's clock, or a span of it.
pub(crate) type Nanos = u64;

/// The longest span, about 73 years. No clock reaches it, and a time plus two
/// such spans still fits the state word.
pub(crate) const FOREVER: Nanos = 1 << 61;

/// Where a clock that the user moves stops for good.
const END_OF_TIME: Nanos = FOREVER - 1;

pub(crate) fn nanos(span: Duration) -> Nanos {
    span.as_nanos().min(FOREVER.into()) as Nanos
}

enum ClockKind {
    Coarse,
    Precise,
    Mock,
    External(Arc<ExternalTime>),
}

struct Timekeeper {
    tick: Tick,
    kind: ClockKind,
    alarms: Arc<Alarms>,
}

impl Timekeeper {
    fn new(kind: ClockKind, tick: Nanos, alarms: Arc<Alarms>) -> Arc<Self> {
        Arc::new(Self { tick: Tick::new(tick), kind, alarms })
    }
}

static REAL_ALARMS: LazyLock<Arc<Alarms>> = LazyLock::new(Arc::default);
static COARSE: LazyLock<Arc<Timekeeper>> =
    LazyLock::new(|| Timekeeper::new(ClockKind::Coarse, NO_TICK, REAL_ALARMS.clone()));

/// Where a cache reads the time. See [`Builder::clock`](crate::Builder::clock).
#[derive(Clone)]
pub struct Clock(Arc<Timekeeper>);

impl Clock {
    /// The default, and the fastest. One thread for the whole process stores the time about every
    /// millisecond while any cache is in use, and calls read that stored time.
    ///
    /// A value can therefore outlive its TTL by about a millisecond, and by longer if the machine
    /// is so busy that this thread cannot run.
    pub fn coarse() -> Self {
        ticker::start();
        Self(COARSE.clone())
    }

    /// Reads the processor's clock on every call. Use it where a TTL is a hard deadline, and in a
    /// child process after `fork`, where the default clock's thread is gone.
    ///
    /// Async calls, bulk calls and background loads get their timeouts from another shared thread,
    /// which starts when it is first needed. If the parent had started it before the `fork`, they
    /// never time out in the child.
    pub fn precise() -> Self {
        ticker::calibrate();
        Self(Timekeeper::new(ClockKind::Precise, NO_TICK, REAL_ALARMS.clone()))
    }

    /// Follows the time of the current tokio runtime, so that a test under `tokio::time::pause`
    /// moves TTLs, leases, backoff and timeouts. Needs the `tokio` feature.
    ///
    /// It also works while time runs, but each read of the cache is slower than with the default
    /// clock. Paused time skips ahead whenever no task can run, so a caller that waits for a loader
    /// on another thread times out at once: use async loaders in such tests.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, Clock};
    /// #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// async fn main() -> Result<(), herdless::BuildError> {
    ///     let cache = Cache::builder(10).ttl(Duration::from_secs(60)).clock(Clock::tokio()).build()?;
    ///     cache.insert("key", 1);
    ///     tokio::time::advance(Duration::from_secs(60)).await;
    ///     assert_eq!(cache.get("key"), None);
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Panics
    /// If it is called outside a runtime, or in one whose timer is not enabled.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        Self::external(ExternalTime::of_current_runtime())
    }

    /// Takes the time from `now`, which returns the time since any fixed moment. It drives TTLs,
    /// leases, backoff and timeouts.
    ///
    /// Nearly every call of the cache calls `now`, so it must be quick, and must not call the cache.
    /// While a caller waits, a thread also calls it every millisecond to see whether the wait is
    /// over. If the time goes back or `now` panics, the clock stays at the latest time it has seen.
    ///
    /// ```
    /// # use std::sync::atomic::{AtomicU64, Ordering};
    /// # use std::time::Duration;
    /// # use herdless::{Cache, Clock};
    /// static SECONDS: AtomicU64 = AtomicU64::new(1_700_000_000);
    ///
    /// let clock = Clock::from_fn(|| Duration::from_secs(SECONDS.load(Ordering::Relaxed)));
    /// let cache = Cache::builder(10).ttl(Duration::from_secs(60)).clock(clock).build()?;
    /// cache.insert("key", 1);
    /// SECONDS.fetch_add(60, Ordering::Relaxed);
    /// assert_eq!(cache.get("key"), None);
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn from_fn(now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self::external(ExternalTime::new(now))
    }

    fn external(time: ExternalTime) -> Self {
        Self(Timekeeper::new(ClockKind::External(Arc::new(time)), NO_TICK, Arc::default()))
    }

    /// The time if one load can tell it, and otherwise [`NO_TICK`]. Never more than that.
    #[inline]
    pub(crate) fn tick(&self) -> Nanos {
        self.0.tick.get()
    }

    /// The time by which values are stamped and judged.
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self.tick() {
            NO_TICK.. => self.now_without_tick(),
            tick => tick,
        }
    }

    #[inline(never)]
    fn now_without_tick(&self) -> Nanos {
        if matches!(self.0.kind, ClockKind::Coarse) {
            ticker::wake();
        }
        self.exact()
    }

    /// The time without the tick's lag, for leases and waits.
    pub(crate) fn exact(&self) -> Nanos {
        match &self.0.kind {
            ClockKind::Coarse | ClockKind::Precise => ticker::real_time(),
            ClockKind::Mock => self.tick(),
            ClockKind::External(time) => time.now(),
        }
    }

    /// Whether the time may differ from real time, so that threads must wait through an alarm.
    pub(crate) fn is_mock(&self) -> bool {
        matches!(self.0.kind, ClockKind::Mock | ClockKind::External(_))
    }

    /// Wakes `waker` at `deadline`, unless the alarm is dropped first.
    pub(crate) fn alarm(&self, deadline: Nanos, waker: Waker) -> Alarm {
        let alarms = &self.0.alarms;
        #[cfg_attr(not(feature = "tokio"), expect(unused_mut))]
        let mut alarm = alarms.set(deadline, waker);
        match &self.0.kind {
            ClockKind::Coarse | ClockKind::Precise => alarms.keep_watch(None),
            // The clock may have passed the deadline before the alarm was set.
            ClockKind::Mock => alarms.ring(self.tick()),
            ClockKind::External(time) => {
                #[cfg(feature = "tokio")]
                {
                    let clock = self.clone();
                    alarm.timer =
                        time.set_timer(deadline, move || clock.0.alarms.ring(clock.exact()));
                }
                // For tokio too, whose runtime may be blocked by this very caller, or shut down.
                alarms.keep_watch(Some(time));
            }
        }
        alarm
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0.kind {
            ClockKind::Coarse => "Clock(Coarse)",
            ClockKind::Precise => "Clock(Precise)",
            ClockKind::Mock => "Clock(Mock)",
            ClockKind::External(_) => "Clock(External)",
        })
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
        Self(Clock(Timekeeper::new(ClockKind::Mock, 0, Arc::default())))
    }

    /// Moves time forward and wakes the callers whose wait has run out. The
    /// clock stops for good at about 73 years.
    pub fn advance(&self, span: Duration) {
        let Timekeeper { tick, alarms, .. } = &*self.0.0;
        tick.update(|now| (now + nanos(span)).min(END_OF_TIME));
        alarms.ring(tick.get());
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
