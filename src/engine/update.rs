//! Writes that depend on the key's present value.

use std::sync::Arc;

use super::write::{Attempt, supersede};
use super::{Engine, RemovalCause, find};
use crate::value::item::Handling;
use crate::value::lifetime::Terms;

/// What [`Cache::update`](crate::Cache::update) is to do with a key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<V> {
    /// Change nothing.
    Keep,
    /// Store this value with a new TTL, and with the tags of the fresh value that it replaces.
    Set(V),
    /// Invalidate the key.
    Remove,
}

impl<K: Eq, V> Engine<K, V> {
    /// Stores the pair unless the key has a fresh value, which it shows to `present`.
    pub fn insert_if_absent<R>(
        &self,
        hash: u32,
        mut pair: (K, V),
        present: impl FnOnce(&V) -> R,
    ) -> Option<R> {
        let stamp = self.stamp(&pair.0, &pair.1, Terms::default(), 0);
        let mut attempt = Attempt::new(hash, Handling::Store);
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, &pair.0);
                if let Some(value) = found.and_then(|found| self.fresh_value(found.live)) {
                    return Some(present(value));
                }
                match self.store(writer, found, pair, &stamp, &mut attempt) {
                    Ok(()) => break supersede(found),
                    Err(back) => pair = back,
                }
            }
            None
        })
    }

    /// Applies `decide`'s answer if the key has not changed since, or asks again.
    pub fn update(
        &self,
        hash: u32,
        mut key: K,
        mut decide: impl FnMut(Option<&V>) -> Update<V>,
    ) -> Option<V>
    where
        V: Clone,
    {
        let mut attempt = Attempt::new(hash, Handling::Store);
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, &key);
                let current = found.and_then(|found| self.fresh_value(found.live));
                match (decide(current), found) {
                    (Update::Keep, _) => return current.cloned(),
                    (Update::Remove, None) => return None,
                    (Update::Remove, Some(found)) => {
                        if self.discard(writer, found, RemovalCause::Invalidated).is_ok() {
                            return None;
                        }
                    }
                    (Update::Set(value), _) => {
                        let extras = current.and(found).and_then(|found| found.entry().extras());
                        let tags = extras.and_then(|extras| extras.tags.as_ref().map(Arc::clone));
                        let stamp = self.stamp(&key, &value, Terms { tags, ..Terms::default() }, 0);
                        match self.store(writer, found, (key, value.clone()), &stamp, &mut attempt)
                        {
                            Ok(()) => supersede(found),
                            Err(back) => {
                                key = back.0;
                                continue;
                            }
                        }
                        return Some(value);
                    }
                }
            }
        })
    }
}
