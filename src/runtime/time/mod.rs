//! Time as a count of nanoseconds, and the clocks that supply it.

mod alarms;
mod external;
mod real;
mod tick;
mod ticker;

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

pub(crate) use alarms::Alarm;
use alarms::Alarms;
use external::ExternalTime;
pub(crate) use real::system_time;
use real::{estimated_time, rough_time};
pub(crate) use tick::NO_TICK;
use tick::Tick;
pub(crate) use ticker::PausedTicker;

use super::housekeeper;
use super::util::unusual;

/// A point on a cache's clock, or a span of it.
pub(crate) type Nanos = u64;

/// The longest span, about 73 years. No clock reaches it, and a time plus two
/// such spans still fits the state word.
pub(crate) const FOREVER: Nanos = 1 << 61;

/// Where every clock starts: about three years in, so that a value can be older than its cache.
const START: Nanos = 100_000_000_000_000_000;

/// Where a clock that the user moves stops for good.
const END_OF_TIME: Nanos = FOREVER - 1;

pub(crate) fn nanos(span: Duration) -> Nanos {
    span.as_nanos().min(FOREVER.into()) as Nanos
}

/// The lag of the coarse tick that a hit allows for. Its thread cannot run while the process is
/// stopped or throttled, and readers may run first afterwards. For a value with less than this
/// left the tick is checked, which makes its hits slower.
const TICK_MARGIN: Nanos = 250_000_000;
/// A reader that finds the tick this far behind moves it on.
const TICK_OVERDUE: Nanos = 2_000_000;

enum ClockKind {
    Coarse,
    Precise,
    Mock(Arc<Alarms>),
    External(Arc<Alarms>, Arc<ExternalTime>),
}

struct Timekeeper {
    tick: Tick,
    kind: ClockKind,
}

impl Timekeeper {
    fn new(kind: ClockKind) -> Arc<Self> {
        let tick = match kind {
            ClockKind::Coarse => Tick::new(NO_TICK, TICK_MARGIN),
            ClockKind::Mock(_) => Tick::new(START, 0),
            ClockKind::Precise | ClockKind::External(..) => Tick::new(NO_TICK, 0),
        };
        Arc::new(Self { tick, kind })
    }
}

static COARSE: LazyLock<Arc<Timekeeper>> = LazyLock::new(|| Timekeeper::new(ClockKind::Coarse));

/// Where a cache reads the time. See [`Builder::clock`](crate::Builder::clock).
#[derive(Clone)]
pub struct Clock(Arc<Timekeeper>);

impl Clock {
    /// The default, and the fastest. One thread for the whole process stores the time about every
    /// millisecond while any cache is in use, and calls read that stored time.
    ///
    /// That thread may be late, on a busy machine or just after the process was stopped. So in the
    /// last 250 ms of a value's TTL its hits check the stored time against the system's, and are
    /// slower. A value outlives its TTL by a few milliseconds at most, unless the thread is more
    /// than 250 ms late.
    pub fn coarse() -> Self {
        let clock = Self(COARSE.clone());
        real::start_calibration();
        ticker::start();
        clock
    }

    /// Reads the real time on every call. Use it where a TTL is a hard deadline even after the
    /// process has been stopped for long, as a paused container or a serverless function is.
    pub fn precise() -> Self {
        real::start_calibration();
        Self(Timekeeper::new(ClockKind::Precise))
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
        Self(Timekeeper::new(ClockKind::External(Arc::default(), Arc::new(time))))
    }

    /// The time if one load can tell it, and otherwise [`NO_TICK`].
    #[inline]
    pub(crate) fn tick(&self) -> Nanos {
        self.0.tick.get().unwrap_or(NO_TICK)
    }

    /// A time that has not come yet, even if the tick lags. It takes one load, and is never more
    /// than [`NO_TICK`].
    #[inline]
    pub(crate) fn horizon(&self) -> Nanos {
        self.0.tick.horizon()
    }

