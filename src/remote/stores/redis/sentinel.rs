//! Which server the Sentinels call the primary, and following it through a failover.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{ConnectionAddr, RedisResult, TlsMode};
use url::Url;

use super::commands;
use super::nodes::{Nodes, RedisNode, convert};
use crate::remote::Error;
use crate::remote::background::{Throttle, spawn};
use crate::remote::transport::{Op, Request, Watch};

/// For so long, a lookup's result serves everybody who wants one.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(250);
/// A primary that has been replaced may go on answering, so the Sentinels are asked this often anyway.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The crate's client has no timeouts, so a lookup that hangs keeps its thread.
const MOST_HUNG_LOOKUPS: usize = 32;

/// A primary goes on confirming changes for a while after it has been replaced. So the changes of
/// this long before a failover is noticed are repeated on its successor.
const REPEATED_SPAN: Duration = Duration::from_secs(120);
const MOST_REPEATED: usize = 100_000;

pub(super) struct Sentinels {
    nodes: Arc<Nodes>,
    /// The primary's name, and the Sentinels' own user and password.
    service: (String, Option<String>, Option<String>),
    timeout: Duration,
    lookups: Mutex<Lookups>,
    checks: Throttle,
    /// Relaxed: it only keeps the checks from piling up.
    is_checking: AtomicBool,
    primary: Mutex<Primary>,
}

/// Each lookup that is running holds a clone.
struct Sentinel(Arc<RedisNode>);

struct Lookups {
    /// The one to ask first is at the front.
    sentinels: VecDeque<Arc<Sentinel>>,
    latest: Option<(Instant, Result<usize, Error>)>,
}

#[derive(Default)]
struct Primary {
    index: Option<usize>,
    changes: VecDeque<(Instant, Request)>,
}

impl Sentinels {
    /// The URL's own nodes, which are all of `nodes` so far, are the Sentinels.
    pub fn new(url: &Url, nodes: Arc<Nodes>, timeout: Duration) -> Result<Self, Error> {
        let parameter = |wanted: &str| {
            url.query_pairs().find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
        };
        let name = parameter("primary")
            .ok_or_else(|| Error::config("a Sentinel URL needs ?primary=NAME"))?;
        let sentinels = nodes.all().into_iter().map(Sentinel).map(Arc::new).collect();
        Ok(Self {
            nodes,
            service: (name, parameter("sentinel_user"), parameter("sentinel_password")),
            timeout,
            lookups: Mutex::new(Lookups { sentinels, latest: None }),
            checks: Throttle::default(),
            is_checking: false.into(),
            primary: Mutex::default(),
        })
    }

    pub fn primary(&self) -> Option<usize> {
        self.primary.lock().index
    }

    /// Looks the primary up in the background, if that is due.
    pub fn check(self: &Arc<Self>) {
        if self.checks.allows(CHECK_INTERVAL) && !self.is_checking.swap(true, Ordering::Relaxed) {
            let sentinels = self.clone();
            spawn(async move {
                let _ = sentinels.look_up(&Watch::default());
                sentinels.is_checking.store(false, Ordering::Relaxed);
            });
        }
    }

    /// Asks the Sentinels in turn, until one names the primary.
    pub fn look_up(&self, watch: &Watch) -> Result<usize, Error> {
        watch.during(|| {
            let lookups = &mut *self.lookups.lock();
            if let Some((ended, result)) = &lookups.latest
                && ended.elapsed() < LOOKUP_INTERVAL
            {
                return result.clone();
            }
            let mut result = self.ask(&lookups.sentinels[0]);
            for _ in 1..lookups.sentinels.len() {
                result = result.or_else(|_| {
                    lookups.sentinels.rotate_left(1);
                    self.ask(&lookups.sentinels[0])
                });
            }
            result.iter().for_each(|&index| self.follow(index));
            lookups.latest.insert((Instant::now(), result)).1.clone()
        })
    }

