//! A driver as a [`Store`], for users who call or wrap a built-in store themselves.

use std::sync::Arc;
use std::time::Duration;

use crate::remote::store::BuiltInDriver;
use crate::remote::transport::{
    Driver, MAX_MOVES, Notice, OnEvent, Op, Reply, Request, RequestResult, Watch,
};
use crate::remote::{Error, Store};

/// How long a dead holder's placeholder stays. Longer than most values, so that a server that
/// evicts by TTL takes those first.
pub(super) const PLACEHOLDER_KEEP: Duration = Duration::from_hours(24);

pub(super) fn store(driver: impl Driver) -> Arc<dyn Store> {
    Arc::new(DriverStore(Arc::new(driver)))
}

struct DriverStore(Arc<dyn Driver>);

impl DriverStore {
    fn run(&self, name: &str, op: Op) -> RequestResult {
        let request = Request::new(&name.into(), op);
        for _ in 0..MAX_MOVES {
            match self.0.run(self.0.server_of(name), &[&request], &Watch::default())?.remove(0)? {
                Reply::Moved => {}
                reply => return Ok(reply),
            }
        }
        Err(Error::endless_redirection())
    }
}

impl Store for DriverStore {
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.run(name, Op::Get)?.into_found().bytes)
    }

    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        Ok(self.run(name, Op::Acquire { owner, lease })?.is_done())
    }

    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        Ok(self.run(name, Op::Renew { owner, lease })?.is_done())
    }

    fn release(&self, name: &str, owner: u128) -> Result<bool, Error> {
        Ok(self.run(name, Op::Release { owner })?.is_done())
    }

    fn publish(
        &self,
        name: &str,
        owner: u128,
        value: &[u8],
        keep: Duration,
    ) -> Result<bool, Error> {
        let (value, witness) = (value.to_vec(), Vec::new());
        Ok(self.run(name, Op::Publish { owner, value, keep, witness })?.is_done())
    }

    fn invalidate(&self, name: &str, channel: &str, notice: &[u8]) -> Result<(), Error> {
        let notice = Some(Notice { channel: channel.into(), bytes: notice.to_vec() });
        self.run(name, Op::Invalidate { notice }).map(drop)
    }

    fn listen(&self, channel: &str, on_event: OnEvent<'_>) -> Result<(), Error> {
        self.0.listen(channel, on_event)
    }

    fn built_in_driver(&self) -> Option<BuiltInDriver> {
        Some(BuiltInDriver(self.0.clone()))
    }
}
