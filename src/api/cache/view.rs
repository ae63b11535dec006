//! Reading by reference.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::raw::reclaim::ViewPin;

/// How many keys a batch read has under way, in each of its two stages.
const STAGE: usize = 8;

/// A view of a cache whose reads return references. From [`Cache::pin`].
///
/// A reference stays valid for as long as the view lives, even if its key is overwritten or
/// removed. The view is not a snapshot: each read sees the cache as it is then.
///
/// Keep it for microseconds, not seconds: while it lives, this cache cannot free a value
/// that is removed or overwritten. It is not `Send`, so it cannot be held across an `.await` in a
/// spawned task.
///
/// ```
/// let cache = herdless::Cache::new(10);
/// cache.insert(1, String::from("one"));
/// let view = cache.pin();
/// let one = view.get(&1);
/// cache.invalidate(&1);
/// assert_eq!(one.map(String::as_str), Some("one"));
/// assert_eq!(view.get(&1), None);
/// ```
pub struct Pinned<'c, K, V, S = crate::RandomState> {
    cache: &'c Cache<K, V, S>,
    pin: ViewPin<'c>,
}

impl<'c, K: Hash + Eq, V, S: BuildHasher> Pinned<'c, K, V, S> {
    #[inline]
    pub(super) fn new(cache: &'c Cache<K, V, S>) -> Self {
        Self { cache, pin: cache.engine().pin_view() }
    }

    /// The key's value, if it is fresh.
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.cache.engine().get(&self.pin, self.cache.hash(key), key)
    }

    /// As [`get`](Self::get) for each key, in order. It takes up to 16 keys from `keys` ahead of
    /// the one that it returns, to fetch their memory early.
    #[inline]
    pub fn get_many<'k, Q>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
    ) -> impl Iterator<Item = Option<&V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized + 'k,
    {
        let mut batch = ReadAhead {
            view: self,
            keys: keys.into_iter().fuse(),
            ring: [None; 2 * STAGE],
            turn: 0,
            held: 0,
        };
        for _ in 0..2 * STAGE {
            batch.advance();
        }
        batch
    }
}

impl<K, V, S> fmt::Debug for Pinned<'_, K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pinned").field(self.cache).finish()
    }
}

/// A key's bucket is fetched as it enters the ring, and its entry half way round.
struct ReadAhead<'v, 'k, K, V, S, Q: ?Sized, I> {
    view: &'v Pinned<'v, K, V, S>,
    keys: I,
    ring: [Option<(&'k Q, u32)>; 2 * STAGE],
    turn: usize,
    held: usize,
}

impl<'k, K, V, S, Q, I> ReadAhead<'_, 'k, K, V, S, Q, I>
where
    S: BuildHasher,
    Q: Hash + ?Sized,
    I: Iterator<Item = &'k Q>,
{
    /// Takes in one key, and gives out the oldest.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn advance(&mut self) -> Option<(&'k Q, u32)> {
        let Pinned { cache, pin } = self.view;
        let newest = self.keys.next().map(|key| (key, cache.hash(key)));
        if let Some((_, hash)) = newest {
            cache.engine().prefetch_bucket(pin, hash);
            self.held += 1;
        }
        if let Some((_, hash)) = self.ring[(self.turn + STAGE) % (2 * STAGE)] {
            cache.engine().prefetch_entry(pin, hash);
        }
        let oldest = std::mem::replace(&mut self.ring[self.turn % (2 * STAGE)], newest);
        self.turn = self.turn.wrapping_add(1);
        oldest
    }
}

impl<'v, 'k, K, V, S, Q, I> Iterator for ReadAhead<'v, 'k, K, V, S, Q, I>
where
    K: Borrow<Q>,
    S: BuildHasher,
    Q: Hash + Eq + ?Sized,
    I: Iterator<Item = &'k Q>,
{
    type Item = Option<&'v V>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        let (key, hash) = self.advance()?;
        self.held -= 1;
        Some(self.view.cache.engine().get(&self.view.pin, hash, key))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let (least, most) = self.keys.size_hint();
        (least.saturating_add(self.held), most.and_then(|most| most.checked_add(self.held)))
    }
}
