//! The cache in front of the database.

use std::str::FromStr;
use std::time::Duration;

use herdless::{Cache, Item, LoadOptions, Loader, LoadingCache, Source, tokio_spawner};

use crate::database::{Database, Page};

const MISSING_PRODUCT_TTL: Duration = Duration::from_secs(1);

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
    pages: LoadingCache<i64, Page, anyhow::Error>,
    mode: Mode,
}

impl Catalog {
    pub fn new(database: Database, ttl: Duration, mode: Mode) -> anyhow::Result<Self> {
        let source = database.clone();
        let loader = Loader::spawned(tokio_spawner(), move |id, _previous| {
            let source = source.clone();
            async move { source.page(id).await.map(item) }
        })
        .timeout(Duration::from_secs(3))
        .on_failure(|id, error| tracing::warn!(id, %error, "no page from the database"));

        let pages = Cache::builder(10_000)
            .name("pages")
            .count_hits(true)
            .ttl(ttl)
            .jitter(0.1)
            .stale_while_revalidate(Duration::from_secs(30))
            .stale_if_error(Duration::from_secs(600))
            .backoff(Duration::from_millis(50), Duration::from_secs(1))
            .max_concurrent_loads(12) // leaves connections for the writes
            .build_loading(loader)?;
        Ok(Self { database, pages, mode })
    }

    /// The page, and its `Cache-Status`.
    pub async fn page(&self, id: i64) -> anyhow::Result<(Page, &'static str)> {
        match self.mode {
            Mode::Herdless => {
                let served = self.pages.get_with_async(&id, LoadOptions::new()).await?;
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
                self.pages.cache().insert_item(id, item(page.clone()));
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
            // After an error too, since the commit may have happened. This fences
            // any load that read the old name.
            self.pages.cache().invalidate(&id);
            renamed
        });
        write.await?
    }
}

/// That a product is missing is cached too, but briefly, and never served stale.
fn item(page: Page) -> Item<Page> {
    match page {
        Some(_) => page.into(),
        None => Item::new(None)
            .ttl(MISSING_PRODUCT_TTL)
            .stale_while_revalidate(Duration::ZERO)
            .stale_if_error(Duration::ZERO),
    }
}
