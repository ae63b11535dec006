//! The reader of snapshots. Checksums would stop nearly every random input at the door, so this
//! builds a snapshot with any field values and right checksums, and may then damage it.

use std::collections::HashSet;
use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::snapshot::{Codec, Error, Format, MessagePack};
use herdless::{MockClock, Restore};

use crate::{Cache, Collider, Key, Script, Value};

const SIGNATURE_AND_VERSION: &[u8] = b"\x89herdless\r\n\x1a\x01\0\0\0";

#[derive(Arbitrary, Debug)]
pub struct Setup {
    hasher: Collider,
    is_weighted: bool,
    capacity: u8,
    ttl: Option<Span>,
    idle: Option<Span>,
    window: Span,
    has_jitter: bool,
    is_stale: bool,
    /// The header's fields, and the time that passes before the restore.
    saved_ttl: Span,
    recency_share: u16,
    weights: [Span; 17],
    downtime: Span,
    damage: Option<Damage>,
}

/// Of any order of magnitude.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Span(i8, u8);

impl Span {
    fn signed(self) -> i64 {
        i64::from(self.0) << (self.1 % 64)
    }

    fn nanos(self) -> u64 {
        if self.0 == -1 { self.signed() as u64 } else { self.signed().unsigned_abs() }
    }

    fn duration(self) -> Duration {
        Duration::from_nanos(self.nanos())
    }
}

#[derive(Arbitrary, Debug)]
enum Damage {
    Cut { at: u16 },
    Flip { at: u16, bit: u8 },
}

#[derive(Arbitrary, Debug)]
pub enum Step {
    Record {
        key: u8,
        value: (u32, u8),
        numbers: (u8, u32, u8),
        times: [Span; 5],
        windows: [Option<Span>; 3],
        tags: Option<u8>,
    },
    /// Bytes in place of a record.
    Raw(Vec<u8>),
    EndFrame,
}

struct Values;

impl Codec<Value> for Values {
    fn encode(&self, value: &Value) -> Result<Vec<u8>, Error> {
        MessagePack.encode(&(value.id, value.weight))
    }

    fn decode(&self, bytes: &[u8]) -> Result<Value, Error> {
        let (id, weight) = MessagePack.decode(bytes)?;
        Ok(Value { id, weight, _alive: Default::default() })
    }
}

fn add_frame(snapshot: &mut Vec<u8>, checksum: &mut crc32fast::Hasher, payload: &[u8]) {
    for part in [&(payload.len() as u64).to_le_bytes()[..], payload] {
        checksum.update(part);
        snapshot.extend([part, &checksum.clone().finalize().to_le_bytes()].concat());
    }
}

fn build(setup: &Setup, clock: &MockClock) -> Cache {
    let mut builder = crate::builder(setup.hasher, setup.is_weighted).clock(clock.clone());
    builder = builder.stale_while_revalidate(setup.window.duration());
    builder = builder.ttl(setup.ttl.map_or(Duration::MAX, Span::duration));
    if let Some(idle) = setup.idle {
        builder = builder.time_to_idle(idle.duration());
    }
    if setup.has_jitter {
        builder = builder.jitter(0.5).refresh_ahead(0.2).early_refresh(1.0);
    }
    let cache = builder.build().unwrap();
    cache.set_capacity(setup.capacity.into());
    cache
}

pub fn run(Script { setup, steps }: Script<Setup, Step>) {
    let header = (
        "fuzz",
        0,
        Some(0),
        setup.saved_ttl.nanos(),
        setup.recency_share,
        setup.weights.map(Span::nanos),
    );
    let mut payloads = vec![rmp_serde::to_vec(&header).unwrap(), Vec::new()];
    let (mut written, mut is_well_formed) = (HashSet::<(Key, u32)>::new(), true);
    for step in steps {
        let payload = payloads.last_mut().unwrap();
        match step {
            Step::Record {
                key,
                value,
                numbers: (standing, weight, flags),
                times,
                windows,
                tags,
            } => {
                written.insert((key.into(), value.0));
                for bytes in
                    [MessagePack.encode(&key).unwrap(), MessagePack.encode(&value).unwrap()]
                {
                    payload.extend([&[0xc4, bytes.len() as u8], &bytes[..]].concat());
                }
                let [born, used, ttl, load_time, cost] = times;
                let windows = windows.map(|window| window.map(Span::nanos));
                let tags = tags.map(|count| vec!["tag"; usize::from(count % 3)]);
                let fields = (
                    standing,
                    weight,
                    flags,
                    born.signed(),
                    used.signed(),
                    ttl.nanos(),
                    windows,
                    load_time.nanos(),
                    Some(cost.nanos()).filter(|cost| *cost > 0),
                    tags,
                );
                rmp_serde::encode::write(payload, &fields).unwrap();
            }
            Step::Raw(bytes) => {
                is_well_formed &= bytes.is_empty();
                payload.extend(bytes);
            }
            Step::EndFrame => payloads.push(Vec::new()),
        }
    }
    let (mut snapshot, mut checksum) = (SIGNATURE_AND_VERSION.to_vec(), crc32fast::Hasher::new());
    for payload in payloads.iter().filter(|payload| !payload.is_empty()).chain([&Vec::new()]) {
        add_frame(&mut snapshot, &mut checksum, payload);
    }
    let length = snapshot.len();
    match setup.damage {
        Some(Damage::Cut { at }) => snapshot.truncate(usize::from(at) % length),
        Some(Damage::Flip { at, bit }) => snapshot[usize::from(at) % length] ^= 1 << (bit % 8),
        None => {}
    }

    let (clock, format) = (MockClock::new(), Format::new(MessagePack, Values).schema("fuzz"));
    clock.advance(setup.downtime.duration());
    let cache = build(&setup, &clock);
    let how = if setup.is_stale { Restore::AsStale } else { Restore::AsSaved };
    let result = format.restore(&cache, &snapshot[..], how);
    assert!(result.is_err() || setup.damage.is_none(), "the damage went unnoticed");
    if is_well_formed {
        assert!(result.is_ok() || setup.damage.is_some(), "{result:?}");
        assert!(cache.iter().all(|(key, value)| written.contains(&(key, value.id))));
    }
    assert!(!setup.is_stale || cache.iter().next().is_none());
    cache.check_invariants(|_, _| ());

    // Whatever came in can be saved again, and is no fresher for it.
    let (mut again, copy) = (Vec::new(), build(&setup, &clock));
    format.save(&cache, &mut again).unwrap();
    format.restore(&copy, &again[..], Restore::AsSaved).unwrap();
    assert!(copy.iter().all(|(key, value)| cache.peek(&key).is_some_and(|own| own.id == value.id)));
}
