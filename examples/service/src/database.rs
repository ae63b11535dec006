//! The two queries, over a pool of connections.

use std::time::Duration;

use bytes::Bytes;
use deadpool_postgres::tokio_postgres::{Config, NoTls};
use deadpool_postgres::{Client, Manager, Pool, Runtime};

const CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

const PAGE: &str = "SELECT to_json(page)::text FROM product_pages AS page WHERE id = $1";
const RENAME: &str = "UPDATE products SET name = $2 WHERE id = $1";

/// A product's page as JSON, or `None` if there is no such product.
pub type Page = Option<Bytes>;

#[derive(Clone)]
pub struct Database(Pool);

impl Database {
    /// Connects on demand, so the service starts and runs on while PostgreSQL is down.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let pool = Pool::builder(Manager::new(config, NoTls))
            .max_size(CONNECTIONS)
            .runtime(Runtime::Tokio1)
            .create_timeout(Some(CONNECTION_TIMEOUT))
            .wait_timeout(Some(CONNECTION_TIMEOUT));
        Ok(Self(pool.build()?))
    }

    pub async fn page(&self, id: i64) -> anyhow::Result<Page> {
        let client = self.0.get().await?;
        let row = client.query_opt(&client.prepare_cached(PAGE).await?, &[&id]).await?;
        Ok(row.map(|row| row.get::<_, String>(0).into()))
    }

    pub async fn writer(&self) -> anyhow::Result<Writer> {
        Ok(Writer(self.0.get().await?))
    }
}

/// A connection for writes. If getting one fails, the database has certainly not changed.
pub struct Writer(Client);

impl Writer {
    /// False if there is no such product.
    pub async fn rename(&self, id: i64, name: &str) -> anyhow::Result<bool> {
        Ok(self.0.execute(RENAME, &[&id, &name]).await? == 1)
    }
}
