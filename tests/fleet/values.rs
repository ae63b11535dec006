//! Keys, codecs, and what is found in the store.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use herdless::remote::{Codec, Error, ErrorKind, MessagePack};
use herdless::{Cache, MockClock};
use serde::{Deserialize, Serialize};

use crate::replica::{Replica, offer, offer_at};
use crate::servers::Backend;

/// The key "ada" in the namespace "users".
const NAME: &str =
    "herdless:users:entry:{2a186619611a3de3a0a136e2700ea597cb047c972b4dbfd7b686859eed71efef}";
/// Version 1 of "hi", with no tags: loaded in 2020 and fresh until 2262.
const STORED: &[u8] = b"hl\x01\x16\0\0\0\0\0\0\0\
    \x80\0\0\0\0\0\0\0\x80\0\0\0\0\0\0\0\x80\0\0\0\0\0\0\0\x80\0\0\0\0\0\0\0\
    \0\0\0\0\0\0\0\0\xa2hi";

on_backends!([memory, redis, memcached, cluster]: any_key_in_any_namespace_has_its_own_value);
on_backends!([memory, redis, memcached]: a_stored_sample_is_read_and_a_spoilt_one_is_a_counted_miss);
on_backends!([redis, memcached]: a_value_nested_too_deep_for_the_stack_is_a_counted_miss);
on_backends!([memory]: a_codec_that_fails_costs_only_the_sharing);

fn in_namespace(backend: &Backend, namespace: &str) -> Replica {
    let cache = Cache::new(100);
    backend.fleet().share(&cache, namespace).unwrap();
    cache
}

fn any_key_in_any_namespace_has_its_own_value(backend: Backend) {
    let long = "ключ ".repeat(1000);
    let texts = ["", "a", "a b", "a_b", "a\r\nflush_all\r\n", "}{\0", &long, &format!("{long}2")];
    for namespace in texts {
        let [here, there] = [(); 2].map(|()| in_namespace(&backend, namespace));
        for key in texts {
            let value = format!("{namespace:?} {key:?}");
            assert_eq!(offer_at(&here, key, &value), value);
            assert_eq!(offer_at(&there, key, "mine"), value);
        }
    }
}

fn a_stored_sample_is_read_and_a_spoilt_one_is_a_counted_miss(backend: Backend) {
    let store = backend.store();
    let read = |bytes: &[u8]| {
        let keep = Duration::from_secs(600);
        assert!(
            store.acquire(NAME, 1, keep).unwrap() && store.publish(NAME, 1, bytes, keep).unwrap()
        );
        let cache = in_namespace(&backend, "users");
        (offer_at(&cache, "ada", "mine"), cache.fleet_stats().unreadable)
    };
    assert_eq!(read(STORED), ("hi".into(), 0));
    // It has no evidence, so it is not trusted for ever.
    let clock = MockClock::new();
    let cache: Replica = Cache::builder(10).clock(clock.clone()).build().unwrap();
    backend.fleet_with(|it| it.local_ttl(Duration::MAX)).share(&cache, "users").unwrap();
    assert_eq!(offer_at(&cache, "ada", "mine"), "hi");
    for is_fresh in [true, false] {
        clock.advance(Duration::from_mins(if is_fresh { 29 } else { 32 }));
        assert_eq!(cache.get("ada").is_some(), is_fresh);
    }

    let later_version = [b"hl\x02", &STORED[3..]].concat();
    let a_number = [&STORED[..STORED.len() - 3], b"\x07"].concat();
    for spoilt in [&later_version, &a_number, &STORED[..20], &STORED[..STORED.len() - 1], b"\xff"] {
        assert_eq!(read(spoilt), ("mine".into(), 1));
        assert_eq!(offer_at(&in_namespace(&backend, "users"), "ada", "other"), "mine");
    }
}

fn a_value_nested_too_deep_for_the_stack_is_a_counted_miss(backend: Backend) {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    enum Rule {
        Any,
        Not(Box<Rule>),
    }
    let (store, keep) = (backend.store(), Duration::from_secs(600));
    for (depth, unreadable) in [(100_000, 1), (128, 1), (127, 0)] {
        let bytes = [&STORED[..STORED.len() - 3], &b"\x81\xa3Not".repeat(depth), b"\xa3Any"];
        assert!(store.acquire(NAME, 1, keep).unwrap());
        assert!(store.publish(NAME, 1, &bytes.concat(), keep).unwrap());
        let cache = Cache::<String, Rule>::new(10);
        backend.fleet().share(&cache, "users").unwrap();
        let is_mine = cache.get_or_load("ada", || Ok::<_, ()>(Rule::Any)) == Ok(Rule::Any);
        assert_eq!((is_mine, cache.fleet_stats().unreadable), (unreadable == 1, unreadable));
    }
}

