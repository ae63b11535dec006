//! Keys and values as bytes, for the shared tier and for snapshots.

pub(crate) mod error;
mod round_trip;
#[cfg(feature = "remote")]
pub(crate) mod unhash;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use error::{Error, ErrorKind, catch_panic};

/// Turns keys or values into bytes and back, the same way in every process.
///
/// Equal keys must encode to equal bytes, so a key cannot hold a `HashSet` or a `HashMap`.
pub trait Codec<T>: Send + Sync + 'static {
    /// Encodes `value`. After an error the value is cached in this process only.
    fn encode(&self, value: &T) -> Result<Vec<u8>, Error>;

    /// Decodes bytes that any version of your program may have written. After an error the
    /// shared value is ignored, and the key is loaded again.
    fn decode(&self, bytes: &[u8]) -> Result<T, Error>;

    /// The key for which a borrowed one stands, if that can be found. Not part of the API.
    #[cfg(feature = "remote")]
    #[doc(hidden)]
    fn own_key(&self, key: &unhash::OpaqueKey<'_, T>) -> Option<T>
    where
        T: 'static,
    {
        key.to_owned_if_simple()
    }
}

/// The serde codec: MessagePack, with struct fields stored by name.
///
/// Names let two versions of a program share values. An unknown field is skipped. A value that
/// lacks a field with no default cannot be decoded, so its key is loaded again, and the same goes
/// for data nested more than 127 deep. Encoding fails for a value that holds `Some(None)` or
/// `Some(())`, since they would read back as `None`.
///
/// Under serde's `flatten`, `tag` or `untagged`, a type with a compact binary form (`IpAddr`,
/// `Uuid`) cannot be read back. Encoding such a value fails, so it is cached in this process only.
/// Share it with the `Json` codec instead. Neither codec can read a 128-bit integer under those
/// attributes, so store it as a string.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

/// Deep enough for real data, and shallow enough for the stack of any caller.
const MAX_DEPTH: usize = 128;

impl<T: Serialize + DeserializeOwned> Codec<T> for MessagePack {
    fn encode(&self, value: &T) -> Result<Vec<u8>, Error> {
        let bytes = rmp_serde::to_vec_named(value).map_err(Error::codec)?;
        let advice = "MessagePack loses types such as IpAddr and u128 under serde's flatten, tag \
                      and untagged, so try the Json codec";
        round_trip::check(value, || self.decode(&bytes), advice)?;
        Ok(bytes)
    }

    fn decode(&self, mut bytes: &[u8]) -> Result<T, Error> {
        // In a pass of its own, because the typed one does not count an enum as a level.
        let mut outline = rmp_serde::Deserializer::from_read_ref(bytes);
        outline.set_max_depth(MAX_DEPTH);
        IgnoredAny::deserialize(&mut outline).map_err(Error::codec)?;

        let mut reader = rmp_serde::Deserializer::new(&mut bytes);
        let value = T::deserialize(&mut reader).map_err(Error::codec)?;
        match bytes.len() {
            0 => Ok(value),
            extra => Err(Error::codec(format!("{extra} bytes follow the value"))),
        }
    }

    #[cfg(feature = "remote")]
    fn own_key(&self, key: &unhash::OpaqueKey<'_, T>) -> Option<T> {
        key.to_owned()
    }
}

/// The serde codec for values that [`MessagePack`] cannot read back. Needs the `json` feature.
///
/// It takes more space and time. A map's keys must serialize as strings or numbers. Encoding fails
/// for a value that would not read back as it was, such as one that holds a NaN. Added fields,
/// `Some(None)` and deep nesting behave as with `MessagePack`.
///
/// ```
/// use std::net::IpAddr;
///
/// use herdless::Cache;
/// use herdless::remote::{Error, Fleet, Json, MessagePack};
///
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// #[serde(tag = "kind")]
/// enum Route {
///     Direct { address: IpAddr },
///     Blocked,
/// }
///
/// fn share_routes(fleet: &Fleet, routes: &Cache<u64, Route>) -> Result<(), Error> {
///     fleet.share_with(routes, "routes", MessagePack, Json)
/// }
/// ```
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

