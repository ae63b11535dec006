//! Between a cache's spans, on its own clock, and an envelope's deadlines, on the wall clock.

use std::ops::Range;
use std::sync::Arc;

use crate::remote::envelope::{Deadlines, Envelope, TtlSource, UnixNanos, unix_now};
use crate::runtime::time::{FOREVER, Nanos};
use crate::value::lifetime::{Expiry, Limit, Overrides};

/// The deadlines that a cache would give the value of a `load` that has just ended. Jitter is
/// drawn here.
pub(super) fn deadlines(
    expiry: &Expiry,
    overrides: &Overrides,
    load: Range<UnixNanos>,
) -> Deadlines {
    let revalidate = overrides.revalidate.or(Some(expiry.revalidate));
    let stamp =
        expiry.stamp(0, Overrides { revalidate, ..overrides.clone() }, 1, load.end - load.start);
    let (detail, extras) = stamp.tail.expect("a window of its own gives a value a tail");
    let life = expiry.lifetime(&detail, extras.as_ref());
    Deadlines {
        load_began: load.start,
        refresh_at: load.end + life.refresh_at.min(life.horizon()),
        expires: load.end + life.expires,
        stale_until: load.end + life.stale_until,
        gone_at: load.end + life.gone_at,
    }
}

/// A clock behind the writer's must not make a copy outlast the value's whole life.
pub(super) fn now_for(deadlines: Deadlines) -> UnixNanos {
    unix_now().max(deadlines.load_began)
}

/// When the value's load ended, or just after. A value from an earlier version does not say.
fn birth(envelope: &Envelope<'_>) -> UnixNanos {
    let load_millis = envelope.stamp.map_or(0, |stamp| stamp.load_millis);
    envelope.deadlines.load_began.saturating_add(u64::from(load_millis) * 1_000_000)
}

pub(super) fn ttl_source(overrides: &Overrides) -> TtlSource {
    match overrides.ttl {
        None => TtlSource::Cache,
        Some(_) if overrides.has_own_ttl => TtlSource::Item,
        Some(_) => TtlSource::Computed,
    }
}

/// The same deadlines, for a value that is fresh for no longer than `ttl`.
fn shortened(deadlines: Deadlines, envelope: &Envelope<'_>, ttl: Nanos) -> Deadlines {
    let end = if ttl < FOREVER { birth(envelope).saturating_add(ttl) } else { UnixNanos::MAX };
    let cut = deadlines.expires.saturating_sub(end);
    Deadlines {
        refresh_at: deadlines.refresh_at.min(end),
        expires: deadlines.expires - cut,
        stale_until: deadlines.stale_until - cut,
        gone_at: deadlines.gone_at - cut,
        ..deadlines
    }
}

/// The deadlines of a value that may have been invalidated with no sign. Those from an earlier
/// version would all be too old at once, so they get a share of `ttl` from when the cache `joined`.
pub(super) fn unverified(
    deadlines: Deadlines,
    envelope: &Envelope<'_>,
    ttl: Nanos,
    (joined, hash): (UnixNanos, u32),
) -> Deadlines {
    let spread = (ttl as f64 / 2.0 * f64::from(hash) / f64::from(u32::MAX)) as Nanos;
    let age = joined.saturating_sub(birth(envelope));
    let grace = if envelope.stamp.is_none() { age.saturating_sub(spread) } else { 0 };
    shortened(deadlines, envelope, ttl.saturating_add(grace))
}

/// A value's deadlines in a cache whose settings may differ from those that it was loaded with. The
/// reader's TTL bounds a value that has none of its own, and its refresh is due as a copy's would be.
pub(super) fn for_reader(expiry: &Expiry, envelope: &Envelope<'_>) -> Deadlines {
    let (mut deadlines, born) = (envelope.deadlines, birth(envelope));
    let longest = expiry.ttl as f64 * (1.0 + expiry.jitter);
    let is_the_caches = envelope.stamp.is_none_or(|stamp| stamp.ttl_source == TtlSource::Cache);
    if is_the_caches && deadlines.expires.saturating_sub(born) as f64 > longest {
        deadlines = shortened(deadlines, envelope, expiry.ttl);
    }
    let lead = expiry.refresh_lead(deadlines.expires.saturating_sub(born));
    Deadlines { refresh_at: deadlines.refresh_at.min(deadlines.expires - lead), ..deadlines }
}

