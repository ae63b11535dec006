//! Redis: the value at `name`, the lease at `name:lease`, and one Lua script an operation.

use std::ops::ControlFlow;
use std::time::Duration;

use redis::{Cmd, PubSub, RedisResult};
use url::Url;

use super::redis_client::{Client, convert};
use crate::remote::{Error, Event, Store};

// In every script KEYS are the value and the lease. Each is safe to send twice, as a retry on a
// new connection may.
const ACQUIRE: &str = "
    local holder = redis.call('GET', KEYS[2])
    if holder and holder ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
    return 1";
const RENEW: &str = "
    if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
    return redis.call('PEXPIRE', KEYS[2], ARGV[2])";
const RELEASE: &str = "
    if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
    return redis.call('DEL', KEYS[2])";
const PUBLISH: &str = "
    if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
    return redis.call('DEL', KEYS[2])";
const INVALIDATE: &str = "
    redis.call('DEL', KEYS[1], KEYS[2])
    redis.call('PUBLISH', ARGV[1], ARGV[2])
    return 1";

/// Every value gets an expiry, so that the `volatile-*` eviction policies can reclaim it.
const MAX_KEEP: Duration = Duration::from_hours(10 * 365 * 24);
/// How long a subscription may be silent before it is pinged, and then before it counts as lost.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub(super) struct Redis {
    client: Client,
    heartbeat: Duration,
}

impl Redis {
    pub(super) fn open(url: &Url, timeout: Duration) -> Result<Self, Error> {
        Ok(Self { client: Client::open(url, timeout)?, heartbeat: HEARTBEAT.max(timeout) })
    }

    fn relay(
        &self,
        subscription: &mut PubSub<'_>,
        listener: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> RedisResult<()> {
        subscription.set_read_timeout(Some(self.heartbeat))?;
        while listener(Event::Listening).is_continue() {
            match subscription.get_message() {
                Ok(message) => {
                    if listener(Event::Notice(message.get_payload_bytes())).is_break() {
                        break;
                    }
                }
                Err(quiet) if quiet.is_timeout() => subscription.ping()?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// `EVAL` rather than `EVALSHA`: the scripts are short, and nothing needs loading after a restart.
fn script(source: &str, name: &str) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(source).arg(2).arg(name).arg(format!("{name}:lease"));
    command
}

fn token(owner: u128) -> String {
    format!("{owner:032x}")
}

fn millis(duration: Duration) -> u64 {
    duration.min(MAX_KEEP).as_nanos().div_ceil(1_000_000) as u64
}

impl Store for Redis {
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        self.client.query(redis::cmd("GET").arg(name))
    }

    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.client.query(script(ACQUIRE, name).arg(token(owner)).arg(millis(lease)))
    }

    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.client.query(script(RENEW, name).arg(token(owner)).arg(millis(lease)))
    }

    fn release(&self, name: &str, owner: u128) -> Result<bool, Error> {
        self.client.query(script(RELEASE, name).arg(token(owner)))
    }

    fn publish(
        &self,
        name: &str,
        owner: u128,
        value: &[u8],
        keep: Duration,
    ) -> Result<bool, Error> {
        let mut command = script(PUBLISH, name);
        self.client.query(command.arg(token(owner)).arg(value).arg(millis(keep)))
    }

    fn invalidate(&self, name: &str, channel: &str, notice: &[u8]) -> Result<(), Error> {
        self.client.query(script(INVALIDATE, name).arg(channel).arg(notice))
    }

    fn listen(
        &self,
        channel: &str,
        listener: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut connection = self.client.connect_to_any_node().map_err(convert)?;
        // As a plain command, because `PubSub::subscribe` takes a refusal for success.
        redis::cmd("SUBSCRIBE").arg(channel).exec(&mut connection).map_err(convert)?;
        let mut subscription = connection.as_pubsub();
        let outcome = self.relay(&mut subscription, listener);
        // Dropping a subscription waits for the server's farewell, which would delay the report.
        let _ = subscription.set_read_timeout(Some(Duration::from_millis(1)));
        outcome.map_err(convert)
    }
}
