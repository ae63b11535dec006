//! The stored form of a shared value. `docs/fleet-format.md` specifies it.

use std::num::NonZeroU64;
use std::time::SystemTime;

const MAGIC: &[u8] = b"hl";
const VERSION: u8 = 1;

/// The length of a placeholder. So many bytes also tell any two loads' envelopes apart.
pub(super) const HEAD_LENGTH: usize = 67;
/// The length of the magic, the version and the deadlines.
pub(super) const DEADLINES_END: usize = 43;

/// Nanoseconds since the Unix epoch.
pub(super) type UnixNanos = u64;

pub(super) fn unix_now() -> UnixNanos {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as UnixNanos
}

/// The first bytes of a stored value, which stand for it in comparisons on the server.
pub(super) fn head(stored: &[u8]) -> &[u8] {
    &stored[..stored.len().min(HEAD_LENGTH)]
}

/// What a claim stores under a name that has no value, so that an invalidation has something to
/// remove and can be told from a lease that merely ran out. Any reader finds it long expired.
pub(super) fn placeholder(owner: u128) -> Vec<u8> {
    Envelope { value: &owner.to_be_bytes(), ..Envelope::default() }.to_bytes()
}

/// Whether all deadlines are zero, as in a placeholder.
pub(super) fn is_blank(stored: &[u8]) -> bool {
    stored.starts_with(&placeholder(0)[..DEADLINES_END])
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Deadlines {
    pub load_began: UnixNanos,
    /// From here a process that needs the value competes to reload it, though it is still fresh.
    pub refresh_at: UnixNanos,
    pub expires: UnixNanos,
    /// The end of the stale-while-revalidate window.
    pub stale_until: UnixNanos,
    /// The end of every window, stale-if-error included.
    pub gone_at: UnixNanos,
}

impl Deadlines {
    /// The same spans, from a later start.
    pub(super) fn shifted(self, by: UnixNanos) -> Self {
        Self {
            load_began: self.load_began + by,
            refresh_at: self.refresh_at + by,
            expires: self.expires + by,
            stale_until: self.stale_until + by,
            gone_at: self.gone_at + by,
        }
    }
}

/// The evidence that a value was valid when it was stored, and what a reader needs to apply its own
/// TTL. It is stored as the first tag, which earlier versions carry along unread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    pub ttl_source: TtlSource,
    pub load_millis: u32,
    pub proof: Proof,
    /// On a Cluster, one that relies on another node. Either is enough.
    pub spare: Option<Proof>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TtlSource {
    /// The settings of the cache that loaded the value.
    Cache,
    /// That cache's `ttl_from`.
    Computed,
    Item,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Proof {
    /// Which of the namespace's generations it names.
    pub copy: u8,
    /// A digest of that generation and of those of the value's tags.
    pub generations: u64,
    /// A digest of the incarnations of the servers that hold those and the value, if all are known.
    pub servers: Option<NonZeroU64>,
}

impl Stamp {
    const PREFIX: &str = "herdless/2 ";

    pub fn proofs(self) -> impl Iterator<Item = Proof> {
        [self.proof].into_iter().chain(self.spare)
    }

    fn to_tag(self) -> String {
        let proofs = self.proofs().map(|Proof { copy, generations, servers }| {
            format!(" {copy:x} {generations:x} {:x}", servers.map_or(0, NonZeroU64::get))
        });
        let (source, proofs) = (self.ttl_source as u8, proofs.collect::<String>());
        format!("{}{source:x} {:x}{proofs}", Self::PREFIX, self.load_millis)
    }

    fn parse(tag: &str) -> Option<Self> {
        let mut fields = tag.strip_prefix(Self::PREFIX)?.split(' ');
        let mut number = || u64::from_str_radix(fields.next()?, 16).ok();
        let sources = [TtlSource::Cache, TtlSource::Computed, TtlSource::Item];
        let ttl_source = *sources.get(usize::try_from(number()?).ok()?)?;
        let load_millis = number()?.try_into().ok()?;
        let mut proof = || {
            let (copy, generations) = (number()?.try_into().ok()?, number()?);
            Some(Proof { copy, generations, servers: NonZeroU64::new(number()?) })
        };
        Some(Self { ttl_source, load_millis, proof: proof()?, spare: proof() })
    }
}

/// The default is a value that is long gone.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Envelope<'a> {
    pub deadlines: Deadlines,
    /// `None` in a value from version 0.1 or 0.2.
    pub stamp: Option<Stamp>,
    pub tags: Vec<&'a str>,
    pub value: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let Deadlines { load_began, refresh_at, expires, stale_until, gone_at } = self.deadlines;
        let mut bytes = [MAGIC, &[VERSION]].concat();
        let stamp = self.stamp.map(Stamp::to_tag);
        let tags: Vec<_> = stamp.as_deref().into_iter().chain(self.tags.iter().copied()).collect();
        for number in [load_began, refresh_at, expires, stale_until, gone_at, tags.len() as u64] {
            bytes.extend(number.to_be_bytes());
        }
        for tag in tags {
            bytes.extend((tag.len() as u64).to_be_bytes());
            bytes.extend(tag.as_bytes());
        }
        bytes.extend(self.value);
        bytes
    }

    /// `None` for another version, and for anything malformed.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(MAGIC)?.strip_prefix(&[VERSION])?;
        let number =
            |rest: &mut &[u8]| Some(u64::from_be_bytes(rest.split_off(..8)?.try_into().ok()?));
        let mut times = [0; 5];
        for time in &mut times {
            *time = number(&mut rest)?;
        }
        let mut tags = Vec::new();
        for _ in 0..number(&mut rest)? {
            let length = usize::try_from(number(&mut rest)?).ok()?;
            tags.push(str::from_utf8(rest.split_off(..length)?).ok()?);
        }
        let stamp = tags.first().copied().and_then(Stamp::parse);
        tags.drain(..usize::from(stamp.is_some()));
        let [load_began, refresh_at, expires, stale_until, gone_at] = times;
        let deadlines = Deadlines { load_began, refresh_at, expires, stale_until, gone_at };
        times.is_sorted().then_some(Self { deadlines, stamp, tags, value: rest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &[u8] = b"hl\x01\
        \x18\xfa\xe2\x76\x93\xb4\x00\x00\
        \x18\xfa\xe2\x76\xcf\x4e\xca\x00\
        \x18\xfa\xe2\x77\x0a\xe9\x94\x00\
        \x18\xfa\xe2\x77\x46\x84\x5e\x00\
        \x18\xfa\xe2\x77\x82\x1f\x28\x00\
        \0\0\0\0\0\0\0\0\
        \xa2hi";
    const TAGGED: &[u8] = b"hl\x01\
        \x18\xfa\xe2\x76\x93\xb4\x00\x00\
        \x18\xfa\xe2\x76\xcf\x4e\xca\x00\
        \x18\xfa\xe2\x77\x0a\xe9\x94\x00\
        \x18\xfa\xe2\x77\x46\x84\x5e\x00\
        \x18\xfa\xe2\x77\x82\x1f\x28\x00\
        \0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x02\xc3\xa9\0\0\0\0\0\0\0\0";
    const SECOND: u64 = 1_000_000_000;
    const DEADLINES: Deadlines = Deadlines {
        load_began: 1_800_000_000 * SECOND,
        refresh_at: 1_800_000_001 * SECOND,
        expires: 1_800_000_002 * SECOND,
        stale_until: 1_800_000_003 * SECOND,
        gone_at: 1_800_000_004 * SECOND,
    };

    #[test]
    fn the_stored_samples_of_version_1_read_and_write_the_same() {
        let plain = Envelope { deadlines: DEADLINES, stamp: None, tags: vec![], value: b"\xa2hi" };
        let tagged =
            Envelope { deadlines: DEADLINES, stamp: None, tags: vec!["é", ""], value: b"" };
        for (stored, envelope) in [(PLAIN, plain), (TAGGED, tagged)] {
            assert_eq!(envelope.to_bytes(), stored);
            assert_eq!(Envelope::parse(stored), Some(envelope));
        }
    }

    #[test]
    fn a_stamp_is_stored_as_the_first_tag() {
        let proof = Proof { copy: 7, generations: 0xab, servers: NonZeroU64::new(0xcd) };
        let spare = Some(Proof { copy: 0, generations: 0xef, servers: None });
        let stamp = Stamp { ttl_source: TtlSource::Item, load_millis: 16, proof, spare };
        let envelope =
            |stamp, tags| Envelope { deadlines: DEADLINES, stamp, tags, value: b"\xa2hi" };
        let stored = envelope(None, vec!["herdless/2 2 10 7 ab cd 0 ef 0", "é"]).to_bytes();
        assert_eq!(envelope(Some(stamp), vec!["é"]).to_bytes(), stored);
        assert_eq!(Envelope::parse(&stored), Some(envelope(Some(stamp), vec!["é"])));
    }

    #[test]
    fn other_versions_and_cut_headers_are_unreadable() {
        assert_eq!(Envelope::parse(&[b"hl\x02", &PLAIN[3..]].concat()), None);
        for length in 0..TAGGED.len() {
            assert_eq!(Envelope::parse(&TAGGED[..length]), None);
        }
    }

    #[test]
    fn whatever_parses_is_well_formed() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut parsed = 0;
        for _ in 0..20_000 {
            let mut bytes = TAGGED.to_vec();
            for _ in 0..random.usize(1..4) {
                bytes[random.usize(..TAGGED.len())] = random.u8(..);
            }
            if let Some(envelope) = Envelope::parse(&bytes) {
                assert!(envelope.deadlines.expires <= envelope.deadlines.gone_at);
                assert_eq!(envelope.to_bytes(), bytes);
                parsed += 1;
            }
        }
        assert!(parsed > 100);
    }
}
