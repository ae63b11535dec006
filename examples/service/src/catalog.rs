//! The cache in front of the database.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use herdless::{Clock, LoadError, Restore, Source};
use tokio::task::spawn_blocking;

use crate::database::{Database, Page};
use crate::pages::{self, Pages};

/// How reads are answered. A real service needs only the first: the others are for comparison.
#[derive(Clone, Copy)]
pub enum Mode {
    Herdless,
    /// The usual way with any cache: look, query on a miss, insert.
    LookAside,
    Off,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "herdless" => Ok(Self::Herdless),
            "look-aside" => Ok(Self::LookAside),
            "off" => Ok(Self::Off),
            _ => Err("--cache must be herdless, look-aside or off"),
        }
    }
}

/// The values of the `Cache-Status` header (RFC 9211).
mod status {
    pub const HIT: &str = "herdless; hit";
    pub const STALE: &str = "herdless; hit; detail=stale";
    pub const MISS: &str = "herdless; fwd=miss";
    pub const COLLAPSED: &str = "herdless; fwd=miss; collapsed";
    pub const BYPASS: &str = "herdless; fwd=bypass";
}

#[derive(Clone)]
pub struct Catalog {
    database: Database,
    pages: Pages,
    mode: Mode,
}

impl Catalog {
    pub fn new(database: Database, ttl: Duration, mode: Mode) -> anyhow::Result<Self> {
        let source = database.clone();
        let query = move |id| {
            let source = source.clone();
            async move { source.page(id).await }
        };
        let pages = pages::build(query, ttl, Clock::coarse())?;
        Ok(Self { database, pages, mode })
    }

    /// The page, and its `Cache-Status`.
    pub async fn page(&self, id: i64) -> anyhow::Result<(Page, &'static str)> {
        match self.mode {
            Mode::Herdless => {
                let served = self.pages.entry(id).get_served_async().await;
                // The database's error stays in the chain of causes, for the log.
                let served = served.map_err(LoadError::chained_dyn)?;
                let status = match served.source {
                    Source::Fresh => status::HIT,
                    Source::Stale => status::STALE,
                    _ if served.coalesced => status::COLLAPSED,
                    _ => status::MISS,
                };
                Ok((served.value, status))
            }
            Mode::LookAside => {
                if let Some(page) = self.pages.cache().get(&id) {
                    return Ok((page, status::HIT));
                }
                let page = self.database.page(id).await?;
                self.pages.cache().insert_item(id, pages::item(page.clone()));
                Ok((page, status::MISS))
            }
            Mode::Off => Ok((self.database.page(id).await?, status::BYPASS)),
        }
    }

    /// False if there is no such product.
    pub async fn rename(self, id: i64, name: String) -> anyhow::Result<bool> {
        // With no connection nothing is written, so the page stays to cover the outage.
        let writer = self.database.writer().await?;
        // A task of its own, or a client that hangs up would cancel the invalidation.
        let write = tokio::spawn(async move {
            let renamed = writer.rename(id, &name).await;
            // After an error too, since the commit may have happened. A load that
            // read the old name is then not stored.
            self.pages.cache().invalidate(&id);
            renamed
        });
        write.await?
    }

    /// Takes back the pages that the last run saved, if it can. The TTL bounds how old a page may
    /// be, so they come back as they were.
    pub async fn restore(&self, path: PathBuf) -> anyhow::Result<()> {
        let cache = self.pages.cache().clone();
        let restore = move || {
            match cache.restore_from_file(&path, Restore::AsSaved) {
                Ok(pages) => {
                    tracing::info!(pages, "restored the cache");
                    // After a crash, it would bring back pages that have been renamed since.
                    std::fs::remove_file(&path)?;
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => tracing::warn!(%error, "starting cold"),
            }
            Ok(())
        };
        spawn_blocking(restore).await?
    }

    pub async fn save(&self, path: PathBuf) -> anyhow::Result<()> {
        let cache = self.pages.cache().clone();
        let pages = spawn_blocking(move || cache.save_to_file(path)).await??;
        tracing::info!(pages, "saved the cache");
        Ok(())
    }

    /// Starts no more queries for the cache, and waits for those that are running.
    /// Returns how many it has made.
    pub async fn shut_down(&self) -> u64 {
        self.pages.cache().shut_down_async().await;
        self.pages.cache().stats().loads
    }
}
