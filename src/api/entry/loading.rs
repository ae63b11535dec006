//! One key of a cache that owns its loader.

use std::fmt;
use std::hash::{BuildHasher, Hash};

use super::{CacheEntry, ToKey};
use crate::api::hash::RandomState;
use crate::api::loading::LoadingCache;
use crate::load::LoadOptions;
use crate::runtime::park::Caller;
use crate::value::error::LoadError;
use crate::value::item::Served;

/// One key of a [`LoadingCache`], given in any [form](super::AsKey). From [`LoadingCache::entry`].
///
/// Its calls use the cache's loader. To invalidate or only read, use `cache().entry(key)`.
#[must_use = "an entry does nothing until one of its methods is called"]
pub struct LoadingEntry<'c, Q, K, V, E, S = RandomState> {
    loading: &'c LoadingCache<K, V, E, S>,
    entry: CacheEntry<'c, Q, K, V, S>,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    /// The loading calls for one key, which may be a tuple of borrowed parts or any other
    /// [`ToKey`]. A hit makes no owned key.
    ///
    /// ```
    /// use herdless::{Cache, Loader};
    ///
    /// let repeats = Cache::<(String, usize), String>::builder(100).build_loading(
    ///     Loader::blocking(|(word, times): &(String, _), _| Ok::<_, ()>(word.repeat(*times).into())),
    /// )?;
    /// assert_eq!(repeats.entry(("ha", 2)).get(), Ok("haha".into()));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    #[inline]
    pub fn entry<Q: ToKey<K>>(&self, key: Q) -> LoadingEntry<'_, Q, K, V, E, S> {
        LoadingEntry { loading: self, entry: self.cache().entry(key) }
    }
}

// An `async fn` would hold the entry twice.
#[expect(clippy::manual_async_fn)]
impl<Q: ToKey<K>, K, V, E, S> LoadingEntry<'_, Q, K, V, E, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
    S: BuildHasher,
{
    /// Sets the options of this entry's calls.
    #[inline]
    pub fn options(self, options: LoadOptions) -> Self {
        Self { entry: self.entry.options(options), ..self }
    }

    /// As [`LoadingCache::get`].
    #[inline]
    pub fn get(&self) -> Result<V, LoadError<E>> {
        let Self { loading, entry } = self;
        entry.look().or_else(|target| Ok(loading.answer_blocking(target, entry.options)?.value))
    }

    /// As [`LoadingCache::get_async`].
    #[inline]
    pub fn get_async(self) -> impl Future<Output = Result<V, LoadError<E>>> {
        async move {
            let Self { loading, entry } = &self;
            let begin = |target| loading.begin(target, Caller::Task, entry.options);
            finish!(value: entry.look().map_err(begin))
        }
    }

    /// As [`LoadingCache::get_with`]: it says where the value came from.
    pub fn get_served(&self) -> Result<Served<V>, LoadError<E>> {
        let CacheEntry { cache, key, options } = &self.entry;
        self.loading.answer_blocking(cache.target(key), *options)
    }

    /// As [`get_served`](Self::get_served), for a task.
    pub fn get_served_async(self) -> impl Future<Output = Result<Served<V>, LoadError<E>>> {
        async move {
            let Self { loading, entry: CacheEntry { cache, key, options } } = &self;
            finish!(loading.begin(cache.target(key), Caller::Task, *options))
        }
    }

    /// As [`LoadingCache::refresh`].
    pub fn refresh(&self) {
        self.loading.refresh(&self.entry.key.0.make_owned_key());
    }
}

/// Shows no key, which may be secret.
impl<Q, K, V, E, S> fmt::Debug for LoadingEntry<'_, Q, K, V, E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadingEntry").field("options", &self.entry.options).finish_non_exhaustive()
    }
}
