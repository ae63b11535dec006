//! Remembering that a key has no value.

use herdless::{Item, LoadError, LoadOptions};

use crate::support::*;

fn absent() -> Item<u32> {
    Item::absent().ttl(WINDOW).tag("rows")
}

fn is_remembered(cache: &Numbers) -> bool {
    cache.entry(KEY).get_or_load_optional(|| ok(Some(1))) == Ok(None)
}

with_every_call! {
    fn an_absence_with_a_ttl_is_answered_without_a_load(mode) {
        for had_value in [false, true] {
            let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(TTL));
            if had_value {
                rig.expire_a_value();
            }
            let call = || rig.value_with(KEY, LoadOptions::new()).join();
            rig.always(Reply::Item(absent()));
            assert_eq!(call(), Err(LoadError::NotFound));
            rig.clock.advance(WINDOW - NANO);
            rig.cache.maintain();
            assert_eq!((call(), rig.queries()), (Err(LoadError::NotFound), 1));
            rig.clock.advance(NANO);
            rig.always(Reply::Fail);
            assert_eq!((call(), rig.queries()), (failed(), 2));
        }
    }
}

#[test]
fn any_change_to_the_key_ends_an_absence_or_keeps_it_from_being_remembered() {
    let changes: [fn(&Numbers); 6] = [
        |cache| cache.insert(KEY, 1),
        |cache| _ = cache.invalidate(&KEY),
        |cache| _ = cache.mark_stale(&KEY),
        |cache| cache.invalidate_tag("rows"),
        |cache| cache.invalidate_keys_if(|key| *key == KEY),
        Numbers::invalidate_all,
    ];
    for change in changes {
        let (cache, _) = mocked(|cache| cache);
        let running = lease(&cache, KEY);
        change(&cache);
        running.publish(absent());
        assert!(!is_remembered(&cache));

        cache.insert_item(KEY, absent());
        assert!(is_remembered(&cache) && cache.is_empty());
        change(&cache);
        assert!(!is_remembered(&cache));
    }
}

#[test]
fn a_call_that_needs_a_value_or_a_newer_answer_loads_all_the_same() {
    let (cache, clock) = mocked(|cache| cache);
    for options in [LoadOptions::new().reload(), LoadOptions::new().max_age(secs(1))] {
        cache.insert_item(KEY, absent());
        clock.advance(secs(2));
        assert_eq!(
            cache.entry(KEY).options(options).get_or_load_optional(|| ok(Some(2))),
            Ok(Some(2))
        );
    }
    cache.insert_item(KEY, absent());
    assert_eq!(cache.get_or_load(&KEY, || ok(3)), Ok(3));
}
