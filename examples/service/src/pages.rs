//! The settings of the cache of product pages.

use std::time::Duration;

use herdless::{Cache, Clock, Item, Loader, LoadingCache, tokio_spawner};

use crate::database::Page;

const MISSING_PRODUCT_TTL: Duration = Duration::from_secs(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const STALE_WHILE_REFRESHING: Duration = Duration::from_secs(30);
const STALE_IN_AN_OUTAGE: Duration = Duration::from_secs(600);

pub type Pages = LoadingCache<i64, Page, anyhow::Error>;

/// A cache in front of `query`. A test brings its own query and clock.
pub fn build<F>(
    query: impl Fn(i64) -> F + Send + Sync + 'static,
    ttl: Duration,
    clock: Clock,
) -> anyhow::Result<Pages>
where
    F: Future<Output = anyhow::Result<Page>> + Send + 'static,
{
    let loader = Loader::spawned(tokio_spawner(), move |id, _previous| {
        let page = query(id);
        async { page.await.map(item) }
    })
    .timeout(QUERY_TIMEOUT)
    .on_failure(|id, error| tracing::warn!(id, %error, "no page from the database"));

    Ok(Cache::builder(10_000)
        .name("pages")
        .clock(clock)
        .count_hits(true)
        .ttl(ttl)
        .jitter(0.1)
        .stale_while_revalidate(STALE_WHILE_REFRESHING)
        .stale_if_error(STALE_IN_AN_OUTAGE)
        .backoff(Duration::from_millis(50), Duration::from_secs(1))
        .max_concurrent_loads(12) // leaves connections for the writes
        .build_loading(loader)?)
}

/// A missing product is cached too, as `None`, but only briefly, and is never served stale.
pub fn item(page: Page) -> Item<Page> {
    match page {
        Some(_) => page.into(),
        None => Item::new(None)
            .ttl(MISSING_PRODUCT_TTL)
            .stale_while_revalidate(Duration::ZERO)
            .stale_if_error(Duration::ZERO),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use herdless::{LoadError, Source};
    use tokio::time::{Instant, advance, sleep};

    use super::*;

    const TTL: Duration = Duration::from_secs(60);
    /// With the most that jitter can add.
    const LONGEST_TTL: Duration = Duration::from_secs(66);
    const QUERY_TIME: Duration = Duration::from_secs(1);

    /// Each page is the number of its query. Queries after `good_queries` hang.
    fn pages(good_queries: u32) -> Pages {
        let queries = Arc::new(AtomicU32::new(0));
        let query = move |_| {
            let number = queries.fetch_add(1, Ordering::Relaxed) + 1;
            async move {
                sleep(if number <= good_queries { QUERY_TIME } else { 100 * TTL }).await;
                Ok(page(number))
            }
        };
        build(query, TTL, Clock::tokio()).unwrap()
    }

    fn page(number: u32) -> Page {
        Some(number.to_string().into())
    }

    async fn served(pages: &Pages) -> (Page, Source) {
        let served = pages.entry(7).get_served_async().await.unwrap();
        (served.value, served.source)
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_page_is_served_while_it_is_refreshed() {
        let pages = pages(2);
        assert_eq!(served(&pages).await, (page(1), Source::Loaded));
        advance(LONGEST_TTL).await;
        assert_eq!(served(&pages).await, (page(1), Source::Stale));
        sleep(2 * QUERY_TIME).await;
        assert_eq!(served(&pages).await, (page(2), Source::Fresh));
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_database_is_covered_for_ten_minutes() {
        let pages = pages(1);
        served(&pages).await;
        advance(LONGEST_TTL + STALE_WHILE_REFRESHING).await;
        let start = Instant::now();
        assert_eq!(served(&pages).await, (page(1), Source::Stale));
        assert_eq!(start.elapsed(), QUERY_TIMEOUT);
        advance(STALE_IN_AN_OUTAGE).await;
        assert!(matches!(pages.get_async(&7).await, Err(LoadError::Timeout)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_shutdown_waits_for_the_running_refresh_and_starts_no_other() {
        let pages = pages(u32::MAX);
        served(&pages).await;
        pages.refresh(&7);
        sleep(QUERY_TIME / 2).await;
        pages.cache().shut_down_async().await;
        assert_eq!(served(&pages).await, (page(2), Source::Fresh));
        assert!(matches!(pages.get_async(&8).await, Err(LoadError::ShutDown)));
    }
}
