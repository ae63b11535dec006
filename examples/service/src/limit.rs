//! A limit on how often each product is renamed, since each rename costs a reload.

use std::time::Duration;

use herdless::{Cache, Clock, Update};

const WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct RateLimit {
    counts: Cache<i64, u32>,
    most: u32,
}

impl RateLimit {
    pub fn per_minute(most: u32, clock: Clock) -> anyhow::Result<Self> {
        let counts = Cache::builder(100_000).name("renames").ttl(WINDOW).clock(clock).build()?;
        Ok(Self { counts, most })
    }

    /// Counts one attempt. The minute starts at a product's first attempt, and is not extended.
    pub fn allows(&self, id: i64) -> bool {
        let count = self.counts.update(id, |count| {
            Update::SetKeepingDeadline(count.map_or(1, |count| count.saturating_add(1)))
        });
        count.is_some_and(|count| count <= self.most)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn refused_attempts_do_not_lengthen_the_minute() {
        let limit = RateLimit::per_minute(2, Clock::tokio()).unwrap();
        for allowed in [true, true, false, false, true, true, false] {
            assert_eq!(limit.allows(7), allowed);
            advance(WINDOW / 4).await;
        }
        assert!(limit.allows(8));
    }
}
