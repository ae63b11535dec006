//! Keeping a cache's values across a restart. Needs the `snapshot` feature.
//!
//! [`Cache::save`] and [`Cache::restore`] are all that most programs need, or their forms that
//! take a path. This module is for other codecs than the default. The
//! [guide](crate::manual::snapshots) has the recipe and the rules.

mod frames;
mod records;
mod schema;

use std::fmt;
use std::fs::File;
use std::hash::{BuildHasher, Hash};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use frames::{FrameReader, FrameWriter, invalid};
use records::{Header, Record};

use crate::api::cache::Cache;
use crate::codec;
#[cfg(feature = "json")]
pub use crate::codec::Json;
pub use crate::codec::error::{Error, ErrorKind};
pub use crate::codec::{Codec, MessagePack};
use crate::engine::snapshot::Importer;
use crate::runtime::time::{Clock, Nanos, nanos};

/// A frame is written once it holds this much.
const FRAME_BYTES: usize = 64 << 10;
/// How far the clock of the host that saved may be ahead of this one's.
const MOST_SKEW: Duration = Duration::from_secs(60);

/// How far a [restore](Cache::restore) trusts the saved values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restore {
    /// A value that is still within its TTL is fresh. Use this if the TTL alone bounds how old a
    /// value may be, or if the source cannot have changed.
    AsSaved,
    /// Every value comes back stale: [`Cache::get`] does not return it, and the first loading call
    /// for its key reloads it, under the [load cap](crate::Builder::max_concurrent_loads).
    /// Other loading calls get it meanwhile, and also if the reload fails, until its TTL and stale
    /// windows would have ended. Use this if the program may have missed invalidations.
    AsStale,
}

/// Snapshots with the [`MessagePack`] codec. These need the `snapshot` feature, and they block, so
/// async code should call them through its runtime's `spawn_blocking`.
impl<K, V, S> Cache<K, V, S>
where
    K: Hash + Eq + Serialize + DeserializeOwned + 'static,
    V: Serialize + DeserializeOwned + 'static,
    S: BuildHasher,
{
    /// Writes a snapshot of every value that can still be served, with its age, deadlines, tags
    /// and pin. Returns how many it wrote.
    ///
    /// The cache goes on serving, and a value that changes meanwhile is saved as it was either
    /// before or after. It takes about 1 MiB of memory beside the value that it is writing, and
    /// `writer` needs no buffer.
    ///
    /// ```
    /// use herdless::{Cache, Restore};
    ///
    /// let (before, mut snapshot) = (Cache::<u32, String>::new(100), Vec::new());
    /// before.insert(7, "Ann".to_owned());
    /// before.save(&mut snapshot)?;
    ///
    /// let after = Cache::<u32, String>::new(100);
    /// assert_eq!(after.restore(&snapshot[..], Restore::AsSaved)?, 1);
    /// assert_eq!(after.get(&7).as_deref(), Some("Ann"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// Any error of `writer`, or `InvalidData` if a key or value cannot be encoded.
    pub fn save(&self, writer: impl Write) -> io::Result<usize> {
        Format::default().save(self, writer)
    }

    /// As [`save`](Self::save), but replaces the file at `path` atomically: after an error or a
    /// crash, the old file is still whole. On Unix only its owner can read the new one.
    ///
    /// # Errors
    /// As for `save`. The message names the path.
    pub fn save_to_file(&self, path: impl AsRef<Path>) -> io::Result<usize> {
        Format::default().save_to_file(self, path)
    }

    /// Reads a snapshot into this cache, and returns how many values it stored.
    ///
    /// The values have aged since they were saved, and this cache's TTL and capacity bound what
    /// comes back. If they do not all fit, the hottest are taken. The cache goes on serving: a key
    /// is skipped if it has a value or is being loaded, or if it is written or invalidated during
    /// the restore. The [guide](crate::manual::snapshots) has the details.
    ///
    /// # Errors
    /// Any error of `reader`. `UnexpectedEof` if the snapshot is cut short, and `InvalidData` if it
    /// is damaged, is no snapshot, or holds other types. The message names the cause. Values that
    /// came before the fault are sound, and stay in the cache.
    pub fn restore(&self, reader: impl Read, how: Restore) -> io::Result<usize> {
        Format::default().restore(self, reader, how)
    }

    /// As [`restore`](Self::restore), from the file at `path`.
    ///
    /// # Errors
    /// As for `restore`, or `NotFound` if there is no such file. The message names the path.
    pub fn restore_from_file(&self, path: impl AsRef<Path>, how: Restore) -> io::Result<usize> {
        Format::default().restore_from_file(self, path, how)
    }
}

