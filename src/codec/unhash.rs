//! An owned key from a borrowed one that can only be hashed and compared, as `invalidate` has.
//!
//! A derived `Hash` and a derived `Deserialize` visit the same parts in the same order. So this
//! records what the borrowed key writes to a hasher, and reads a key back from that. The result is
//! a guess, which counts only if it equals the borrowed key.

use std::any::Any;
use std::collections::VecDeque;
use std::hash::Hasher;
use std::sync::Arc;

use serde::de::value::Error;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, Visitor,
};

/// A key that its holder cannot copy. No other crate can name or make one.
#[expect(missing_debug_implementations)]
pub struct OpaqueKey<'a, K> {
    pub(crate) hash: &'a dyn Fn(&mut dyn Hasher),
    pub(crate) equals: &'a dyn Fn(&K) -> bool,
}

impl<K> OpaqueKey<'_, K> {
    pub(crate) fn to_owned(&self) -> Option<K>
    where
        K: DeserializeOwned,
    {
        self.guesses().find(self.equals)
    }

    /// For a key that may not implement `Deserialize`, but is of a type known to.
    pub(crate) fn to_owned_if_simple(&self) -> Option<K>
    where
        K: 'static,
    {
        let mut key = None::<K>;
        macro_rules! as_one_of {
            ($($read:ty => $simple:ty),+) => {$(
                if let Some(key) = (&mut key as &mut dyn Any).downcast_mut::<Option<$simple>>() {
                    *key = self.guesses::<$read>().next().map(Into::into);
                }
            )+};
        }
        as_one_of!(
            String => String, String => Box<str>, String => Arc<str>, Vec<u8> => Vec<u8>,
            u32 => u32, u64 => u64, u128 => u128, usize => usize, i32 => i32, i64 => i64
        );
        key.filter(self.equals)
    }

    /// Serde takes an array for a tuple, but only an array is hashed with its length.
    fn guesses<T: DeserializeOwned>(&self) -> impl Iterator<Item = T> {
        [true, false].into_iter().filter_map(|has_arrays| {
            let mut writes = Writes { writes: VecDeque::new(), has_arrays };
            (self.hash)(&mut writes);
            T::deserialize(&mut writes).ok()
        })
    }
}

/// The bytes of each write to a hasher, in native order.
struct Writes {
    writes: VecDeque<Vec<u8>>,
    has_arrays: bool,
}

impl Hasher for Writes {
    fn write(&mut self, bytes: &[u8]) {
        self.writes.push_back(bytes.into());
    }

    fn finish(&self) -> u64 {
        0
    }
}

fn mismatch() -> Error {
    Error::custom("the key is not hashed as it is serialized")
}

impl Writes {
    fn next(&mut self) -> Result<Vec<u8>, Error> {
        self.writes.pop_front().ok_or_else(mismatch)
    }

    /// A slice of integers is one write.
    fn part<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let write = self.next()?;
        let (part, rest) = write.split_first_chunk().ok_or_else(mismatch)?;
        if !rest.is_empty() {
            self.writes.push_front(rest.into());
        }
        Ok(*part)
    }

    fn skip(&mut self, bytes: &[u8]) {
        self.writes.pop_front_if(|write| write == bytes);
    }

    fn length(&mut self) -> Result<usize, Error> {
        let length = usize::from_ne_bytes(self.part()?);
        if length == 0 {
            self.skip(&[]);
        }
        (length <= self.writes.iter().map(Vec::len).sum()).then_some(length).ok_or_else(mismatch)
    }

    /// It is as wide as the enum's `repr` says.
    fn discriminant(&mut self) -> Result<u32, Error> {
        let mut bytes = self.next()?;
        if cfg!(target_endian = "big") {
            bytes.reverse();
        }
        bytes.resize(4, 0);
        Ok(u32::from_le_bytes(bytes.try_into().expect("it has four bytes")))
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $integer:ty),+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(<$integer>::from_ne_bytes(self.part()?))
        }
    )+};
}

/// Each method, with its further arguments, and what it does with the writes and the visitor.
macro_rules! methods {
    (|$writes:ident, $visitor:ident| $($method:ident($($name:tt: $kind:ty),*) => $body:expr;)+) => {$(
        fn $method<V: Visitor<'de>>(
            $writes, $($name: $kind,)* $visitor: V,
        ) -> Result<V::Value, Error> {
            $body
        }
    )+};
}

type Names = &'static [&'static str];

