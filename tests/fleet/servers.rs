//! Real servers on loopback. Each test starts its own, and dropping one kills it.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::process::{self, Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use herdless::remote::{Fleet, FleetBuilder, Store, open_store};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::memory::Memory;
use crate::relay::Relay;
use crate::{PATIENCE, eventually};

/// A port below the ephemeral range that no other test of this run gets, so that it is still
/// free when its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    loop {
        let offset = process::id() % 40 * 500 + u32::from(TAKEN.fetch_add(1, Ordering::Relaxed));
        let port = 12_000 + (offset % 20_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

pub fn signal(child: &Child, signal: &str) {
    let sent = Command::new("kill").arg(signal).arg(child.id().to_string()).status();
    assert!(sent.unwrap().success());
}

pub struct Server {
    pub port: u16,
    command: Command,
    child: Option<Child>,
    /// The file in which the server says that it has its port, and the words it says so with.
    ready: (&'static str, &'static str),
    directory: TempDir,
}

impl Server {
    /// `{port}` in an argument stands for the server's port.
    pub fn redis(arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
        command.args(arguments.iter().map(|text| text.replace("{port}", &port.to_string())));
        Self::launch(command, port, ("log", "Ready to accept connections"))
    }

    pub fn memcached(arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = Command::new("memcached");
        command.args(["-l", "127.0.0.1", "-U", "0", "-t", "1", "-p", &port.to_string()]);
        // Needed under root, and ignored otherwise.
        command.args(["-u", "root"]).args(arguments).env("MEMCACHED_PORT_FILENAME", "ports");
        Self::launch(command, port, ("ports", "TCP"))
    }

    /// A Sentinel that watches `primary` under the name "main", and needs no other's vote.
    pub fn sentinel(primary: &Server, settings: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let watch = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
        let file = format!("bind 127.0.0.1\nport {port}\n{watch}\n{settings}\n");
        fs::write(directory.path().join("sentinel.conf"), file).unwrap();
        let mut command = Command::new("redis-server");
        command.args(["sentinel.conf", "--sentinel"]);
        let mut server = Self { port, command, child: None, ready: ("log", "+monitor"), directory };
        server.start();
        server
    }

    /// twemproxy in front of `servers`. The hash tag keeps a value with its lease.
    pub fn twemproxy(servers: &[Server]) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let servers: Vec<_> =
            servers.iter().map(|it| format!("   - 127.0.0.1:{}:1\n", it.port)).collect();
        let pool =
            format!("pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash_tag: \"{{}}\"\n");
        fs::write(
            directory.path().join("pool.yml"),
            format!("{pool}  servers:\n{}", servers.concat()),
        )
        .unwrap();
        let mut command = Command::new("nutcracker");
        command.args([
            "-c",
            "pool.yml",
            "-o",
            "log",
            "-a",
            "127.0.0.1",
            "-s",
            &free_port().to_string(),
        ]);
        let mut server =
            Self { port, command, child: None, ready: ("log", "started on pid"), directory };
        server.start();
        server
    }

    fn launch(command: Command, port: u16, ready: (&'static str, &'static str)) -> Self {
        let directory = TempDir::new().unwrap();
        let mut server = Self { port, command, child: None, ready, directory };
        server.start();
        server
    }

    pub fn start(&mut self) {
        let directory = self.directory.path();
        let _ = fs::remove_file(directory.join(self.ready.0));
        let log = File::create(directory.join("log")).unwrap();
        self.command.current_dir(directory).stdout(log.try_clone().unwrap()).stderr(log);
        let child = self.command.spawn().expect("the server must be installed: run .ci/fleet");
        let child = self.child.insert(child);
        let read = |file| fs::read_to_string(directory.join(file)).unwrap_or_default();
        eventually("the server is ready", || {
            assert!(child.try_wait().unwrap().is_none(), "the server quit: {}", read("log"));
            read(self.ready.0).contains(self.ready.1)
                && TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Redis comes back with its last snapshot.
    pub fn crash(&mut self) {
        self.kill();
        self.start();
    }

    pub fn signal(&self, name: &str) {
        signal(self.child.as_ref().unwrap(), name);
    }

    /// Runs one command through `redis-cli`.
    pub fn cli(&self, arguments: &[&str]) -> String {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).args(arguments);
        String::from_utf8_lossy(&cli.output().unwrap().stdout).into_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One of the set-ups that the shared tests run against.
pub struct Backend {
    pub url: String,
    pub servers: Vec<Server>,
    /// Whether invalidations reach other processes at once.
    pub has_notices: bool,
    /// One in front of each server, or none.
    pub relays: Vec<Relay>,
    memory: Option<Arc<Memory>>,
}

impl Backend {
    pub fn memory() -> Self {
        Self {
            url: String::new(),
            servers: vec![],
            has_notices: false,
            relays: vec![],
            memory: Some(Arc::default()),
        }
    }

    pub fn redis() -> Self {
        Self::of("redis", vec![Server::redis(&[])])
    }

    /// With the same limit on a value's size that memcached has.
    pub fn small_redis() -> Self {
        Self::of("redis", vec![Server::redis(&["--proto-max-bulk-len", "1mb"])])
    }

    pub fn memcached() -> Self {
        Self::of("memcache", vec![Server::memcached(&[])])
    }

    pub fn three_memcached() -> Self {
        Self::of("memcache", (0..3).map(|_| Server::memcached(&[])).collect())
    }

    /// The proxy is the last server, and the only one in the URL.
    pub fn twemproxy() -> Self {
        let mut servers = vec![Server::redis(&[]), Server::redis(&[])];
        servers.push(Server::twemproxy(&servers));
        let url = url_of("redis", [servers[2].port]);
        Self { url, has_notices: false, ..Self::of("redis", servers) }
    }

    pub fn cluster() -> Self {
        Self::cluster_of(3, &[])
    }

    /// Three primaries, and then nodes that have no slots.
    pub fn cluster_of(size: usize, arguments: &[&str]) -> Self {
        let slots = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        let buses: Vec<_> = (0..size).map(|_| free_port().to_string()).collect();
        let start = |bus: &String| {
            Server::redis(
                &[&["--cluster-enabled", "yes", "--cluster-port", bus], arguments].concat(),
            )
        };
        let nodes: Vec<_> = buses.iter().map(start).collect();
        for (index, (node, [first, last])) in nodes.iter().zip(slots).enumerate() {
            node.cli(&["cluster", "addslotsrange", first, last]);
            node.cli(&["cluster", "set-config-epoch", &(index + 1).to_string()]);
        }
        for (index, node) in nodes.iter().enumerate() {
            for (other, bus) in nodes.iter().zip(&buses).skip(index + 1) {
                node.cli(&["cluster", "meet", "127.0.0.1", &other.port.to_string(), bus]);
            }
        }
        eventually("the cluster has formed", || {
            nodes.iter().all(|node| node.cli(&["cluster", "info"]).contains("cluster_state:ok"))
        });
        Self::of("redis+cluster", nodes)
    }

    pub fn of(scheme: &str, servers: Vec<Server>) -> Self {
        let url = url_of(scheme, servers.iter().map(|server| server.port));
        Self {
            url,
            servers,
            has_notices: scheme.starts_with("redis"),
            relays: vec![],
            memory: None,
        }
    }

    /// The same servers, whose answers now take `delay` to arrive.
    pub fn delayed(mut self, delay: Duration) -> Self {
        self.relays = self.servers.iter().map(|server| Relay::start(server.port, delay)).collect();
        let scheme = self.url.split_once(':').unwrap().0.to_owned();
        self.url = url_of(&scheme, self.relays.iter().map(|relay| relay.port));
        if scheme.ends_with("cluster") {
            let ports: Vec<_> = self.relays.iter().map(|relay| relay.port.to_string()).collect();
            for (node, port) in self.servers.iter().zip(&ports) {
                node.cli(&["config", "set", "cluster-announce-port", port]);
            }
            eventually("the nodes name the relays", || {
                let mut slots = self.servers.iter().map(|node| node.cli(&["cluster", "slots"]));
                slots.all(|slots| ports.iter().all(|port| slots.lines().any(|line| line == port)))
            });
        }
        self
    }

    /// Loses what is stored under `name`, as eviction would.
    pub fn evict(&self, name: &str) {
        let alone = |server: &Server| open_store(&url_of("memcache", [server.port]), PATIENCE);
        let stores = match self.url.starts_with("memcache") {
            true => self.servers.iter().map(|server| alone(server).unwrap()).collect(),
            false => vec![self.store()],
        };
        stores.iter().for_each(|store| store.invalidate(name, "nobody", b"").unwrap());
    }

    /// Summed over all connections, though those of different ones overlap in time.
    pub fn round_trips(&self) -> usize {
        self.relays.iter().map(Relay::round_trips).sum()
    }

    pub fn connections(&self) -> usize {
        self.relays.iter().map(Relay::connections).sum()
    }

    /// A new client, with a timeout that a busy machine does not reach.
    pub fn store(&self) -> Arc<dyn Store> {
        match &self.memory {
            Some(memory) => memory.clone(),
            None => open_store(&self.url, Duration::from_secs(5)).unwrap(),
        }
    }

    /// A new fleet, as another process would have. Its lease outlasts any test's patience, so a
    /// test that gets another's lease has seen it released.
    pub fn fleet(&self) -> Fleet {
        self.fleet_with(|builder| builder)
    }

    pub fn fleet_with(&self, change: impl FnOnce(FleetBuilder) -> FleetBuilder) -> Fleet {
        let builder = Fleet::builder().timeout(Duration::from_secs(5)).lease(PATIENCE * 10);
        change(builder).with_store(self.store()).unwrap()
    }
}

/// As `docs/fleet-format.md` has it, in the namespace "test".
pub fn name_of(kind: &str, subject: &[u8]) -> String {
    let digest = Sha256::digest([b"\0\0\0\0\0\0\0\x04test", subject].concat());
    format!("herdless:test:{kind}:{{{digest:x}}}")
}

fn url_of(scheme: &str, ports: impl IntoIterator<Item = u16>) -> String {
    let mut nodes = ports.into_iter().map(|port| format!("127.0.0.1:{port}"));
    let first = nodes.next().unwrap();
    let others: Vec<_> = nodes.map(|node| format!("node={node}")).collect();
    format!("{scheme}://{first}?{}", others.join("&"))
}
