//! Which generation serves which hashes.
//!
//! A shard is the hashes that begin with the same few bits. It splits in two when it grows large,
//! so no resize has much to move. A directory never changes: each resize makes a new one.

use std::ptr;
use std::sync::Arc;

use super::generation::Generation;

/// The index is aligned to this, so that the low bits of its address can hold a shift.
const ALIGN: usize = 64;

pub(super) struct Directory<K, V> {
    /// In the order of their hashes.
    shards: Vec<Arc<Generation<K, V>>>,
    /// How many leading bits of a hash the index goes by.
    depth: u32,
    /// Some padding, and then the shard for each value of those bits.
    index: Vec<*const Generation<K, V>>,
}

// SAFETY: the index points only to what `shards` owns, and a generation holds only atomics.
unsafe impl<K, V> Send for Directory<K, V> {}

impl<K, V> Directory<K, V> {
    pub fn new(shards: Vec<Arc<Generation<K, V>>>) -> Self {
        let depth = shards.iter().map(|shard| shard.depth()).max().unwrap_or(0);
        let mut index = Vec::<*const Generation<K, V>>::with_capacity(
            (1 << depth) + ALIGN / size_of::<usize>(),
        );
        let padding = index.as_ptr().addr().wrapping_neg() % ALIGN / size_of::<usize>();
        index.resize(padding, ptr::null());
        for shard in &shards {
            index.extend(std::iter::repeat_n(Arc::as_ptr(shard), 1 << (depth - shard.depth())));
        }
        assert_eq!(index.len(), padding + (1 << depth), "the shards cover each hash once");
        Self { shards, depth, index }
    }

    /// The same directory, with `new` in the place of `old`.
    pub fn replacing(&self, old: &Generation<K, V>, new: &[Arc<Generation<K, V>>]) -> Self {
        let at = self.shards.partition_point(|shard| shard.first_hash() < old.first_hash());
        Self::new([&self.shards[..at], new, &self.shards[at + 1..]].concat())
    }

    pub fn shards(&self) -> &[Arc<Generation<K, V>>] {
        &self.shards
    }

    /// One word that is all that [`look_up`] needs.
    pub fn handle(&self) -> *mut *const Generation<K, V> {
        let index = self.index[self.index.len() - (1 << self.depth)..].as_ptr();
        index.map_addr(|address| address | (u32::BITS - self.depth) as usize).cast_mut()
    }
}

/// # Safety
/// `handle` is of a directory that lasts for `'g`.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn look_up<'g, K, V>(
    handle: *mut *const Generation<K, V>,
    hash: u32,
) -> &'g Generation<K, V> {
    let leading_bits = u64::from(hash) >> (handle.addr() % ALIGN);
    // SAFETY: the caller's. The index has an element for each value of those bits.
    unsafe { &**handle.map_addr(|address| address & !(ALIGN - 1)).add(leading_bits as usize) }
}
