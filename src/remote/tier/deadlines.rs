//! Between a cache's spans, on its own clock, and an envelope's deadlines, on the wall clock.

use std::ops::Range;
use std::sync::Arc;

use crate::remote::envelope::{Deadlines, Envelope, UnixNanos};
use crate::runtime::time::FOREVER;
use crate::value::lifetime::{Expiry, Overrides};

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

/// The terms on which a local copy made `now` ends when the shared value does.
pub(super) fn remaining(expiry: &Expiry, envelope: &Envelope<'_>, now: UnixNanos) -> Overrides {
    let Deadlines { expires, stale_until, gone_at, .. } = envelope.deadlines;
    let span = |from, to: UnixNanos| to.saturating_sub(from).min(FOREVER);
    let windows = [stale_until, gone_at].map(|end| span(expires.max(now), end));
    // The cache's own windows take no room in an entry.
    let are_unusual = windows != [expiry.revalidate, expiry.revalidate.max(expiry.if_error)];
    let [revalidate, if_error] = windows.map(|window| are_unusual.then_some(window));
    let tags = &envelope.tags;
    let tags = (!tags.is_empty()).then(|| Arc::new(tags.iter().map(|&tag| tag.into()).collect()));
    Overrides { ttl: Some(span(now, expires)), revalidate, if_error, tags, ..Overrides::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::time::Nanos;

    fn expiry() -> Expiry {
        Expiry { ttl: 10, revalidate: 2, if_error: 5, refresh_ahead: 0.2, ..Expiry::default() }
    }

    fn left_at(deadlines: Deadlines, now: UnixNanos) -> [Option<Nanos>; 3] {
        let overrides = remaining(&expiry(), &Envelope { deadlines, ..Envelope::default() }, now);
        [overrides.ttl, overrides.revalidate, overrides.if_error]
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
        assert_eq!(left_at(deadlines, 104), [Some(6), None, None]);
        assert_eq!(left_at(deadlines, 111), [Some(0), Some(1), Some(4)]);
        assert_eq!(left_at(deadlines, 113), [Some(0), Some(0), Some(2)]);
    }

    #[test]
    fn the_latest_deadlines_do_not_overflow() {
        let max = UnixNanos::MAX;
        let deadlines =
            Deadlines { expires: max / 2, stale_until: max, gone_at: max, ..Deadlines::default() };
        assert_eq!(left_at(deadlines, 1), [Some(FOREVER); 3]);
    }
}
