//! The default hasher, wrapped so that its crate is no part of the API.

use std::hash::{BuildHasher, Hash, Hasher};

/// The default hasher of a cache: ahash, with a random seed for each cache.
#[derive(Clone, Debug, Default)]
pub struct RandomState(ahash::RandomState);

impl BuildHasher for RandomState {
    type Hasher = DefaultHasher;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn build_hasher(&self) -> DefaultHasher {
        DefaultHasher(self.0.build_hasher())
    }
}

/// The [`Hasher`] of [`RandomState`].
#[derive(Clone, Debug)]
pub struct DefaultHasher(ahash::AHasher);

macro_rules! forward {
    ($($write:ident: $input:ty),*) => {$(
        #[cfg_attr(not(debug_assertions), inline(always))]
        fn $write(&mut self, input: $input) {
            self.0.$write(input);
        }
    )*};
}

impl Hasher for DefaultHasher {
    forward!(
        write: &[u8], write_u8: u8, write_u16: u16, write_u32: u32, write_u64: u64,
        write_u128: u128, write_usize: usize
    );

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}

/// The 32 bits that the table works with. The multiplication spreads a weak
/// hasher's output, such as small integers hashed to themselves.
///
/// It avoids `hash_one`, whose result may depend on the type that the key is given as. That of
/// ahash does on a nightly compiler.
#[cfg_attr(not(debug_assertions), inline(always))]
#[expect(clippy::manual_hash_one)]
pub(crate) fn short_hash<Q: Hash + ?Sized>(builder: &impl BuildHasher, key: &Q) -> u32 {
    let mut hasher = builder.build_hasher();
    key.hash(&mut hasher);
    (hasher.finish().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use std::any::type_name;

    use super::*;

    /// Has a way of its own for each type.
    struct Specialized(RandomState);

    impl BuildHasher for Specialized {
        type Hasher = DefaultHasher;

        fn build_hasher(&self) -> DefaultHasher {
            self.0.build_hasher()
        }

        fn hash_one<T: Hash>(&self, key: T) -> u64 {
            self.0.hash_one((type_name::<T>(), key))
        }
    }

    #[test]
    fn every_form_of_a_key_finds_it_with_a_specialized_hasher() {
        let hasher = Specialized(RandomState::default());
        let cache = crate::Cache::<String, u32>::builder(10).hasher(hasher).build().unwrap();
        cache.insert("ann".into(), 1);
        assert_eq!((cache.get("ann"), cache.entry("ann").get()), (Some(1), Some(1)));
        assert!(cache.entry("ann").invalidate() && cache.is_empty());
    }
}
