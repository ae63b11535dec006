//! The keys that a loading call takes by reference.

use std::borrow::Borrow;
use std::hash::Hash;

use crate::engine::LoadKey;

/// What a loading call such as [`Cache::get_or_load`](crate::Cache::get_or_load) takes a reference
/// to: the key itself, or the form whose `to_owned` gives the key, as `str` is for `String`.
///
/// It is implemented for all such types. For any other form, use [`Cache::entry`](crate::Cache::entry).
#[diagnostic::on_unimplemented(
    message = "a key of type `{K}` cannot be loaded by a `&{Self}`",
    label = "write `&key` with a key of type `{K}`, which must be `Clone`",
    note = "or write `cache.entry(key).get_or_load(..)`, which also takes `&str` for `Arc<str>`, and tuples of borrowed parts"
)]
#[expect(private_bounds, reason = "it seals the trait")]
pub trait BorrowedKey<K>: Hash + Eq + ToOwned<Owned = K> + LoadKey<K> {}

#[diagnostic::do_not_recommend]
impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> BorrowedKey<K> for Q {}
