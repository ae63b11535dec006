//! What readers record about an entry: when it was last used, and how often.

const COUNT_BITS: u32 = 2;
pub(super) const MAX_COUNT: u16 = (1 << COUNT_BITS) - 1;

/// A policy's coarse time, counted in admissions. It wraps.
///
/// Its bits are those of an [`Access`] that has the highest count in this era, so that a reader
/// learns from one comparison that it has nothing to write.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Era(pub u16);

impl Era {
    /// Drops the top two bits of `number`.
    pub(super) fn numbered(number: u16) -> Era {
        Era(number << COUNT_BITS | MAX_COUNT)
    }

    pub(super) fn back(self, eras: u16) -> Era {
        Era(self.0.wrapping_sub(eras << COUNT_BITS))
    }

    /// The era as a 14-bit number.
    #[inline]
    pub(super) fn number(self) -> u16 {
        self.0 >> COUNT_BITS
    }

    /// Eras from the one numbered `earlier` to this one.
    #[inline]
    pub(super) fn since(self, earlier: u16) -> u16 {
        self.0.wrapping_sub(earlier << COUNT_BITS) >> COUNT_BITS
    }
}

/// The era of an entry's last use (14 bits) above a saturating count (2 bits) of its hits
/// since the policy last looked at it.
///
/// Readers and the policy race on it. A lost update costs a little accuracy and nothing else.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Access(pub u16);

impl Access {
    /// The record of an entry admitted in `era`.
    #[inline]
    pub(crate) fn new(era: Era) -> Access {
        Access(era.0 & !MAX_COUNT)
    }

    /// The record after a hit in `era`, or `None` if the hit changes nothing.
    #[inline]
    pub(crate) fn after_hit(self, era: Era) -> Option<Access> {
        if self.0 == era.0 {
            return None;
        }
        Some(Access::new(era).with_count((self.count() + 1).min(MAX_COUNT)))
    }

    /// Whether it was hit since the policy last looked at it.
    #[inline]
    pub(crate) fn has_hits(self) -> bool {
        self.count() > 0
    }

    /// A rank for listing the hottest keys: by count, then by recency. Higher is hotter.
    pub(crate) fn heat(self, era: Era) -> u32 {
        u32::from(self.count()) << 16 | u32::from(u16::MAX - self.idle(era))
    }

    /// A rank from 0 to 15 for a snapshot: by count, then roughly by recency.
    #[cfg(feature = "snapshot")]
    pub(crate) fn standing(self, era: Era) -> u8 {
        let recency = [4, 16, 64].into_iter().filter(|eras| self.idle(era) < *eras).count();
        (self.count() as u8) << 2 | recency as u8
    }

    /// The record of an entry that comes from a snapshot with this [standing](Self::standing).
    #[cfg(feature = "snapshot")]
    pub(crate) fn restored(era: Era, standing: u8) -> Access {
        Access::new(era).with_count(u16::from(standing >> 2).min(MAX_COUNT))
    }

    /// Eras since the last use.
    #[inline]
    pub(super) fn idle(self, now: Era) -> u16 {
        now.since(self.0 >> COUNT_BITS)
    }

    #[inline]
    pub(super) fn count(self) -> u16 {
        self.0 & MAX_COUNT
    }

    #[inline]
    pub(super) fn with_count(self, count: u16) -> Access {
        Access(self.0 & !MAX_COUNT | count)
    }
}
