//! Misuse that safe code in the layers above could commit. None of it may corrupt memory.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::vacancy::Vacancy;
use super::{Cursor, Found, HeldEntries, Home, PlainEntry, Reader, Refusal, Table, Writer};
use crate::raw::entry::{Content, EntryRef, State};
use crate::raw::lock::{LockMode, SpinGuard, SpinLock};
use crate::raw::reclaim::{BriefPin, LazyArray, Pin, ViewPin};
use crate::raw::state::Raced;
use crate::value::flight::{Flight, Grant, Work};
use crate::value::history::{History, Load};
use crate::value::lifetime::Stamp;
use crate::value::removal::RemovalCause;

/// Its count shows whether each copy is dropped once.
type Value = Arc<()>;
type TestTable = Table<u32, Value>;

const STAMP: &Stamp = &Stamp { born: 0, until: 10, gone_at: 10, weight: 1, tail: None };

fn table() -> TestTable {
    Table::new(1).with_listener(Some(Box::new(|_, _, _| ())))
}

fn flight() -> Arc<Flight<Value>> {
    let (work, is_queued) = (Work::Loader, false);
    Flight::new(None, Grant { id: 0, work, is_queued, takeovers: 0, lease_end: 10 })
}

fn loading(flight: &Arc<Flight<Value>>) -> History<Value> {
    History::of(None).with_loads([Load::new(flight.clone())])
}

fn hash(key: u32) -> u32 {
    key.wrapping_mul(0x9e37_79b9)
}

fn admit(table: &TestTable, key: u32, content: Content<'_, Value>) {
    table.write(|writer| {
        let Ok(vacancy) = writer.vacancy(hash(key), &key, LockMode::Wait) else {
            panic!("present")
        };
        vacancy.fill(key, content, 0, 10);
    });
}

