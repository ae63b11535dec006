//! What the frames hold, as MessagePack: a header, and then one record for each value.
//!
//! docs/snapshot-format.md describes the fields.

use std::io;
use std::sync::Arc;

use rmp::{decode, encode};
use serde::{Deserialize, Serialize};

use super::frames::invalid;
use crate::engine::snapshot::{Profile, Saved};

const OWN_TTL: u8 = 1;
const MARKED_STALE: u8 = 2;

pub(super) struct Header {
    pub schema: String,
    /// When the save began: nanoseconds since 1970, and the time by the cache's clock if that is
    /// not a real one.
    pub wall_time: u64,
    pub own_time: Option<u64>,
    pub profile: Profile,
}

impl Header {
    pub fn write(&self, payload: &mut Vec<u8>) -> io::Result<()> {
        let Self { schema, wall_time, own_time, profile: Profile { ttl, recency_share, weights } } =
            self;
        write_fields(payload, (schema, wall_time, own_time, ttl, recency_share, weights))
    }

    pub fn read(mut payload: &[u8]) -> io::Result<Self> {
        let (schema, wall_time, own_time, ttl, recency_share, weights) = read_fields(&mut payload)?;
        Ok(Self { schema, wall_time, own_time, profile: Profile { ttl, recency_share, weights } })
    }
}

pub(super) struct Record<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub saved: Saved,
}

pub(super) fn write(payload: &mut Vec<u8>, key: &[u8], value: &[u8], it: &Saved) -> io::Result<()> {
    for bytes in [key, value] {
        if u32::try_from(bytes.len()).is_err() {
            return Err(invalid("a key or value takes 4 GiB or more"));
        }
        encode::write_bin(payload, bytes)?;
    }
    let flags = OWN_TTL * u8::from(it.has_own_ttl) + MARKED_STALE * u8::from(it.is_marked_stale);
    let Saved { standing, weight, born, last_used, ttl, load_time, cost, .. } = it;
    let (spans, tags) = ((it.revalidate, it.if_error, it.kept), it.tags.as_deref());
    write_fields(
        payload,
        (standing, weight, flags, born, last_used, ttl, spans, load_time, cost, tags),
    )
}

pub(super) fn read<'a>(payload: &mut &'a [u8]) -> io::Result<Record<'a>> {
    let (key, value) = (read_bytes(payload)?, read_bytes(payload)?);
    let (standing, weight, flags, born, last_used, ttl, spans, load_time, cost, tags) =
        read_fields(payload)?;
    let (revalidate, if_error, kept) = spans;
    let flags: u8 = flags;
    let has = |flag| flags & flag != 0;
    let saved = Saved {
        standing,
        weight,
        born,
        last_used,
        ttl,
        has_own_ttl: has(OWN_TTL),
        is_marked_stale: has(MARKED_STALE),
        revalidate,
        if_error,
        kept,
        load_time,
        cost,
        tags: Option::map(tags, Arc::new),
    };
    Ok(Record { key, value, saved })
}

fn write_fields(payload: &mut Vec<u8>, fields: impl Serialize) -> io::Result<()> {
    rmp_serde::encode::write(payload, &fields).map_err(io::Error::other)
}

fn read_fields<T: for<'de> Deserialize<'de>>(payload: &mut &[u8]) -> io::Result<T> {
    rmp_serde::from_read(payload).map_err(malformed)
}

fn read_bytes<'a>(payload: &mut &'a [u8]) -> io::Result<&'a [u8]> {
    let length = decode::read_bin_len(payload).map_err(malformed)?;
    payload.split_off(..length as usize).ok_or_else(|| malformed("a record overruns its frame"))
}

fn malformed(cause: impl std::fmt::Display) -> io::Error {
    invalid(format_args!("the snapshot is malformed, though its checksums match: {cause}"))
}