    fn ask(&self, sentinel: &Arc<Sentinel>) -> Result<usize, Error> {
        let silent =
            || Error::unavailable("a Sentinel, or the server that it names, does not answer");
        if Arc::strong_count(sentinel) > MOST_HUNG_LOOKUPS {
            return Err(silent());
        }
        let (client, sentinel) = (self.client(&sentinel.0).map_err(convert)?, sentinel.clone());
        let (answer, answered) = mpsc::channel();
        let look_up = move || {
            let primary = client.build().and_then(|mut client| client.get_client());
            drop(sentinel);
            answer.send(primary.map(|primary| primary.get_connection_info().addr().clone()))
        };
        let thread = thread::Builder::new().name("herdless-sentinel".into());
        thread.spawn(look_up).map_err(Error::unavailable)?;
        // It connects twice.
        let address = answered.recv_timeout(self.timeout * 2).map_err(|_| silent())?;
        match address.map_err(convert)? {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                self.nodes.index_of(&host, port).map_err(convert)
            }
            _ => Err(Error::unavailable("a Sentinel named no host and port")),
        }
    }

    fn client(&self, sentinel: &RedisNode) -> RedisResult<SentinelClientBuilder> {
        type Builder = SentinelClientBuilder;
        type Setter = fn(Builder, String) -> Builder;
        let (server, (name, user, password)) = (sentinel.connection_info()?, &self.service);
        let mut client = Builder::new([server.addr().clone()], name, SentinelServerType::Master)?;
        let login = server.redis_settings();
        let secrets: [(_, Setter); 4] = [
            (login.username(), Builder::set_client_to_redis_username),
            (login.password(), Builder::set_client_to_redis_password),
            (user.as_deref(), Builder::set_client_to_sentinel_username),
            (password.as_deref(), Builder::set_client_to_sentinel_password),
        ];
        for (secret, set) in secrets {
            if let Some(secret) = secret {
                client = set(client, secret.to_owned());
            }
        }
        if matches!(server.addr(), ConnectionAddr::TcpTls { .. }) {
            client = client.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        #[cfg(feature = "redis-tls")]
        if let Some(certificates) = &self.nodes.certificates {
            client = client.set_client_to_redis_certificates(certificates.clone());
        }
        Ok(client)
    }

    fn follow(&self, index: usize) {
        let mut primary = self.primary.lock();
        let Some(former) = primary.index.replace(index).filter(|&former| former != index) else {
            return;
        };
        let is_recent = |(made, _): &&(Instant, Request)| made.elapsed() < REPEATED_SPAN;
        let (mut packed, mut count) = (Vec::new(), 0);
        for (_, change) in primary.changes.iter().filter(is_recent) {
            commands::command(change).write_packed_command(&mut packed);
            count += 1;
        }
        drop(primary);
        self.nodes.get(former).set_in_use(false);
        let node = self.nodes.get(index);
        node.set_in_use(true);
        // If this fails too, the next primary gets them.
        let _ = node.pipeline(&packed, count, &Watch::default());
    }

    /// Remembers the changes in a batch that `server` has answered. `false` if it is no longer the
    /// primary, so that its answers do not count.
    pub fn answered(&self, server: usize, batch: &[&Request]) -> bool {
        let Primary { index, changes } = &mut *self.primary.lock();
        for request in batch {
            let op = match &request.op {
                // By then the value may be out of date.
                Op::Write { notice, .. } => Op::Invalidate { notice: Some(notice.clone()) },
                op @ (Op::Invalidate { .. }
                | Op::Log { .. }
                | Op::Advance { .. }
                | Op::Announce { .. }) => op.clone(),
                _ => continue,
            };
            changes.push_back((Instant::now(), Request::new(&request.name, op)));
        }
        let too_old = changes.partition_point(|(made, _)| made.elapsed() >= REPEATED_SPAN);
        changes.drain(..too_old.max(changes.len().saturating_sub(MOST_REPEATED)));
        *index == Some(server)
    }
}