fn find(reader: Reader<'_, u32, Value>, key: u32) -> Found<'_, u32, Value> {
    reader.find(hash(key), |_| true).unwrap()
}

fn panics<R>(work: impl FnOnce() -> R) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

/// Frees and reuses whatever cells it can.
fn churn(table: &TestTable) {
    for key in 100..1_100 {
        admit(table, key, Content::Value(Value::default(), STAMP));
        table.write(|writer| writer.remove(find(*writer, key))).unwrap();
    }
    table.reclaim();
}

#[test]
fn every_change_refuses_an_entry_of_another_table() {
    let (ours, theirs, value) = (table(), table(), Value::default());
    admit(&theirs, 1, Content::Value(value.clone(), STAMP));
    admit(&theirs, 2, Content::Placeholder(&flight()));
    let pin = theirs.pin();
    let (stored, placeholder) = (find(theirs.read(&pin), 1), find(theirs.read(&pin), 2));

    assert!(panics(|| ours.read(&pin)));
    assert!(panics(|| ours.read(&theirs.pin_view()).find(1, |_| true).is_some()));
    assert!(panics(|| ours.hold(&[stored])));
    ours.write(|writer| {
        assert!(panics(|| writer.make_fresh(stored, 10)));
        assert!(panics(|| writer.set_history(stored, History::of(None))));
        assert!(panics(|| writer.replace(stored, (1, value.clone()), STAMP, 0, None)));
        assert!(panics(|| writer.remove(stored)));
        assert!(panics(|| writer.tell_listener(stored, RemovalCause::Replaced)));
        assert!(panics(|| writer.fill(placeholder, value.clone(), 10, 10)));
    });

    for (key, before) in [(1, stored), (2, placeholder)] {
        assert_eq!(find(theirs.read(&pin), key).live().word(), before.live().word());
    }
    drop(pin);
    drop((ours, theirs));
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_found_entry_wins_one_change_and_loses_every_later_one() {
    let (table, value, flight) = (table(), Value::default(), flight());
    admit(&table, 1, Content::Placeholder(&flight));
    table.write(|writer| {
        let found = find(*writer, 1);
        assert_eq!(writer.remove(found), Ok(()));
        assert_eq!(writer.remove(found), Err(Raced));
        assert!(panics(|| writer.make_fresh(found, 10)), "a placeholder has no value");
        assert_eq!(writer.set_history(found, loading(&flight)), Err(Raced));
        let history = Some(&loading(&flight));
        assert!(writer.replace(found, (1, value.clone()), STAMP, 0, history).is_err());
        assert!(writer.replace(found, (1, value.clone()), STAMP, 0, None).is_err());
        assert!(writer.fill(found, value.clone(), 10, 10).is_err());
        assert!(found.again().is_none() && matches!(found.state(), State::FirstLoad(_)));
    });
    drop(table);
    assert_eq!((Arc::strong_count(&value), Arc::strong_count(&flight)), (1, 1));
}

#[test]
fn only_a_placeholder_is_filled_and_only_once() {
    let (table, first, second) = (table(), Value::default(), Value::default());
    admit(&table, 1, Content::Placeholder(&flight()));
    table.write(|writer| {
        let placeholder = find(*writer, 1);
        assert!(writer.fill(placeholder, first.clone(), 10, 10).is_ok());
        let filled = find(*writer, 1);
        for found in [placeholder, filled] {
            assert!(writer.fill(found, second.clone(), 10, 10).is_err());
        }
        assert!(placeholder.value().is_none() && Arc::ptr_eq(filled.value().unwrap(), &first));
    });
    drop(table);
    assert_eq!((Arc::strong_count(&first), Arc::strong_count(&second)), (1, 1));
}

#[test]
fn one_flight_in_many_words_and_histories_is_counted_for_each() {
    let (table, flight) = (table(), flight());
    (1..=2).for_each(|key| admit(&table, key, Content::Placeholder(&flight)));
    table.write(|writer| {
        let first_look = find(*writer, 1);
        writer.set_history(first_look, loading(&flight)).unwrap();
        let (pair, history) = ((1, Value::default()), Some(&loading(&flight)));
        assert!(writer.replace(find(*writer, 1), pair, STAMP, 0, history).is_ok());
        assert_eq!(writer.make_fresh(find(*writer, 1), 10), Ok(()));
    });
    churn(&table);
    drop(table);
    assert_eq!(Arc::strong_count(&flight), 1);
}

#[test]
fn a_held_entry_outlasts_its_removal_and_a_forgotten_hold_leaks_no_value() {
    let (table, value) = (table(), Value::default());
    admit(&table, 1, Content::Value(value.clone(), STAMP));
    let held = table.write(|writer| {
        let found = find(*writer, 1);
        writer.remove(found).unwrap();
        table.hold(&[found])
    });
    churn(&table);
    assert_eq!((*held.entries()[0].key(), Arc::strong_count(&value)), (1, 2));
    // Never dropped, as with `forget`, but no leak to a sanitizer.
    static FORGOTTEN: Mutex<usize> = Mutex::new(0);
    *FORGOTTEN.lock().unwrap() = held.entries().as_ptr().expose_provenance();
    forget(held);
    drop(table);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_write_that_unwinds_tells_the_listener_before_its_entries_are_freed() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let table =
        table().with_listener(Some(Box::new(move |key, _, _| log.lock().unwrap().push(*key))));
    admit(&table, 1, Content::Value(Value::default(), STAMP));
    assert!(panics(|| table.write(|writer| {
        let found = find(*writer, 1);
        writer.remove(found).unwrap();
        writer.tell_listener(found, RemovalCause::Replaced);
        panic!("in the middle of a write")
    })));
    assert_eq!(*heard.lock().unwrap(), [1]);
    churn(&table);
    assert_eq!(*heard.lock().unwrap(), [1]);
}

#[test]
fn an_entry_found_before_a_resize_is_changed_in_the_new_generation() {
    let (table, value) = (table(), Value::default());
    admit(&table, 1, Content::Value(value.clone(), STAMP));
    table.write(|outer| {
        let found = find(*outer, 1);
        (2..200).for_each(|key| admit(&table, key, Content::Value(value.clone(), STAMP)));
        assert!(
            table.write(|inner| inner.replace(found, (1, value.clone()), STAMP, 0, None).is_ok())
        );
        outer.remove(found.again().unwrap()).unwrap();
        assert!(outer.find(hash(1), |_| true).is_none());
    });
    assert_eq!(table.read(&table.pin()).shards().map(|shard| shard.occupied()).sum::<usize>(), 198);
    drop(table);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn only_its_lease_fills_an_unseen_placeholder_and_only_until_it_is_seen() {
    let (table, other, value) = (table(), table(), Value::default());
    let grant = Grant { id: 7, work: Work::Loader, is_queued: false, takeovers: 0, lease_end: 10 };
    table.write(|writer| {
        let lease = |key| writer.lease(hash(key), key, grant).ok();
        let fill = |writer: Writer<'_, _, _>, key, lease: &mut _| {
            writer.fill_unseen(hash(key), (lease, value.clone()), 0, (10, 10)).is_ok()
        };
        let [mut first, mut second, mut shared] = [1, 2, 4].map(lease);
        assert!(!fill(writer, 2, &mut first), "it is not the lease of that key");
        assert!(!other.write(|other| fill(other, 1, &mut first)), "nor of that table");
        assert!(fill(writer, 1, &mut first) && find(*writer, 1).value().is_some());
        assert!(lease(1).is_none(), "the key is there");
        assert!(first.is_none() && !fill(writer, 4, &mut first));

        assert_eq!(shared.as_mut().unwrap().share().id, 7);
        assert!(!fill(writer, 4, &mut shared));

        let seen = find(*writer, 2);
        assert!(matches!(seen.state(), State::FirstLoad(flight) if flight.id == 7));
        assert!(writer.fill(seen, value.clone(), 10, 10).is_err());
        assert!(!fill(writer, 2, &mut second));
        assert_eq!(Arc::strong_count(&second.unwrap().into_flight()), 2);
        // One whose lease is dropped goes with the table.
        drop(lease(3));
    });
    drop(table);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_vacancy_that_is_dropped_leaves_no_trace() {
    let table = table();
    table.write(|writer| {
        for key in 0..100 {
            // The first takes the home bucket by one CAS, and its twins go by the lock.
            drop(writer.vacancy(0, &key, LockMode::Try).ok().unwrap());
            let vacancy = writer.vacancy(0, &key, LockMode::Try).ok().unwrap();
            assert!(writer.vacancy(0, &key, LockMode::Try).is_err_and(|it| it == Refusal::Busy));
            vacancy.fill(key, Content::Value(Value::default(), STAMP), 0, 10);
            assert!(writer.vacancy(0, &key, LockMode::Try).is_err_and(|it| it == Refusal::Present));
        }
        assert_eq!(writer.generation(0).occupied(), 100);
    });
}

#[test]
fn shards_split_as_they_grow_however_uneven_the_hashes() {
    for crowded in [0, 1 << 31] {
        let (table, keys) = (Table::<u32, ()>::new(1), 0..50_000);
        let hash = |key: u32| hash(key) | if !key.is_multiple_of(8) { crowded } else { 0 };
        for key in keys.clone() {
            table.write(|writer| {
                let vacancy = writer.vacancy(hash(key), &key, LockMode::Wait).ok().unwrap();
                vacancy.fill(key, Content::Value((), STAMP), 0, 10);
                writer.reserve(hash(key), key as usize, LockMode::Wait);
            });
        }
        let pin = table.pin();
        let reader = table.read(&pin);
        assert!(reader.shards().all(|shard| shard.room() < 40_000));
        assert!(
            keys.clone().all(|key| reader.find(hash(key), |it| *it.entry().key() == key).is_some())
        );
        let mut cursor = Cursor::default();
        assert_eq!(
            std::iter::from_fn(|| reader.scan_step(&mut cursor)).flatten().count(),
            keys.len()
        );
    }
}

/// Compiles only if none of the types has the trait: for one that has, two impls would apply.
macro_rules! assert_not {
    ($bound:ident: $($type:ty),+) => {
        const _: () = {
            trait Ambiguous<Which> {
                const CHECK: () = ();
            }
            impl<T> Ambiguous<()> for T {}
            impl<T: $bound> Ambiguous<bool> for T {}
            $(let () = <$type as Ambiguous<_>>::CHECK;)+
        };
    };
}

type SendOnly = std::cell::Cell<u8>;

assert_not!(Send: Pin, Writer<'_, u8, u8>, Vacancy<'_, u8, u8>, EntryRef<'_, u8, u8>);
assert_not!(Sync: Pin, Writer<'_, u8, u8>, Vacancy<'_, u8, u8>, EntryRef<'_, u8, u8>);
assert_not!(Send: Home<'_, u8, u8>, PlainEntry<'_, u8, u8>);
assert_not!(Sync: Home<'_, u8, u8>, PlainEntry<'_, u8, u8>);
assert_not!(Send: Table<Rc<u8>, u8>, Table<u8, Rc<u8>>, LazyArray<Rc<u8>>);
assert_not!(Sync: Table<SendOnly, u8>, Table<u8, SendOnly>, LazyArray<SendOnly>);
assert_not!(Sync: SpinLock<Rc<u8>>, SpinGuard<'_, SendOnly>);
assert_not!(Send: Reader<'_, u8, SendOnly>, HeldEntries<'_, u8, SendOnly>);
assert_not!(Send: BriefPin<'_>, ViewPin<'_>);
