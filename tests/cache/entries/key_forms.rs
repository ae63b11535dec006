//! Keys that are borrowed, composite or not `Clone`.

use std::sync::Arc;

use herdless::Cache;

use crate::support::*;

#[test]
fn a_tuple_of_borrowed_parts_finds_its_key_and_no_other() {
    let cache = Cache::<(String, u32), u32>::new(1_000);
    for number in 0..100 {
        cache.insert(("ann".into(), number), number);
        cache.insert((number.to_string(), 7), number + 100);
    }
    for number in 0..100 {
        assert_eq!(cache.entry(("ann", number)).get(), Some(number));
        assert_eq!(cache.entry((&number.to_string(), &7)).peek(), Some(number + 100));
    }
    assert!(!cache.entry(("ann", 100)).exists() && !cache.entry(("bob", 7)).exists());
    assert_eq!(cache.entry(&("ann".to_owned(), 7)).read(|value| value + 1), Some(8));
}

#[test]
fn tuples_nest_and_mix_every_form() {
    let cache = Cache::<(Arc<str>, (Vec<u8>, bool), char, i64), u32>::new(10);
    cache.insert(("ann".into(), (vec![1, 2], true), 'x', -1), 5);
    assert_eq!(cache.entry(("ann", (&[1, 2][..], true), 'x', -1)).get(), Some(5));
    assert_eq!(cache.entry(("ann", (&[1, 2][..], false), 'x', -1)).get(), None);
}

#[test]
fn an_entry_removes_and_marks_as_the_cache_does() {
    let (cache, _) = mocked(|cache| cache);
    let entry = cache.entry(KEY);
    cache.insert(KEY, 1);
    assert!(!entry.invalidate_if(|value| *value == 2) && entry.invalidate_if(|value| *value == 1));
    cache.insert(KEY, 2);
    assert_eq!((entry.remove(), entry.remove()), (Some(2), None));
    cache.insert(KEY, 3);
    assert!(entry.mark_stale() && !entry.exists());
    assert_eq!(cache.get_or_load(&KEY, || Err(())), Ok(3));
    let refresh = lease(&cache, KEY);
    assert!(entry.invalidate() && !refresh.publish(4) && cache.is_empty());
}

#[test]
fn the_caches_own_calls_still_infer_the_type_of_a_key() -> anyhow::Result<()> {
    let cache = Numbers::new(10);
    assert_eq!(cache.get_or_load(&"7".parse()?, || ok(1)), Ok(1));
    assert_eq!(cache.get(&"7".parse()?), Some(1));
    assert!(cache.invalidate(&7u8.into()));
    Ok(())
}

#[test]
fn a_glob_import_does_not_hide_the_methods_of_a_string() {
    use herdless::*;
    let text: &String = &"banana".into();
    assert_eq!(text.matches("a").count(), 3);
    assert!(AsKey::<String>::stands_for(&text, text));
}

#[test]
fn a_reference_to_a_cache_iterates() {
    let cache = Cache::new(10_000);
    (0..5_000).for_each(|key| cache.insert(key, key + 1));
    let mut pairs = Vec::from_iter(&cache);
    pairs.sort_unstable();
    assert!(pairs.into_iter().eq((0..5_000).map(|key| (key, key + 1))));
}