fn a_codec_that_fails_costs_only_the_sharing(backend: Backend) {
    struct Ascii;
    impl Codec<String> for Ascii {
        fn encode(&self, text: &String) -> Result<Vec<u8>, Error> {
            assert_ne!(text, "panic", "this codec is meant to panic");
            let bytes = text.is_ascii().then(|| text.clone().into_bytes());
            bytes.ok_or_else(|| Error::new(ErrorKind::Codec, "not ASCII"))
        }
        fn decode(&self, bytes: &[u8]) -> Result<String, Error> {
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }
    let fleet = backend.fleet();
    let [first, second, third, last, picky] = [(); 5].map(|()| Cache::new(10));
    for cache in [&first, &second, &third, &last] {
        fleet.share_with(cache, "test", MessagePack, Ascii).unwrap();
    }
    for (cache, value) in [(&first, "é"), (&second, "panic")] {
        assert_eq!([offer(cache, value), offer(cache, "mine")], [value; 2]);
        assert_eq!(cache.fleet_stats().unshared, 1);
    }
    assert_eq!([offer(&third, ""), offer(&last, "mine")], [""; 2]);

    fleet.share_with(&picky, "picky", Ascii, MessagePack).unwrap();
    assert_eq!((offer_at(&picky, "é", "v"), picky.fleet_stats().fallbacks), ("v".into(), 1));
    assert!(fleet.last_error().unwrap().to_string().contains("not ASCII"));
    assert_eq!(picky.invalidate_everywhere("é").unwrap_err().kind(), ErrorKind::Codec);
    assert!(picky.is_empty());
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Host<T> {
    address: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened<T> {
    #[serde(flatten)]
    host: Host<T>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged<T> {
    Direct { address: T },
}

/// Each later variant is what one format makes of an address or a wide number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Exact(T),
    Table(BTreeMap<String, Vec<u8>>),
    Rough(f64),
}

/// Whether a second replica got the value. If not, the first must have said why.
fn is_shared<V>(codec: impl Codec<V> + Copy, value: V) -> bool
where
    V: Clone + Debug + PartialEq + Send + Sync + 'static,
{
    let fleet = Backend::memory().fleet();
    let [here, there] = [(); 2].map(|()| {
        let cache = Cache::<u8, V>::new(10);
        fleet.share_with(&cache, "test", MessagePack, codec).unwrap();
        assert_eq!(cache.get_or_load(&1, || Ok::<_, ()>(value.clone())).unwrap(), value);
        cache
    });
    let is_shared = there.stats().loads == 0;
    let cause = fleet.last_error().map(|error| error.to_string());
    assert_eq!(here.fleet_stats().unshared, u64::from(!is_shared), "{value:?}: {cause:?}");
    assert_eq!(cause.is_some_and(|cause| cause.contains("would not read back")), !is_shared);
    is_shared
}

/// Under `flatten`, `tag` and `untagged`, and then in a plain struct.
macro_rules! shared_forms {
    ($codec:expr, $address:expr) => {
        [
            is_shared($codec, Flattened { host: Host { address: $address } }),
            is_shared($codec, Tagged::Direct { address: $address }),
            is_shared($codec, Untagged::Exact($address)),
            is_shared($codec, Host { address: $address }),
        ]
    };
}

const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

#[test]
fn message_pack_shares_a_value_whole_or_reports_the_cause() {
    assert_eq!(shared_forms!(MessagePack, 7u64), [true; 4]);
    assert_eq!(shared_forms!(MessagePack, ADDRESS), [false, false, false, true]);
    assert_eq!(shared_forms!(MessagePack, u128::MAX), [false, false, false, true]);
}

#[cfg(feature = "json")]
#[test]
fn json_shares_a_value_whole_or_reports_the_cause() {
    use herdless::remote::Json;

    assert_eq!(shared_forms!(Json, ADDRESS), [true; 4]);
    assert_eq!(shared_forms!(Json, u128::MAX), [false, false, false, true]);
    assert!(!is_shared(Json, Some(f64::INFINITY)));
    let mut random = fastrand::Rng::with_seed(49);
    assert!(is_shared(Json, (0..1000).map(|_| random.f64() / random.f64()).collect::<Vec<_>>()));
}

#[test]
fn a_nested_none_stays_local() {
    let some_none = || Some(None::<u8>);
    assert!(!is_shared(MessagePack, some_none()) && !is_shared(MessagePack, Some(())));
    assert!(!is_shared(MessagePack, vec![Host { address: Some(Box::new(some_none())) }]));
    assert!(is_shared(MessagePack, (None::<Option<u8>>, Some(Some(1)), Some([None::<u8>]))));
    #[cfg(feature = "json")]
    assert!(!is_shared(herdless::remote::Json, some_none()));
}

#[test]
fn a_fleet_shares_one_pair_of_types_under_one_name() {
    let (fleet, signed) = (Backend::memory().fleet(), Cache::<u8, i8>::new(10));
    let (unsigned, other_keys) = (Cache::<u8, u8>::new(10), Cache::<u16, i8>::new(10));
    fleet.share(&signed, "test").unwrap();
    let error = fleet.clone().share(&unsigned, "test").unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("(u8, i8), not (u8, u8)")
    );
    assert!(fleet.share(&other_keys, "test").is_err());
    fleet.share(&unsigned, "other").unwrap();
}

#[test]
fn versions_share_values_across_an_added_field_that_has_a_default() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Next {
        address: u8,
        #[serde(default)]
        port: u16,
    }
    let backend = Backend::memory();
    let (old, new) = (Cache::<u8, Host<u8>>::new(10), Cache::<u8, Next>::new(10));
    backend.fleet().share(&old, "test").and(backend.fleet().share(&new, "test")).unwrap();
    old.get_or_load(&1, || Ok::<_, ()>(Host { address: 1 })).unwrap();
    new.get_or_load(&2, || Ok::<_, ()>(Next { address: 2, port: 80 })).unwrap();
    assert_eq!(new.get_or_load(&1, || Err(())), Ok(Next { address: 1, port: 0 }));
    assert_eq!(old.get_or_load(&2, || Err(())), Ok(Host { address: 2 }));
}