/// How a snapshot's keys and values are stored: their codecs, and the name of their schema.
///
/// ```
/// use herdless::snapshot::{Format, MessagePack};
/// use herdless::{Cache, Restore};
///
/// // Prices were in euros, and are now in cents. The type is the same, but not its meaning.
/// let format = |schema| Format::new(MessagePack, MessagePack).schema(schema);
/// let (prices, mut snapshot) = (Cache::<u32, u64>::new(100), Vec::new());
/// format("euros").save(&prices, &mut snapshot)?;
/// assert!(format("cents").restore(&prices, &snapshot[..], Restore::AsSaved).is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Format<K, V> {
    keys: Box<dyn Codec<K>>,
    values: Box<dyn Codec<V>>,
    schema: String,
}

impl<K, V> Default for Format<K, V>
where
    K: Hash + Eq + Serialize + DeserializeOwned + 'static,
    V: Serialize + DeserializeOwned + 'static,
{
    fn default() -> Self {
        Self::new(MessagePack, MessagePack)
    }
}

impl<K: Hash + Eq + 'static, V: 'static> Format<K, V> {
    /// A format with these codecs for keys and for values.
    pub fn new<KeyCodec: Codec<K>, ValueCodec: Codec<V>>(
        keys: KeyCodec,
        values: ValueCodec,
    ) -> Self {
        let schema = schema::of::<K, KeyCodec, V, ValueCodec>();
        Self { keys: Box::new(keys), values: Box::new(values), schema }
    }

    /// Names the schema. A snapshot is restored only under the name that it was saved with.
    ///
    /// The default is made from the names of the types and codecs, such as
    /// `u64 as MessagePack => Product as MessagePack`. Give your own to keep snapshots when a type
    /// is renamed, or to refuse them when its meaning changes.
    #[must_use]
    pub fn schema(self, name: impl Into<String>) -> Self {
        Self { schema: name.into(), ..self }
    }

    /// As [`Cache::save`].
    ///
    /// # Errors
    /// The same.
    pub fn save<S>(&self, cache: &Cache<K, V, S>, writer: impl Write) -> io::Result<usize> {
        let engine = cache.engine();
        let (wall_time, began) = (wall_time(), engine.clock.exact());
        let (own_time, survey) = (engine.clock.own_time(), engine.survey());
        let (schema, profile) = (self.schema.clone(), survey.profile);
        let (mut frames, mut payload, mut count) = (FrameWriter::new(writer)?, Vec::new(), 0);
        Header { schema, wall_time, own_time, profile }.write(&mut payload)?;
        frames.write(&payload)?;
        payload.clear();
        engine.export(&survey, began, |key, value, saved| {
            let key =
                codec::encode_key(&*self.keys, key).map_err(unfit("a key cannot be saved"))?;
            let value =
                codec::encode(&*self.values, value).map_err(unfit("a value cannot be saved"))?;
            records::write(&mut payload, &key, &value, saved)?;
            count += 1;
            if payload.len() >= FRAME_BYTES {
                frames.write(&payload)?;
                payload.clear();
            }
            io::Result::Ok(())
        })?;
        if !payload.is_empty() {
            frames.write(&payload)?;
        }
        frames.finish().map(|()| count)
    }

