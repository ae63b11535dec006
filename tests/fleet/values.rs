//! Keys, codecs, and what is found in the store.

use std::time::Duration;

use herdless::Cache;
use herdless::remote::{Codec, Error, ErrorKind, MessagePack};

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
