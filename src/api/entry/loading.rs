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

/// A handle for the loading calls on one key of a [`LoadingCache`]. From [`LoadingCache::entry`].
///
/// It accepts the key in [more forms](super::AsKey) than the cache's own calls do. To invalidate
/// the key, or to read it without loading, use `cache().entry(key)`.
#[must_use = "an entry does nothing until one of its methods is called"]
pub struct LoadingEntry<'c, Q, K, V, E, S = RandomState> {
    loading: &'c LoadingCache<K, V, E, S>,
    entry: CacheEntry<'c, Q, K, V, S>,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    /// A handle for the loading calls on one key. The key may be a tuple of borrowed parts, or any
    /// other [`ToKey`]. A hit makes no owned key.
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
    /// Sets the options of this entry's calls. [`refresh`](Self::refresh) ignores them.
    #[inline]
    pub fn options(self, options: LoadOptions) -> Self {
        Self { entry: self.entry.options(options), ..self }
    }

    /// Returns the key's value, and blocks for a load if it has to. See [`LoadingCache::get`].
    #[inline]
    pub fn get(&self) -> Result<V, LoadError<E>> {
        let Self { loading, entry } = self;
        entry.look().or_else(|target| Ok(loading.answer_blocking(target, entry.options)?.value))
    }

    /// As [`get`](Self::get), for async code. Dropping the future does not cancel the load.
    #[inline]
    pub fn get_async(self) -> impl Future<Output = Result<V, LoadError<E>>> {
        async move {
            let Self { loading, entry } = &self;
            let begin = |target| loading.begin(target, Caller::Task, entry.options);
            finish!(value: entry.look().map_err(begin))
        }
    }

    /// As [`get`](Self::get), but the result also says where the value came from, as that of
    /// [`LoadingCache::get_with`] does.
    #[doc(alias = "get_with")]
    pub fn get_served(&self) -> Result<Served<V>, LoadError<E>> {
        let CacheEntry { cache, key, options } = &self.entry;
        self.loading.answer_blocking(cache.target(key), *options)
    }

    /// As [`get_served`](Self::get_served), for async code.
    pub fn get_served_async(self) -> impl Future<Output = Result<Served<V>, LoadError<E>>> {
        async move {
            let Self { loading, entry: CacheEntry { cache, key, options } } = &self;
            finish!(loading.begin(cache.target(key), Caller::Task, *options))
        }
    }

    /// Starts a new load of the key, and does not wait for it. See [`LoadingCache::refresh`].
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
