//! The log that keeps a restore from undoing a change. One word stands for the key's entry.

use herdless_shim::race;
use herdless_shim::sync::{AtomicBool, Ordering};

use crate::Model;
use crate::restore_log::Restores;

const KEY: u32 = 7;
const NEXT_KEY: u32 = 8;

pub fn models() -> Vec<Model> {
    type Change = fn(&Restores);
    let changes: [(&str, Change); 3] = [
        ("the key", |restores| restores.before_key_change(KEY)),
        ("its tag", |restores| restores.before_tag_change("tag")),
        ("every key", Restores::before_any_change),
    ];
    let model = |(name, change)| {
        let title = format!("restore: store two keys | invalidate {name}");
        Model::showing(title, [false, true], move || invalidated(change))
    };
    changes.into_iter().map(model).collect()
}

/// The invalidation finds the value, or it is never stored. Returns whether it was.
fn invalidated(before_change: fn(&Restores)) -> Option<bool> {
    let (restores, has_value) = (Restores::default(), AtomicBool::new(false));
    let restoring = restores.begin();
    let found = race(2, |thread| {
        if thread == 0 {
            let store = || has_value.store(true, Ordering::Relaxed);
            restoring.unless_changed(KEY, &["tag".into()], store);
            restoring.unless_changed(NEXT_KEY, &[], || ());
            return false;
        }
        before_change(&restores);
        has_value.load(Ordering::Relaxed)
    })?;
    assert_eq!(found[1], has_value.load(Ordering::Relaxed), "the invalidation was undone");
    Some(found[1])
}