    /// As [`Cache::save_to_file`].
    ///
    /// # Errors
    /// The same.
    pub fn save_to_file<S>(
        &self,
        cache: &Cache<K, V, S>,
        path: impl AsRef<Path>,
    ) -> io::Result<usize> {
        let path = path.as_ref();
        let save = || {
            let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            let mut file = tempfile::Builder::new().prefix(".herdless-").tempfile_in(folder)?;
            let count = self.save(cache, file.as_file_mut())?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            // Makes the new name last. Not every system can, and the old file is whole too.
            _ = File::open(folder).and_then(|folder| folder.sync_all());
            Ok(count)
        };
        save().map_err(naming("cannot save to", path))
    }

    /// As [`Cache::restore`].
    ///
    /// # Errors
    /// The same.
    pub fn restore<S: BuildHasher>(
        &self,
        cache: &Cache<K, V, S>,
        reader: impl Read,
        how: Restore,
    ) -> io::Result<usize> {
        let engine = cache.engine();
        // Before the first read, which may block.
        let restoring = engine.restores.begin();
        let mut frames = FrameReader::new(reader)?;
        let header = Header::read(frames.read()?)?;
        if header.schema != self.schema {
            return Err(invalid(format_args!(
                "the snapshot is of another type: it holds `{:.500}`, and this cache takes `{}`",
                header.schema, self.schema
            )));
        }
        // This process has missed the fleet's invalidations.
        let is_stale = how == Restore::AsStale || cache.core().is_shared();
        let since = time_since(&header, &engine.clock)?;
        let mut importer = Importer::new(engine, restoring, since, header.profile);
        while let mut payload @ [_, ..] = frames.read()? {
            while !payload.is_empty() {
                let Record { key, value, mut saved } = records::read(&mut payload)?;
                let other =
                    || unfit("the snapshot is of another type, or of another version of it");
                let key = codec::decode_foreign(&*self.keys, key).map_err(other())?;
                let value = codec::decode_foreign(&*self.values, value).map_err(other())?;
                saved.is_marked_stale |= is_stale;
                importer.import(cache.hash(&key), (key, value), saved);
            }
        }
        Ok(importer.finish())
    }

    /// As [`Cache::restore_from_file`].
    ///
    /// # Errors
    /// The same.
    pub fn restore_from_file<S: BuildHasher>(
        &self,
        cache: &Cache<K, V, S>,
        path: impl AsRef<Path>,
        how: Restore,
    ) -> io::Result<usize> {
        let restored = File::open(&path).and_then(|file| self.restore(cache, file, how));
        restored.map_err(naming("cannot restore from", path.as_ref()))
    }
}

impl<K, V> fmt::Debug for Format<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Format").field("schema", &self.schema).finish_non_exhaustive()
    }
}

fn wall_time() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// How long ago the save began. Only the date can tell that in another process, but a clock that
/// the user moves may have gone further, and a mock knows nothing of the date.
fn time_since(header: &Header, clock: &Clock) -> io::Result<Nanos> {
    let by_own_time =
        header.own_time.zip(clock.own_time()).map(|(then, now)| now.saturating_sub(then));
    if let Some(since) = by_own_time.filter(|_| clock.stands_still()) {
        return Ok(since);
    }
    let now = wall_time();
    if header.wall_time.saturating_sub(now) > nanos(MOST_SKEW) {
        let ahead = Duration::from_nanos(header.wall_time - now).as_secs();
        return Err(invalid(format_args!(
            "the snapshot is dated {ahead} s in the future, so the age of its values is unknown: \
             check the date on this host and on the one that saved it"
        )));
    }
    Ok(now.saturating_sub(header.wall_time).max(by_own_time.unwrap_or(0)))
}

fn unfit(what: &'static str) -> impl Fn(Error) -> io::Error {
    move |cause| invalid(format_args!("{what}: {cause}"))
}

fn naming(action: &str, path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{action} {}: {cause}", path.display()))
}
