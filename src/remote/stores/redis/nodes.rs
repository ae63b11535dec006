//! The Redis servers that a URL leads to, and pooled connections to each, with or without TLS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use redis::io::tcp::TcpSettings;
use redis::{Connection, ConnectionInfo, IntoConnectionInfo, RedisError, RedisResult, Value};
use url::Url;

use crate::remote::error::catch_panic;
use crate::remote::fleet::Credentials;
use crate::remote::transport::Watch;
use crate::remote::{Error, ErrorKind};

/// A read-only server may be a former primary whose name now leads elsewhere, and a connection may
/// outlive its token. Such connections are replaced, but no more often than this.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);

/// Refusals whose cause comes and goes.
const PASSING: [&str; 8] =
    ["OOM", "READONLY", "LOADING", "BUSY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "NOAUTH"];

/// The URL's own nodes first, and then those that a Cluster or a Sentinel has named. None is ever removed, so
/// an index stays valid.
pub(super) struct Nodes {
    /// The URL's part before the host, and after the port.
    url: (String, String),
    #[cfg(feature = "redis-tls")]
    pub certificates: Option<redis::TlsCertificates>,
    credentials: Option<Credentials>,
    timeout: Duration,
    all: RwLock<Vec<Arc<RedisNode>>>,
}

impl Nodes {
    /// `parameters` are those that the URL may have, besides the ones for TLS.
    pub fn open(
        url: &Url,
        parameters: &[&str],
        timeout: Duration,
        credentials: Option<Credentials>,
    ) -> Result<Self, Error> {
        let tls = url.scheme().starts_with("rediss");
        let parameters = [parameters, if tls { &["ca", "cert", "key"] } else { &[] }].concat();
        let port = if url.scheme().ends_with("+sentinel") { 26379 } else { 6379 };
        let seeds = crate::remote::stores::nodes(url, port, &parameters)?;
        let scheme = if tls { "rediss" } else { "redis" };
        let (user, password) = (url.username(), url.password().unwrap_or_default());
        let login =
            if password.is_empty() { user.to_owned() } else { format!("{user}:{password}") };
        let nodes = Self {
            url: (format!("{scheme}://{login}@"), url.path().to_owned()),
            #[cfg(feature = "redis-tls")]
            certificates: tls.then(|| certificates(url)).transpose()?,
            credentials,
            timeout,
            all: RwLock::default(),
        };
        for (host, port) in seeds {
            nodes.index_of(&host, port).map_err(Error::config)?;
        }
        Ok(nodes)
    }

    pub fn get(&self, index: usize) -> Arc<RedisNode> {
        self.all.read()[index].clone()
    }

    pub fn all(&self) -> Vec<Arc<RedisNode>> {
        self.all.read().clone()
    }

    /// Adds the node if it is new.
    pub fn index_of(&self, host: &str, port: u16) -> RedisResult<usize> {
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let address =
            if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let mut all = self.all.write();
        if let Some(index) = all.iter().position(|node| node.address == address) {
            return Ok(index);
        }
        let server = format!("{}{address}{}", self.url.0, self.url.1).into_connection_info()?;
        // twemproxy hangs up on `CLIENT SETINFO`.
        let settings = server.redis_settings().clone().set_skip_set_lib_name();
        let server = server.set_redis_settings(settings);
        let client =
            self.client(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?;
        let (host, timeout) = (host.to_owned(), self.timeout);
        let (credentials, idle) = (self.credentials.clone(), Mutex::new(Some(Vec::new())));
        all.push(Arc::new(RedisNode { host, address, client, credentials, timeout, idle }));
        Ok(all.len() - 1)
    }

    fn client(&self, server: redis::ConnectionInfo) -> RedisResult<redis::Client> {
        #[cfg(feature = "redis-tls")]
        if let Some(certificates) = &self.certificates {
            return redis::Client::build_with_tls(server, certificates.clone());
        }
        redis::Client::open(server)
    }
}

pub(super) struct RedisNode {
    pub host: String,
    pub address: String,
    client: redis::Client,
    credentials: Option<Credentials>,
    timeout: Duration,
    /// Each with the time at which it was made. `None` while it keeps none.
    idle: Mutex<Option<Vec<(Connection, Instant)>>>,
}

/// Why a pipeline got no answers.
pub(super) struct Unanswered {
    pub error: Error,
    /// Whether the server accepted a connection and then closed it.
    pub hung_up: bool,
}

impl From<Unanswered> for Error {
    fn from(unanswered: Unanswered) -> Self {
        unanswered.error
    }
}

impl RedisNode {
    /// Sends `count` packed commands in one round trip. A refusal is one command's own error.
    pub fn pipeline(
        &self,
        packed: &[u8],
        count: usize,
        watch: &Watch,
    ) -> Result<Vec<RedisResult<Value>>, Unanswered> {
        let unanswered = |error: RedisError, is_connected| Unanswered {
            hung_up: is_connected && !error.is_timeout(),
            error: Error::unavailable(describe(&error)),
        };
        let pooled = self.idle.lock().as_mut().and_then(Vec::pop);
        if let Some(pooled) = pooled {
            match self.exchange(pooled, packed, count) {
                // The server may have restarted, or closed a connection that sat idle.
                Err(error) if !error.is_timeout() => {}
                answers => return answers.map_err(|error| unanswered(error, true)),
            }
        }
        let connection =
            watch.during(|| self.connect()).map_err(|error| unanswered(error, false))?;
        self.exchange((connection, Instant::now()), packed, count)
            .map_err(|error| unanswered(error, true))
    }

    /// A connection that fails is closed, since a late answer may be on its way.
    fn exchange(
        &self,
        (mut connection, made): (Connection, Instant),
        packed: &[u8],
        count: usize,
    ) -> RedisResult<Vec<RedisResult<Value>>> {
        connection.send_packed_command(packed)?;
        let receive = |_| Ok(connection.recv_response()?.extract_error());
        let answers = (0..count).map(receive).collect::<RedisResult<Vec<_>>>()?;
        let is_outworn = |error| is_read_only(error) || has_code(error, "NOAUTH");
        let mut errors = answers.iter().filter_map(|answer| answer.as_ref().err());
        if (made.elapsed() < RECONNECT_INTERVAL || !errors.any(is_outworn))
            && let Some(idle) = &mut *self.idle.lock()
        {
            idle.push((connection, made));
        }
        Ok(answers)
    }

    /// A node that is not in use may have left its cluster, so it keeps no connections open.
    pub fn set_in_use(&self, is_in_use: bool) {
        let mut idle = self.idle.lock();
        *idle = is_in_use.then(|| idle.take().unwrap_or_default());
    }

    pub fn database(&self) -> i64 {
        self.client.get_connection_info().redis_settings().db()
    }

    /// With the credentials that hold now.
    pub fn connection_info(&self) -> RedisResult<ConnectionInfo> {
        let server = self.client.get_connection_info().clone();
        let Some(Credentials(supply)) = &self.credentials else { return Ok(server) };
        let (user, password) = catch_panic(ErrorKind::Unavailable, "their source", &**supply)
            .map_err(|cause| (redis::ErrorKind::Client, "no credentials", cause.to_string()))?;
        let login = server.redis_settings().clone().set_password(password);
        Ok(server.set_redis_settings(if user.is_empty() {
            login
        } else {
            login.set_username(user)
        }))
    }

    pub fn connect(&self) -> RedisResult<Connection> {
        let client = redis::Client::open(self.connection_info()?)?;
        let connection = client.get_connection_with_timeout(self.timeout)?;
        connection.set_read_timeout(Some(self.timeout))?;
        connection.set_write_timeout(Some(self.timeout))?;
        Ok(connection)
    }

    pub fn query(&self, command: &redis::Cmd, watch: &Watch) -> Result<Value, Error> {
        self.pipeline(&command.get_packed_command(), 1, watch)?.remove(0).map_err(convert)
    }
}

/// Redis 6 wraps the error of a command in a script.
fn has_code(error: &RedisError, code: &str) -> bool {
    error.code() == Some(code) || error.detail().is_some_and(|detail| detail.contains(code))
}

pub(super) fn is_read_only(error: &RedisError) -> bool {
    has_code(error, "READONLY")
}

pub(super) fn convert(error: RedisError) -> Error {
    if error.code().is_none() || error.is_cluster_error() {
        return Error::unavailable(describe(&error));
    }
    let refusal = Error::refused(describe(&error));
    if PASSING.iter().any(|code| has_code(&error, code)) { refusal.passing() } else { refusal }
}

/// Redis echoes the arguments of a command that it does not know, and `AUTH` can be one.
fn describe(error: &RedisError) -> String {
    let message = error.to_string();
    message.split(", with args beginning with").next().unwrap_or_default().to_owned()
}

/// Reads the PEM files that the URL names. With no `ca`, the system's roots are trusted.
#[cfg(feature = "redis-tls")]
fn certificates(url: &Url) -> Result<redis::TlsCertificates, Error> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    // rustls panics if a program links two providers and chooses neither. One that has chosen
    // keeps its choice.
    #[allow(deprecated, reason = "the provider with post-quantum key exchange is a long C build")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let read = |parameter: &str| {
        let path = url.query_pairs().find(|(name, _)| name == parameter);
        path.map(|(_, path)| std::fs::read(&*path))
            .transpose()
            .map_err(|cause| Error::config(format!("the `{parameter}` file: {cause}")))
    };
    let client_tls = match (read("cert")?, read("key")?) {
        (Some(client_cert), Some(client_key)) => {
            Some(redis::ClientTlsConfig { client_cert, client_key })
        }
        (None, None) => None,
        _ => return Err(Error::config("`cert` and `key` must be given together")),
    };
    let root_cert = read("ca")?;
    if root_cert.as_ref().is_some_and(|pem| CertificateDer::from_pem_slice(pem).is_err()) {
        return Err(Error::config("the `ca` file holds no PEM certificate"));
    }
    Ok(redis::TlsCertificates { client_tls, root_cert })
}
