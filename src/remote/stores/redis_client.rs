//! Pooled connections to one Redis server or a cluster, with or without TLS.

use std::time::Duration;

use parking_lot::Mutex;
use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::{
    Cmd, ConnectionInfo, ConnectionLike, FromRedisValue, IntoConnectionInfo, RedisError,
    RedisResult,
};
use url::Url;

use crate::remote::{Error, ErrorKind};

type Connection = Box<dyn ConnectionLike + Send>;

pub(super) struct Client {
    /// The one server, or the cluster's seed nodes.
    nodes: Vec<redis::Client>,
    cluster: Option<ClusterClient>,
    timeout: Duration,
    /// At most one for each thread that makes requests.
    idle: Mutex<Vec<Connection>>,
}

impl Client {
    pub(super) fn open(url: &Url, timeout: Duration) -> Result<Self, Error> {
        let clustered = url.scheme().ends_with("+cluster");
        let tls = url.scheme().starts_with("rediss");
        let parameters: &[&str] = match (clustered, tls) {
            (false, false) => &[],
            (true, false) => &["node"],
            (false, true) => &["ca", "cert", "key"],
            (true, true) => &["node", "ca", "cert", "key"],
        };
        let tcp = TcpSettings::default().set_nodelay(true);
        let scheme = if tls { "rediss" } else { "redis" };
        let (user, password) = (url.username(), url.password().unwrap_or_default());
        let login =
            if password.is_empty() { user.to_owned() } else { format!("{user}:{password}") };
        let servers = super::nodes(url, 6379, parameters)?
            .into_iter()
            .map(|(host, port)| {
                let server = format!("{scheme}://{login}@{host}:{port}{}", url.path());
                Ok(server.into_connection_info()?.set_tcp_settings(tcp.clone()))
            })
            .collect::<RedisResult<Vec<ConnectionInfo>>>()
            .map_err(Error::config)?;

        // A few quick retries follow redirections. Outages are the circuit breaker's business.
        let cluster = ClusterClient::builder(servers.clone())
            .tcp_settings(tcp)
            .connection_timeout(timeout)
            .response_timeout(timeout)
            .retries(3)
            .min_retry_wait(5)
            .max_retry_wait(20);
        let open: &dyn Fn(ConnectionInfo) -> _ = &redis::Client::open;
        #[cfg(feature = "redis-tls")]
        let (cluster, open) = match tls.then(|| certificates(url)).transpose()? {
            Some(certificates) => (
                cluster.certs(certificates.clone()),
                &(move |server| redis::Client::build_with_tls(server, certificates.clone()))
                    as &dyn Fn(ConnectionInfo) -> _,
            ),
            None => (cluster, open),
        };
        let nodes = servers.into_iter().map(open).collect::<RedisResult<_>>();
        let cluster = clustered.then(|| cluster.build()).transpose();
        Ok(Self {
            nodes: nodes.map_err(Error::config)?,
            cluster: cluster.map_err(Error::config)?,
            timeout,
            idle: Mutex::default(),
        })
    }

    pub(super) fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let pooled = self.idle.lock().pop();
        if let Some(connection) = pooled {
            match self.query_on(connection, command) {
                // The server may have restarted, or closed a connection that sat idle.
                Err(error) if error.is_io_error() && !error.is_timeout() => {}
                result => return result.map_err(convert),
            }
        }
        let connection = self.connect().map_err(|error| Error::unavailable(describe(&error)))?;
        self.query_on(connection, command).map_err(convert)
    }

    /// A connection that fails is closed: a late answer may be on its way, or it may lead to a
    /// server that is no longer the primary.
    fn query_on<T: FromRedisValue>(
        &self,
        mut connection: Connection,
        command: &Cmd,
    ) -> RedisResult<T> {
        let answer = command.query(&mut *connection)?;
        self.idle.lock().push(connection);
        Ok(answer)
    }

    fn connect(&self) -> RedisResult<Connection> {
        let Some(cluster) = &self.cluster else {
            return Ok(Box::new(self.connect_to_any_node()?));
        };
        let connection = cluster.get_connection()?;
        connection.set_write_timeout(Some(self.timeout))?;
        Ok(Box::new(connection))
    }

    /// Any node will do for a subscription, since a cluster passes notices to all of them.
    pub(super) fn connect_to_any_node(&self) -> RedisResult<redis::Connection> {
        let connect = |node: &redis::Client| node.get_connection_with_timeout(self.timeout);
        let connection = self.nodes[1..]
            .iter()
            .fold(connect(&self.nodes[0]), |found, next| found.or_else(|_| connect(next)))?;
        connection.set_read_timeout(Some(self.timeout))?;
        connection.set_write_timeout(Some(self.timeout))?;
        Ok(connection)
    }
}

pub(super) fn convert(error: RedisError) -> Error {
    let refused = error.code().is_some() && !error.is_cluster_error();
    let kind = if refused { ErrorKind::Refused } else { ErrorKind::Unavailable };
    Error::new(kind, describe(&error))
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