    /// The time by which values are stamped. It may lag, which only shortens their lives.
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.0.tick.get().or_else(unusual).unwrap_or_else(|| self.checked())
    }

    /// The time by which to judge whether a value may be served. It lags by a few milliseconds at
    /// most, whatever has become of the clock's thread.
    #[inline(never)]
    pub(crate) fn checked(&self) -> Nanos {
        let Timekeeper { tick, kind } = &*self.0;
        housekeeper::restart_after_fork();
        match kind {
            ClockKind::Coarse => match tick.get() {
                Some(time) if rough_time() <= time + TICK_OVERDUE => time,
                Some(_) => {
                    // For the writes that follow.
                    let now = estimated_time();
                    tick.update(|time| Some(time?.max(now)));
                    now
                }
                None => {
                    ticker::wake();
                    estimated_time()
                }
            },
            ClockKind::Precise => estimated_time(),
            ClockKind::Mock(_) | ClockKind::External(..) => self.exact(),
        }
    }

    /// A time that tells as well as [`checked`](Self::checked) whether `deadline` has come. It
    /// takes one load unless the deadline is near.
    #[inline]
    pub(crate) fn now_for(&self, deadline: Nanos) -> Nanos {
        let horizon = self.horizon();
        self.0
            .tick
            .time_at(horizon)
            .filter(|_| horizon < deadline)
            .unwrap_or_else(|| self.checked())
    }

    /// The time for leases and waits, on which all threads agree with the alarms.
    pub(crate) fn exact(&self) -> Nanos {
        match &self.0.kind {
            ClockKind::Coarse | ClockKind::Precise => system_time(),
            ClockKind::Mock(_) => self.tick(),
            ClockKind::External(_, time) => time.now(),
        }
    }

    /// Whether the time may differ from real time, so that threads must wait through an alarm.
    pub(crate) fn is_mock(&self) -> bool {
        matches!(self.0.kind, ClockKind::Mock(_) | ClockKind::External(..))
    }

    /// The time as its owner gives it, if the clock is not a real one.
    #[cfg(feature = "snapshot")]
    pub(crate) fn own_time(&self) -> Option<u64> {
        match &self.0.kind {
            ClockKind::Coarse | ClockKind::Precise => None,
            ClockKind::Mock(_) => Some(self.tick() - START),
            ClockKind::External(_, time) => Some(time.origin().saturating_add(time.now() - START)),
        }
    }

    /// Whether the clock moves only when it is told to.
    #[cfg(feature = "snapshot")]
    pub(crate) fn stands_still(&self) -> bool {
        matches!(self.0.kind, ClockKind::Mock(_))
    }

    /// Wakes `waker` at `deadline`, unless the alarm is dropped first. A waker that blocks delays
    /// no other alarm, unless the clock is a mock.
    pub(crate) fn alarm(&self, deadline: Nanos, waker: Waker) -> Alarm {
        match &self.0.kind {
            ClockKind::Coarse | ClockKind::Precise => Alarm::in_real_time(deadline, waker),
            ClockKind::Mock(alarms) => {
                let alarm = alarms.set(deadline, waker);
                // The clock may have passed the deadline before the alarm was set.
                alarms.ring(self.tick());
                alarm
            }
            ClockKind::External(alarms, time) => {
                #[cfg_attr(not(feature = "tokio"), expect(unused_mut))]
                let mut alarm = alarms.set(deadline, waker);
                #[cfg(feature = "tokio")]
                {
                    let (alarms, own_time) = (alarms.clone(), time.clone());
                    alarm.timer = time.set_timer(deadline, move || alarms.ring(own_time.now()));
                }
                // For tokio too, whose runtime may be blocked by this very caller, or shut down.
                alarms.keep_watch(time);
                alarm
            }
        }
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0.kind {
            ClockKind::Coarse => "Clock(Coarse)",
            ClockKind::Precise => "Clock(Precise)",
            ClockKind::Mock(_) => "Clock(Mock)",
            ClockKind::External(..) => "Clock(External)",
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
    /// A clock that stands still.
    pub fn new() -> Self {
        Self(Clock(Timekeeper::new(ClockKind::Mock(Arc::default()))))
    }

    /// Moves time forward and wakes the callers whose wait has run out. The
    /// clock stops for good after about 70 years.
    pub fn advance(&self, span: Duration) {
        let Timekeeper { tick, kind } = &*self.0.0;
        tick.update(|now| Some((now? + nanos(span)).min(END_OF_TIME)));
        if let ClockKind::Mock(alarms) = kind {
            alarms.ring(self.0.tick());
        }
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
