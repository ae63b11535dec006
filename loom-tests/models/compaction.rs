//! An entry moves to another cell only while nobody has a reference to it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use herdless::{Cache, MockClock};
use herdless_shim::sync::AtomicBool;
use herdless_shim::{Pins, as_thread, race};

use crate::Model;
use crate::fixture::Hasher;
use crate::token::Token;

const KEY: u32 = 0;

/// So large that a few free cells are worth a compaction.
struct Value {
    /// Real memory, so that a use of the wrong copy is lost.
    uses: AtomicU32,
    token: Token,
    _bulk: [u8; 200],
}

impl Value {
    fn new() -> Self {
        Self { uses: AtomicU32::new(0), token: Token::new(1), _bulk: [0; 200] }
    }
}

struct Scene {
    cache: Cache<u32, Value, Hasher>,
    /// Both threads write it, so that one can be preempted while it has a reference.
    turn: AtomicBool,
}

impl Scene {
    fn use_value(&self, value: &Value) {
        self.turn.store(true, Relaxed);
        value.uses.fetch_add(value.token.label(), Relaxed);
    }

    fn address_and_uses(&self) -> Option<(usize, u32)> {
        self.cache.read(&KEY, |value| (std::ptr::from_ref(value).addr(), value.uses.load(Relaxed)))
    }
}

pub fn models() -> Vec<Model> {
    type Call = fn(&Scene);
    let calls: [(&str, Call, Option<u32>); 4] = [
        ("read", |it| it.cache.read(&KEY, |value| it.use_value(value)).unwrap(), Some(1)),
        (
            "predicate",
            |it| _ = it.cache.invalidate_if(&KEY, |v| (it.use_value(v), false).1),
            Some(1),
        ),
        ("overwrite", |it| it.cache.insert(KEY, Value::new()), Some(0)),
        ("invalidate", |it| assert!(it.cache.invalidate(&KEY)), None),
    ];
    let model = |(name, call, uses): (&str, Call, _)| {
        // Where the entry stays the same one, it must move in some race and stay in another.
        let moves = if uses == Some(1) { [false, true] } else { [true; 2] };
        let model = Model::showing(format!("compaction | {name}"), moves, move || run(call, uses));
        model.with_pins(Pins::On).bounded(if uses == Some(1) { 2 } else { 1 })
    };
    calls.map(model).into()
}

/// Returns false if the first value is still where it was.
fn run(call: fn(&Scene), uses: Option<u32>) -> Option<bool> {
    let builder = Cache::builder(16).hasher(Hasher::default()).clock(MockClock::new());
    let scene = Scene { cache: builder.build().unwrap(), turn: AtomicBool::new(false) };
    let Scene { cache, turn } = &scene;
    (0..2).for_each(|thread| as_thread(thread, || cache.insert(KEY, Value::new())));
    // Under a pin no cell is reused, so the last value lies alone in a large chunk.
    cache.read(&KEY, |_| (0..18).for_each(|_| cache.insert(KEY, Value::new())));
    let (before, _) = scene.address_and_uses()?;
    race(2, |thread| {
        if thread == 0 {
            turn.store(false, Relaxed);
            cache.maintain();
        } else {
            call(&scene);
        }
    })?;
    let after = scene.address_and_uses();
    assert_eq!(after.map(|(_, uses)| uses), uses);
    cache.check_invariants(|_, _| ());
    Some(uses != Some(1) || after.is_some_and(|(address, _)| address != before))
}
