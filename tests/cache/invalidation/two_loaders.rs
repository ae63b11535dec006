//! However often a key changes, at most two of its loaders run at once.

use herdless::{Item, LoadOptions};

use crate::support::*;

const CHANGES: [fn(&Numbers); 7] = [
    |cache| _ = cache.invalidate(&KEY),
    |cache| _ = cache.remove(&KEY),
    |cache| _ = cache.mark_stale(&KEY),
    |cache| cache.invalidate_all(),
    |cache| cache.invalidate_keys_if(|key| *key == KEY),
    |cache| cache.retain(|_, _| true),
    |cache| _ = cache.get_or_load_with(&KEY, impatient_reload(), |_| Err::<Item<u32>, _>(Down)),
];

fn impatient_reload() -> LoadOptions {
    LoadOptions::new().reload().timeout(millis(0))
}

/// Starts two loads of `KEY`, and supersedes each.
fn two_superseded(rig: &Rig, change: fn(&Numbers)) -> [(Call<Value>, Query); 2] {
    [(); 2].map(|()| {
        let load = rig.lead(KEY);
        change(&rig.cache);
        load
    })
}

with_every_call! {
    fn reloads_share_the_next_load(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.insert(KEY, 0);
        let reload = || rig.call_with(KEY, LoadOptions::new().reload());
        let [first, second] = [(); 2].map(|()| (reload(), rig.query()));
        let mut later = vec![rig.queueing(reload)];
        later.extend((0..5).map(|_| rig.joining(1, reload)));
        rig.expect_all(KEY, 3, Ok(0));
        first.1.answer(1);
        rig.query().answer(3);
        later.into_iter().for_each(|call| assert_eq!(call.join().unwrap().value, 3));
        second.1.answer(2);
        rig.settle();
        assert_eq!((rig.cache.get(&KEY), rig.queries(), rig.most_at_once()), (Some(3), 3, 2));
    }

    fn other_keys_do_not_wait_for_them(mode) {
        let rig = mode.rig(|cache| cache);
        let _running = two_superseded(&rig, CHANGES[0]);
        rig.always(Reply::Value(1));
        rig.expect_all(KEY + 1, 1, Ok(1));
    }
}

with_every_loader! {
    fn later_callers_share_the_one_next_load(mode) {
        for change in &CHANGES[..6] {
            let rig = mode.rig(|cache| cache);
            let [first, second] = two_superseded(&rig, *change);
            let mut later = vec![rig.queueing(|| rig.call(KEY))];
            for change in CHANGES {
                rig.cache.invalidate(&KEY);
                change(&rig.cache);
                later.extend(rig.follow(KEY, 1));
            }
            assert_eq!(rig.queries(), 2);
            second.1.answer(2);
            rig.query().answer(3);
            Rig::expect(later, Ok(3));
            first.1.answer(1);
            assert_eq!([first.0.join(), second.0.join()], [Ok(1), Ok(2)]);
            assert_eq!((rig.cache.get(&KEY), rig.queries(), rig.most_at_once()), (Some(3), 3, 2));
        }
    }

    fn an_insert_answers_the_callers_that_wait_for_earlier_loaders(mode) {
        let rig = mode.rig(|cache| cache);
        let _running = two_superseded(&rig, |cache| _ = cache.invalidate(&KEY));
        let mut later = vec![rig.queueing(|| rig.call(KEY))];
        later.extend(rig.follow(KEY, 2));
        rig.cache.insert(KEY, 5);
        Rig::expect(later, Ok(5));
        assert_eq!(rig.queries(), 2);
    }

    fn superseded_loaders_that_hang_hold_the_key_for_one_lease(mode) {
        let rig = mode.rig(|cache| cache);
        let _hung = two_superseded(&rig, CHANGES[0]);
        let call = rig.queueing(|| rig.call(KEY));
        rig.clock.advance(DEFAULT_LEASE);
        rig.query().answer(3);
        assert_eq!(call.join(), Ok(3));
    }
}

with_either_loader! {
    fn invalidate_keys_stops_only_the_loads_that_match(mode) {
        let rig = mode.rig(|cache| cache);
        (10..20).for_each(|key| rig.cache.insert(key, key));
        let loads = [1, 2].map(|key| rig.lead(key));
        rig.cache.invalidate_keys_if(|key| key % 2 == 1);
        for (call, query) in loads {
            query.answer(5);
            assert_eq!(call.join(), Ok(5));
        }
        let kept: Vec<_> = (0..20).filter(|key| rig.cache.contains_key(key)).collect();
        assert_eq!(kept, [2, 10, 12, 14, 16, 18]);
    }
}

with_callers_loader! {
    fn a_bulk_call_waits_for_a_key_with_two_loaders(mode) {
        let rig = mode.rig(|cache| cache);
        let [first, _second] = two_superseded(&rig, CHANGES[0]);
        let call = rig.queueing(|| rig.call_many(&[KEY]));
        first.1.answer(1);
        rig.query().answer(3);
        assert_eq!((call.join(), rig.most_at_once()), (vec![Ok(Some(3))], 2));
    }
}

with_owned_loader! {
    fn fifty_refreshes_make_three_loads_and_the_last_is_stored(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.insert(KEY, 0);
        let [first, second] = [(); 2].map(|()| {
            rig.loading().refresh(&KEY);
            rig.query()
        });
        (2..50).for_each(|_| rig.loading().refresh(&KEY));
        rig.expect_all(KEY, 3, Ok(0));
        first.answer(1);
        rig.query().answer(3);
        second.answer(2);
        rig.settle();
        assert_eq!((rig.cache.get(&KEY), rig.queries(), rig.most_at_once()), (Some(3), 3, 2));
    }
}
