//! Catches a value that serde would write, and then fail to read or read as something else.
//!
//! Under `flatten`, `tag` and `untagged`, serde buffers what it reads in a form that has no
//! 128-bit integers and always claims to be human-readable. And both formats write `Some(None)` as
//! they write `None`. Values need not be comparable, so this counts the parts that are at risk,
//! before and after. Most values have none, and are never decoded here.

use std::cell::Cell;

use serde::ser::{self, Serialize, Serializer};

use super::Error;

pub(super) fn check<T: Serialize>(
    value: &T,
    decode: impl FnOnce() -> Result<T, Error>,
    advice: &str,
) -> Result<(), Error> {
    let before = Census::of(value);
    if before == Census::default() || decode().is_ok_and(|back| Census::of(&back) == before) {
        return Ok(());
    }
    let nested = "Some(None) and Some(()) read back as None, so use an enum of your own";
    let advice = if before.nested_nulls.get() > 0 { nested } else { advice };
    Err(Error::codec(format!("a value would not read back as it was: {advice}")))
}

#[derive(Default, PartialEq)]
struct Census {
    format_dependent: Cell<usize>,
    wide_integers: Cell<usize>,
    non_finite: Cell<usize>,
    nested_nulls: Cell<usize>,
    /// A `Some` has begun, and nothing has been written for it yet.
    is_in_some: Cell<bool>,
}

impl Census {
    fn of(value: &impl Serialize) -> Self {
        let census = Self::default();
        // The real serializer has reported any error of the value's own.
        let _ = value.serialize(&census);
        census
    }

    fn note_part(&self, is_null: bool) -> Visited {
        add(&self.nested_nulls, self.is_in_some.take() && is_null)
    }
}

type Visited<T = ()> = Result<T, std::fmt::Error>;

fn add(count: &Cell<usize>, is_one: bool) -> Visited {
    count.set(count.get() + usize::from(is_one));
    Ok(())
}

macro_rules! skip {
    ($is_null:literal: $($method:ident($($argument:ty),*))+) => {
        $(fn $method(self, $(_: $argument),*) -> Visited { self.note_part($is_null) })+
    };
}

macro_rules! open {
    ($($part:ident $method:ident($($argument:ty),*))+) => {
        $(type $part = Self;
        fn $method(self, $(_: $argument),*) -> Visited<Self> { self.note_part(false).map(|()| self) })+
    };
}

macro_rules! parts {
    ($($part:ident { $($method:ident($($argument:ty),*))+ })+) => {
        $(impl ser::$part for &Census {
            type Ok = ();
            type Error = std::fmt::Error;
            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $argument,)* value: &T) -> Visited {
                value.serialize(*self)
            })+
            fn end(self) -> Visited { Ok(()) }
        })+
    };
}

impl Serializer for &Census {
    type Ok = ();
    type Error = std::fmt::Error;

    fn is_human_readable(&self) -> bool {
        add(&self.format_dependent, true).is_ok()
    }

    fn serialize_i128(self, _: i128) -> Visited {
        self.note_part(false).and(add(&self.wide_integers, true))
    }

    fn serialize_u128(self, _: u128) -> Visited {
        self.note_part(false).and(add(&self.wide_integers, true))
    }

    fn serialize_f32(self, number: f32) -> Visited {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Visited {
        self.note_part(false).and(add(&self.non_finite, !number.is_finite()))
    }

    skip! { false:
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_unit_variant(&str, u32, &str)
    }

    skip! { true: serialize_none() serialize_unit() serialize_unit_struct(&str) }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Visited {
        self.is_in_some.set(true);
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Visited {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        _: &str,
        value: &T,
    ) -> Visited {
        self.note_part(false).and(value.serialize(self))
    }

    open! {
        SerializeSeq serialize_seq(Option<usize>)
        SerializeTuple serialize_tuple(usize)
        SerializeTupleStruct serialize_tuple_struct(&str, usize)
        SerializeTupleVariant serialize_tuple_variant(&str, u32, &str, usize)
        SerializeMap serialize_map(Option<usize>)
        SerializeStruct serialize_struct(&str, usize)
        SerializeStructVariant serialize_struct_variant(&str, u32, &str, usize)
    }
}

parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&str) }
    SerializeStructVariant { serialize_field(&str) }
}