#[cfg(feature = "json")]
impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Vec<u8>, Error> {
        let bytes = serde_json::to_vec(value).map_err(Error::codec)?;
        let advice = "JSON has no NaN or infinity, and serde reads no 128-bit integer under \
                      flatten, tag or untagged, so store such a number as a string";
        round_trip::check(value, || self.decode(&bytes), advice)?;
        Ok(bytes)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(bytes).map_err(Error::codec)
    }

    #[cfg(feature = "remote")]
    fn own_key(&self, key: &unhash::OpaqueKey<'_, T>) -> Option<T> {
        key.to_owned()
    }
}

/// Encodes for a caller whose load has succeeded, and should not be lost to a codec's panic.
pub(crate) fn encode<T: 'static>(codec: &dyn Codec<T>, value: &T) -> Result<Vec<u8>, Error> {
    catch_panic(ErrorKind::Codec, "encoding", || codec.encode(value))
}

/// Decodes bytes from the server, which must not be able to panic a caller.
pub(crate) fn decode_foreign<T: 'static>(codec: &dyn Codec<T>, bytes: &[u8]) -> Result<T, Error> {
    catch_panic(ErrorKind::Codec, "decoding", || codec.decode(bytes))
}

/// Encodes a key. Of all the keys that a lossy codec maps to the same bytes, only one reads back
/// as itself, so refusing the others rules out collisions.
pub(crate) fn encode_key<K: Eq + 'static>(codec: &dyn Codec<K>, key: &K) -> Result<Vec<u8>, Error> {
    let bytes = encode(codec, key)?;
    if decode_foreign(codec, &bytes)? != *key {
        return Err(Error::codec("a key did not decode to itself"));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct User {
        id: u32,
        name: String,
    }

    const STORED_USER: &[u8] = b"\x82\xa2id\x07\xa4name\xa3Ada";

    #[test]
    fn the_stored_form_does_not_change() {
        let name = "Ada".to_owned();
        let user = User { id: 7, name };
        assert_eq!(MessagePack.encode(&user).unwrap(), STORED_USER);
        assert_eq!(decode_foreign::<User>(&MessagePack, STORED_USER).unwrap(), user);
    }

    #[test]
    fn another_shape_is_an_error_not_a_wrong_value() {
        #[derive(Debug, Serialize, Deserialize)]
        struct Order {
            total: u32,
            note: String,
        }
        assert!(decode_foreign::<Order>(&MessagePack, STORED_USER).is_err());
        assert!(decode_foreign::<u8>(&MessagePack, b"\x01\x02").is_err());
    }

    #[test]
    fn deep_nesting_and_huge_lengths_are_errors() {
        let mut nested = b"\x81\xa1x".to_vec();
        nested.resize(1 << 20, 0x91);
        assert!(decode_foreign::<User>(&MessagePack, &nested).is_err());
        assert!(decode_foreign::<Vec<u64>>(&MessagePack, b"\xdd\xff\xff\xff\xff").is_err());
        assert!(decode_foreign::<String>(&MessagePack, b"\xdb\xff\xff\xff\xff").is_err());
    }

    #[test]
    fn keys_that_share_an_encoding_are_not_both_accepted() {
        assert!(encode_key(&MessagePack, &None::<Option<u8>>).is_ok());
        assert!(encode_key(&MessagePack, &Some(None::<u8>)).is_err());
    }

    #[test]
    fn a_panicking_decoder_is_an_error() {
        struct Careless;
        impl Codec<u8> for Careless {
            fn encode(&self, value: &u8) -> Result<Vec<u8>, Error> {
                Ok(vec![*value])
            }
            fn decode(&self, bytes: &[u8]) -> Result<u8, Error> {
                Ok(bytes[0])
            }
        }
        assert!(decode_foreign(&Careless, b"").is_err());
    }
}