/// The terms on which a value whose TTL has been drawn is stored here, fresh for at most `limit`.
pub(super) fn local(overrides: Overrides, ttl: Nanos, limit: Nanos) -> Overrides {
    let limit = Limit::new(limit).filter(|_| limit < ttl.saturating_sub(overrides.age));
    Overrides { ttl: Some(ttl), is_jittered: true, limit, ..overrides }
}

/// The terms on which a copy made `now` has the shared value's age and `deadlines`.
pub(super) fn of_copy(
    expiry: &Expiry,
    envelope: &Envelope<'_>,
    deadlines: Deadlines,
    (now, limit): (UnixNanos, Nanos),
) -> Overrides {
    let Deadlines { expires, stale_until, gone_at, .. } = deadlines;
    let born = birth(envelope).min(now).min(expires);
    let span = |from: UnixNanos, to: UnixNanos| (to - from).min(FOREVER);
    let windows = [stale_until, gone_at].map(|end| span(expires, end));
    // The cache's own windows take no room in an entry.
    let are_unusual = windows != [expiry.revalidate, expiry.revalidate.max(expiry.if_error)];
    let [revalidate, if_error] = windows.map(|window| are_unusual.then_some(window));
    let tags = &envelope.tags;
    let tags = (!tags.is_empty()).then(|| Arc::new(tags.iter().map(|&tag| tag.into()).collect()));
    let has_own_ttl = envelope.stamp.is_some_and(|stamp| stamp.ttl_source == TtlSource::Item);
    let terms = Overrides {
        has_own_ttl,
        revalidate,
        if_error,
        tags,
        age: now - born,
        ..Overrides::default()
    };
    local(terms, span(born, expires), limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expiry() -> Expiry {
        Expiry { ttl: 10, revalidate: 2, if_error: 5, refresh_ahead: 0.2, ..Expiry::default() }
    }

    /// What is left of the TTL and of each window, for a copy made `now` by the wall clock.
    fn left_at(deadlines: Deadlines, now: UnixNanos, limit: Nanos) -> [Nanos; 3] {
        let envelope = Envelope { deadlines, ..Envelope::default() };
        let terms = of_copy(&expiry(), &envelope, deadlines, (now, limit));
        let (detail, extras) = expiry().stamp(1000, terms, 1, 0).tail.unwrap();
        let life = expiry().lifetime(&detail, extras.as_ref());
        assert_eq!(1000 - life.born, now - deadlines.load_began);
        [life.expires, life.stale_until, life.gone_at].map(|end| end.saturating_sub(1000))
    }

    #[test]
    fn deadlines_follow_the_caches_settings() {
        let Deadlines { load_began, refresh_at, expires, stale_until, gone_at } =
            deadlines(&expiry(), &Overrides::default(), 97..100);
        assert_eq!(
            [load_began, refresh_at, expires, stale_until, gone_at],
            [97, 108, 110, 112, 115]
        );
    }

    #[test]
    fn a_copy_gets_what_is_left_of_each_window() {
        let deadlines = deadlines(&expiry(), &Overrides::default(), 97..100);
        assert_eq!(left_at(deadlines, 104, FOREVER), [6, 8, 11]);
        assert_eq!(left_at(deadlines, 104, 1), [1, 3, 6]);
        assert_eq!(left_at(deadlines, 111, 1), [0, 1, 4]);
        assert_eq!(left_at(deadlines, 113, 1), [0, 0, 2]);
    }

    #[test]
    fn the_latest_deadlines_do_not_overflow() {
        let max = UnixNanos::MAX;
        let deadlines =
            Deadlines { expires: max / 2, stale_until: max, gone_at: max, ..Deadlines::default() };
        assert_eq!(left_at(deadlines, 0, FOREVER), [FOREVER, 2 * FOREVER, 2 * FOREVER]);
    }
}
