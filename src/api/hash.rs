//! The default hasher, wrapped so that its crate is no part of the API.

use std::hash::{BuildHasher, Hash, Hasher};

/// The default hasher of a cache: ahash, with a random seed for each cache.
#[derive(Clone, Debug, Default)]
pub struct RandomState(ahash::RandomState);

impl BuildHasher for RandomState {
    type Hasher = DefaultHasher;

    #[inline(always)]
    fn build_hasher(&self) -> DefaultHasher {
        DefaultHasher(self.0.build_hasher())
    }
}

/// The [`Hasher`] of [`RandomState`].
#[derive(Clone, Debug)]
pub struct DefaultHasher(ahash::AHasher);

macro_rules! forward {
    ($($write:ident: $input:ty),*) => {$(
        #[inline(always)]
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

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}

/// The 32 bits that the table works with. The multiplication spreads a weak
/// hasher's output, such as small integers hashed to themselves.
#[inline(always)]
pub(crate) fn short_hash<Q: Hash + ?Sized>(hasher: &impl BuildHasher, key: &Q) -> u32 {
    (hasher.hash_one(key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}
