//! The forms in which a key may be given to [`Cache::entry`](crate::Cache::entry).

use std::hash::{Hash, Hasher};

use equivalent::Equivalent;

use crate::engine::LoadKey;

/// A value that [`Cache::entry`](crate::Cache::entry) can look up in place of a key of type `K`.
///
/// | Form | Example | Stands for a key of type |
/// |---|---|---|
/// | A reference to the key | `&key` | `K` |
/// | `&Q`, where `K: Borrow<Q>` | `"ann"` | `String`, `Box<str>` or `Arc<str>` |
/// | `&Q`, where `Q` implements [`Equivalent<K>`] | `&NameRef { .. }` | `Name` |
/// | An integer, a `bool` or a `char` | `7` | `u32`, or whichever type it has |
/// | A tuple of two to four of these | `("ann", 7)` | `(String, u32)` |
///
/// You may implement it for a type of your own. That type must hash exactly as the key does, or
/// lookups will miss.
// Every reference gets the methods of these traits after `use herdless::*`, so their names must
// not be ones that programs already call.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot stand for a key of type `{K}`",
    label = "write `&key`",
    note = "`entry` takes a reference to the key or to a form that the key borrows as, an integer of the key's own type, or a tuple of those"
)]
pub trait AsKey<K>: Hash {
    /// Whether this value is equal to `key`.
    fn stands_for(&self, key: &K) -> bool;
}

/// An [`AsKey`] that can also make an owned key, which a loading call needs to store a value. A hit
/// makes none.
///
/// A `&Q` makes the key with `to_owned().into()`. So `K` need not be `Clone`, unless `Q` is `K`
/// itself. This example looks up a struct by a borrowed form of it:
///
/// ```
/// use herdless::{Cache, Equivalent};
///
/// #[derive(Hash, PartialEq, Eq)]
/// struct Block { file: String, offset: u64 }
///
/// #[derive(Hash, Clone)]
/// struct BlockRef<'a> { file: &'a str, offset: u64 }
///
/// impl Equivalent<Block> for BlockRef<'_> {
///     fn equivalent(&self, key: &Block) -> bool {
///         self.file == key.file && self.offset == key.offset
///     }
/// }
///
/// impl From<BlockRef<'_>> for Block {
///     fn from(block: BlockRef<'_>) -> Self {
///         Self { file: block.file.into(), offset: block.offset }
///     }
/// }
///
/// let blocks = Cache::<Block, u8>::new(100);
/// let block = BlockRef { file: "index", offset: 4096 };
/// assert_eq!(blocks.entry(&block).get_or_insert_with(|| 1), 1);
/// assert_eq!(blocks.entry(&block).get(), Some(1));
/// ```
#[diagnostic::on_unimplemented(
    message = "a key of type `{K}` cannot be made from `{Self}`",
    label = "write `&key`, for a key that is `Clone`",
    note = "for a borrowed form of your own, derive `Clone` and implement `From` it for the key"
)]
pub trait ToKey<K>: AsKey<K> {
    /// Makes the key that this value stands for. One loading call may ask for it more than once.
    fn make_owned_key(&self) -> K;
}

#[diagnostic::do_not_recommend]
impl<K, Q: Hash + Equivalent<K> + ?Sized> AsKey<K> for &Q {
    #[inline]
    fn stands_for(&self, key: &K) -> bool {
        Q::equivalent(self, key)
    }
}

#[diagnostic::do_not_recommend]
impl<K, Q: Hash + Equivalent<K> + ToOwned<Owned: Into<K>> + ?Sized> ToKey<K> for &Q {
    #[inline]
    fn make_owned_key(&self) -> K {
        Q::to_owned(self).into()
    }
}

macro_rules! by_value {
    ($($scalar:ty)*) => {$(
        impl AsKey<$scalar> for $scalar {
            #[inline]
            fn stands_for(&self, key: &$scalar) -> bool {
                self == key
            }
        }

        impl ToKey<$scalar> for $scalar {
            #[inline]
            fn make_owned_key(&self) -> $scalar {
                *self
            }
        }
    )*};
}

by_value!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize bool char);

macro_rules! tuple {
    ($($index:tt: $part:ident for $key:ident),*) => {
        impl<$($key, $part: AsKey<$key>),*> AsKey<($($key,)*)> for ($($part,)*) {
            #[inline]
            fn stands_for(&self, key: &($($key,)*)) -> bool {
                $(self.$index.stands_for(&key.$index))&&*
            }
        }

        impl<$($key, $part: ToKey<$key>),*> ToKey<($($key,)*)> for ($($part,)*) {
            #[inline]
            fn make_owned_key(&self) -> ($($key,)*) {
                ($(self.$index.make_owned_key(),)*)
            }
        }
    };
}

tuple!(0: Q0 for K0, 1: Q1 for K1);
tuple!(0: Q0 for K0, 1: Q1 for K1, 2: Q2 for K2);
tuple!(0: Q0 for K0, 1: Q1 for K1, 2: Q2 for K2, 3: Q3 for K3);

/// An [`AsKey`] in the terms that the engine takes.
pub(super) struct GivenKey<Q>(pub Q);

impl<Q: Hash> Hash for GivenKey<Q> {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl<K, Q: AsKey<K>> Equivalent<K> for GivenKey<Q> {
    #[inline]
    fn equivalent(&self, key: &K) -> bool {
        self.0.stands_for(key)
    }
}

impl<K, Q: ToKey<K>> LoadKey<K> for GivenKey<Q> {
    #[inline]
    fn to_key(&self) -> K {
        self.0.make_owned_key()
    }
}
