//! The stored form, and files that are not what they should be.

use std::fs;
use std::io::{self, ErrorKind};

use herdless::snapshot::{self, Codec, Format, MessagePack};
use serde::{Deserialize, Serialize};

use super::*;

/// Written by the first release with snapshots, 10 s into a mock clock's time. Never replace it.
const VERSION_1: &[u8] = include_bytes!("version-1.snapshot");

fn assert_fails(result: io::Result<usize>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

/// As docs/snapshot-format.md describes it.
fn framed(payloads: &[&[u8]]) -> Vec<u8> {
    let (mut bytes, mut checksum) = (VERSION_1[..16].to_vec(), crc32fast::Hasher::new());
    for payload in payloads {
        for part in [&(payload.len() as u64).to_le_bytes()[..], payload] {
            checksum.update(part);
            bytes.extend([part, &checksum.clone().finalize().to_le_bytes()].concat());
        }
    }
    bytes
}

fn header(wall_time: u64) -> Vec<u8> {
    let schema = "u32 as MessagePack => String as MessagePack";
    rmp_serde::to_vec(&(schema, wall_time, (), 1u64 << 61, 0, [0; 17])).unwrap()
}

#[test]
fn version_1_is_read_whole() {
    let clock = MockClock::new();
    let settings = || builder(&clock).stale_if_error(SECOND);
    clock.advance(15 * SECOND);
    let cache = restored(settings(), VERSION_1, Restore::AsSaved);
    assert_eq!([0, 2, 3].map(|key| cache.get(&key).unwrap()), ["0", "own", "tagged"]);
    assert_eq!(served(&cache, 0), Some((Source::Fresh, 15 * SECOND)));
    assert_eq!(served(&cache, 1), Some((Source::Stale, 15 * SECOND)));
    cache.set_capacity(1);
    clock.advance(2 * TTL + 44 * SECOND);
    assert_eq!(served(&cache, 2), Some((Source::Stale, 179 * SECOND)));
    cache.invalidate_tag("red");
    assert!(cache.is_empty());
}

#[test]
fn every_cut_and_every_damaged_byte_is_an_error() {
    let clock = MockClock::new();
    let cache = builder(&clock).build().unwrap();
    let snapshot = saved(&filled(builder(&clock), 3));
    for length in 0..snapshot.len() {
        let result = cache.restore(&snapshot[..length], Restore::AsSaved);
        assert_fails(result, ErrorKind::UnexpectedEof, "cut short");
        let mut damaged = snapshot.clone();
        damaged[length] ^= 1 << (length % 8);
        let cause = match length {
            ..12 => "not a herdless snapshot",
            12..16 => "format version",
            _ => "damaged",
        };
        assert_fails(cache.restore(&damaged[..], Restore::AsSaved), ErrorKind::InvalidData, cause);
    }
    assert!(cache.iter().all(|(key, value)| value == key.to_string()));
}

#[test]
fn a_missing_frame_is_noticed() {
    let (header, cache) = (header(0), Cache::new(10));
    let (whole, start) = (framed(&[&header, b"lost", b""]), framed(&[&header]));
    let spliced = [&start, &whole[whole.len() - 16..]].concat();
    assert_fails(cache.restore(&spliced[..], Restore::AsSaved), ErrorKind::InvalidData, "damaged");
}

#[test]
fn huge_lengths_allocate_nothing_even_with_right_checksums() {
    let (header, cache) = (header(0), Cache::new(10));
    let mut endless = framed(&[]);
    endless.extend(u64::MAX.to_le_bytes());
    endless.extend(crc32fast::hash(&u64::MAX.to_le_bytes()).to_le_bytes());
    let fields = b"\xc4\x01\x01\xc4\x01\xa0\x99\0\0\0\0\0\0\x93\xc0\xc0\xc0\0";
    let snapshots = [
        endless,
        framed(&[b"\x96\xdb\xff\xff\xff\xff"]),
        framed(&[&header, b"\xc6\xff\xff\xff\xff"]),
        framed(&[&header, &[fields, &b"\xdd\xff\xff\xff\xff"[..]].concat()]),
        framed(&[&header, &[fields, &b"\x91\xdb\xff\xff\xff\xff"[..]].concat()]),
    ];
    for snapshot in snapshots {
        let restore = || drop(cache.restore(&snapshot[..], Restore::AsSaved).unwrap_err());
        assert!(allocation_counter::measure(restore).bytes_max < 3 << 20);
    }
}

#[test]
fn a_snapshot_from_the_future_is_refused() {
    let result = Cache::new(10).restore(&framed(&[&header(u64::MAX), b""])[..], Restore::AsSaved);
    assert_fails(result, ErrorKind::InvalidData, "in the future");
}

#[test]
fn another_type_or_codec_is_refused_though_it_would_decode() {
    struct Decimal;
    impl Codec<u32> for Decimal {
        fn encode(&self, value: &u32) -> Result<Vec<u8>, snapshot::Error> {
            Ok(value.to_string().into())
        }
        fn decode(&self, bytes: &[u8]) -> Result<u32, snapshot::Error> {
            Ok(str::from_utf8(bytes).unwrap().parse().unwrap())
        }
    }
    let (cache, mut snapshot) = (herdless::Cache::<u32, u32>::new(10), Vec::new());
    cache.insert(1, 7);
    Format::new(MessagePack, Decimal).save(&cache, &mut snapshot).unwrap();
    let result = cache.restore(&snapshot[..], Restore::AsSaved);
    assert_fails(
        result,
        ErrorKind::InvalidData,
        "another type: it holds `u32 as MessagePack => u32 as Decimal`",
    );
    cache.invalidate_all();
    Format::new(MessagePack, Decimal).restore(&cache, &snapshot[..], Restore::AsSaved).unwrap();
    assert_eq!(cache.get(&1), Some(7));

    let result = herdless::Cache::<i64, String>::new(10).restore(VERSION_1, Restore::AsSaved);
    assert_fails(result, ErrorKind::InvalidData, "another type");
}

#[test]
fn a_type_may_gain_a_field_that_has_a_default() {
    fn first_version() -> Vec<u8> {
        #[derive(Serialize, Deserialize)]
        struct User {
            id: u32,
        }
        let (cache, mut snapshot) = (herdless::Cache::new(10), Vec::new());
        cache.insert(1u32, User { id: 7 });
        cache.save(&mut snapshot).unwrap();
        snapshot
    }
    {
        #[derive(Serialize, Deserialize)]
        struct User {
            id: u32,
            name: Option<String>,
        }
        let cache = herdless::Cache::<u32, User>::new(10);
        assert_eq!(cache.restore(&first_version()[..], Restore::AsSaved).unwrap(), 1);
    }
    #[derive(Serialize, Deserialize)]
    struct User {
        id: u32,
        name: String,
    }
    let result =
        herdless::Cache::<u32, User>::new(10).restore(&first_version()[..], Restore::AsSaved);
    assert_fails(result, ErrorKind::InvalidData, "missing field `name`");
}

#[test]
fn several_snapshots_can_share_a_stream() {
    let clock = MockClock::new();
    let stream = [1, 2].map(|keys| saved(&filled(builder(&clock), keys))).concat();
    let mut reader = &stream[..];
    for keys in [1, 2] {
        let cache = builder(&clock).build().unwrap();
        assert_eq!(cache.restore(&mut reader, Restore::AsSaved).unwrap(), keys);
    }
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache");
    let build = || herdless::Cache::<Option<Option<u32>>, u32>::new(10);
    let missing = build().restore_from_file(&path, Restore::AsSaved);
    assert_fails(missing, ErrorKind::NotFound, path.to_str().unwrap());

    fs::write(&path, "another program's file").unwrap();
    let cache = build();
    cache.insert(None, 1);
    assert_eq!(cache.save_to_file(&path).unwrap(), 1);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(&path).unwrap()) & 0o777, 0o600);

    // It would read back as the other key.
    cache.insert(Some(None), 2);
    assert_fails(cache.save_to_file(&path), ErrorKind::InvalidData, "a key cannot be saved");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(build().restore_from_file(&path, Restore::AsSaved).unwrap(), 1);
}