impl<'de> Deserializer<'de> for &mut Writes {
    type Error = Error;

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(mismatch())
    }

    serde::forward_to_deserialize_any!(f32 f64 identifier ignored_any);

    integers! {
        deserialize_u8 visit_u8 u8, deserialize_i8 visit_i8 i8,
        deserialize_u16 visit_u16 u16, deserialize_i16 visit_i16 i16,
        deserialize_u32 visit_u32 u32, deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64,
        deserialize_u128 visit_u128 u128, deserialize_i128 visit_i128 i128
    }

    methods! { |self, visitor|
        // Serde reads a `usize` as a `u64` on every platform.
        deserialize_u64() => match self.writes.front().map(Vec::len) {
            Some(4) => self.deserialize_u32(visitor),
            _ => visitor.visit_u64(u64::from_ne_bytes(self.part()?)),
        };
        deserialize_bool() => visitor.visit_bool(self.part()? != [0]);
        deserialize_char() => {
            let code = u32::from_ne_bytes(self.part()?);
            visitor.visit_char(char::from_u32(code).ok_or_else(mismatch)?)
        };
        deserialize_str() => self.deserialize_string(visitor);
        deserialize_string() => {
            let text = String::from_utf8(self.next()?).map_err(|_| mismatch())?;
            self.skip(&[0xff]);
            visitor.visit_string(text)
        };
        deserialize_bytes() => self.deserialize_byte_buf(visitor);
        deserialize_byte_buf() => {
            let length = self.writes.get(1).map_or(0, Vec::len);
            self.skip(&length.to_ne_bytes());
            visitor.visit_byte_buf(self.next()?)
        };
        deserialize_option() => match self.discriminant()? {
            0 => visitor.visit_none(),
            _ => visitor.visit_some(self),
        };
        deserialize_unit() => visitor.visit_unit();
        deserialize_unit_struct(_: &'static str) => visitor.visit_unit();
        deserialize_newtype_struct(_: &'static str) => visitor.visit_newtype_struct(self);
        deserialize_seq() => visitor.visit_seq(Parts(self.length()?, self));
        deserialize_map() => visitor.visit_map(Parts(self.length()?, self));
        deserialize_tuple(length: usize) => {
            if self.has_arrays {
                self.skip(&length.to_ne_bytes());
            }
            visitor.visit_seq(Parts(length, self))
        };
        deserialize_tuple_struct(_: &'static str, length: usize) => {
            visitor.visit_seq(Parts(length, self))
        };
        deserialize_struct(_: &'static str, fields: Names) => {
            visitor.visit_seq(Parts(fields.len(), self))
        };
        deserialize_enum(_: &'static str, variants: Names) => {
            visitor.visit_enum(Variant(if variants.len() > 1 { self.discriminant()? } else { 0 }, self))
        };
    }
}

/// So many elements or fields.
struct Parts<'a>(usize, &'a mut Writes);

impl<'de> de::SeqAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.0.checked_sub(1) else { return Ok(None) };
        self.0 = left;
        seed.deserialize(&mut *self.1).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_key_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(&mut *self.1)
    }
}

/// The variant with this index.
struct Variant<'a>(u32, &'a mut Writes);

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self), Error> {
        Ok((seed.deserialize(IntoDeserializer::<Error>::into_deserializer(self.0))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.1)
    }

    methods! { |self, visitor|
        tuple_variant(length: usize) => visitor.visit_seq(Parts(length, self.1));
        struct_variant(fields: Names) => visitor.visit_seq(Parts(fields.len(), self.1));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::hash::Hash;
    use std::net::IpAddr;

    use serde::Deserialize;

    use super::*;

    fn borrow<K: Hash + Eq, R>(key: K, then: impl FnOnce(OpaqueKey<'_, K>) -> R) -> R {
        then(OpaqueKey { hash: &|mut hasher| key.hash(&mut hasher), equals: &|it| *it == key })
    }

    fn is_found<K: Hash + Eq + DeserializeOwned>(key: K) -> bool {
        borrow(key, |key| key.to_owned().is_some())
    }

    #[derive(Hash, PartialEq, Eq, Deserialize)]
    #[repr(u8)]
    enum Key {
        Home,
        User(Id),
        Pair(i8, char),
        Page { path: Box<str>, query: BTreeMap<String, Option<bool>> },
    }

    #[derive(Hash, PartialEq, Eq, Deserialize)]
    struct Id([u8; 16]);

    #[test]
    fn keys_of_the_usual_shapes_are_found() {
        assert!(is_found(7u64) && is_found(-7i128) && is_found((2usize, 3usize)));
        assert!(is_found((String::new(), "é".to_owned(), vec![1u16, 2], Vec::<u8>::new(), 1u8)));
        assert!(is_found(IpAddr::from([10, 0, 0, 1])));
        let query = [("a".into(), None), ("b".into(), Some(true))].into();
        let page = Key::Page { path: "/".into(), query };
        assert!(is_found(vec![Key::Home, Key::User(Id([9; 16])), Key::Pair(-1, 'é'), page]));
    }

    #[test]
    fn a_wrong_guess_is_not_taken() {
        #[derive(Hash, PartialEq, Eq, Deserialize)]
        enum Numbered {
            One = 1,
            Zero = 0,
        }
        assert!(!is_found(Numbered::One) && !is_found(Numbered::Zero));
    }

    #[test]
    fn without_serde_only_simple_types_are_found() {
        let text = Arc::<str>::from("a");
        assert_eq!(borrow(text.clone(), |key| key.to_owned_if_simple()), Some(text));
        assert_eq!(borrow((1u8, 2u8), |key| key.to_owned_if_simple()), None);
    }
}
