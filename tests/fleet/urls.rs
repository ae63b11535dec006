//! URLs, passwords, TLS and other server settings.

use std::time::Duration;

use herdless::remote::{Error, ErrorKind, Fleet};

use crate::eventually;
use crate::replica::{KEY, join, offer};
use crate::servers::{Backend, Server};

const SECOND: Duration = Duration::from_secs(1);

fn try_server(url: &str) -> Result<(), Error> {
    let fleet = Fleet::builder().timeout(SECOND * 5).open(url)?;
    assert!(!format!("{fleet:?}").contains("s3cret"));
    assert!(fleet.lock("probe", SECOND * 60, Duration::ZERO)?.unwrap().release()?);
    Ok(())
}

#[test]
fn a_bad_url_names_its_fault_and_never_its_password() {
    for (url, cause) in [
        ("", "relative URL"),
        ("s3cret:6379", "must start with"),
        ("http://:s3cret@127.0.0.1", "must start with"),
        ("redis://:s3cret@127.0.0.1:99999", "port"),
        ("redis://:s3cret@127.0.0.1/first", "database"),
        ("redis://user:1/s3cret@127.0.0.1", "database"),
        ("redis://user:1#s3cret@127.0.0.1", "%23"),
        ("redis://user:1?s3cret@127.0.0.1", "parameters"),
        ("redis:s3cret", "no host"),
        ("redis://127.0.0.1?node=127.0.0.1:1", "parameters"),
        ("redis+cluster://:s3cret@127.0.0.1?node=127.0.0.1:x", "host:port"),
        ("redis+sentinel://:s3cret@127.0.0.1?sentinel_password=s3cret", "primary=NAME"),
        ("memcache://user:s3cret@127.0.0.1", "authentication"),
        ("memcache://127.0.0.1,127.0.0.1", "node="),
        #[cfg(not(feature = "redis-tls"))]
        ("rediss://:s3cret@127.0.0.1", "redis-tls"),
        #[cfg(feature = "redis-tls")]
        ("rediss://:s3cret@127.0.0.1?ca=no-such-file", "`ca` file"),
        #[cfg(feature = "redis-tls")]
        ("rediss://:s3cret@127.0.0.1?ca=Cargo.toml", "no PEM certificate"),
    ] {
        let error = Fleet::open(url).expect_err(url);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(cause), "{url}: {error}");
        assert!(!format!("{error} {error:?}").contains("s3cret"), "{url}: {error}");
    }
}

#[test]
fn a_bad_setting_names_itself_and_its_range() {
    for (builder, cause) in [
        (Fleet::builder().timeout(Duration::ZERO), "timeout must be from 1ms"),
        (Fleet::builder().lease(Duration::MAX), "lease must be from 10ms"),
        (Fleet::builder().threads(0), "threads must be from 1 to 1024"),
    ] {
        let error = builder.with_store(Backend::memory().store()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn redis_takes_an_escaped_password_and_a_database() {
    let server = Server::redis(&["--requirepass", "s3cret/#@"]);
    try_server(&format!("redis://:s3cret%2F%23%40@127.0.0.1:{}/3", server.port)).unwrap();
    let error = try_server(&format!("redis://:s3cret@127.0.0.1:{}", server.port)).unwrap_err();
    assert!(error.to_string().contains("WRONGPASS"), "{error}");
    assert!(!format!("{error:?}").contains("s3cret"));
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn each_connection_gets_fresh_credentials() {
    let (backend, file) = (Backend::redis(), tempfile::NamedTempFile::new().unwrap());
    let (server, path) = (&backend.servers[0], file.path().to_owned());
    let rotate = |password: &str| {
        std::fs::write(file.path(), password).unwrap();
        let password = format!(">{password}");
        server.cli(&["acl", "setuser", "app", "reset", "on", &password, "~*", "&*", "+@all"]);
        server.cli(&["client", "kill", "user", "app"]);
    };
    let supply = move || std::fs::read_to_string(&path).map(|password| ("app".into(), password));
    let builder = Fleet::builder().timeout(SECOND * 5).credentials(supply);
    assert!(builder.clone().open("memcache://127.0.0.1").is_err());
    assert!(builder.clone().with_store(backend.store()).is_err());
    let fleet = builder.open(&backend.url).unwrap();
    rotate("first");
    let [here, there] = [(); 2].map(|()| join(&fleet, |cache| cache));
    for password in ["s3cret", "s3cret too"] {
        rotate(password);
        assert_eq!([offer(&here, password), offer(&there, "mine")], [password; 2]);
        eventually("a notice arrives", || {
            here.invalidate_everywhere(KEY).is_ok() && there.is_empty()
        });
        assert!(server.cli(&["client", "list"]).contains("user=app"));
    }
    std::fs::remove_file(file.path()).unwrap();
    server.cli(&["client", "kill", "user", "app"]);
    let error = here.invalidate_everywhere(KEY).unwrap_err().to_string();
    assert!(
        error.contains("no credentials") && !format!("{fleet:?}").contains("s3cret"),
        "{error}"
    );
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_password_that_the_server_echoes_stays_out_of_the_error() {
    let server = Server::redis(&["--rename-command", "AUTH", ""]);
    for scheme in ["redis", "redis+cluster"] {
        let url = format!("{scheme}://:s3cret@127.0.0.1:{}", server.port);
        let error = format!("{:?}", try_server(&url).unwrap_err());
        assert!(error.contains("unknown command") && !error.contains("s3cret"), "{error}");
    }
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn memcached_without_cas_is_refused() {
    let error = try_server(&Backend::of("memcache", vec![Server::memcached(&["-C"])]).url);
    assert!(error.unwrap_err().to_string().contains("CAS disabled"));
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn several_memcached_servers_split_the_keys_whatever_their_order() {
    let backend = Backend::of("memcache", vec![Server::memcached(&[]), Server::memcached(&[])]);
    let [first, second] = [0, 1].map(|index| format!("127.0.0.1:{}", backend.servers[index].port));
    let fleet = backend.fleet();
    let take = |fleet: &Fleet| -> Vec<_> {
        let take = |name: u32| fleet.lock(&name.to_string(), SECOND * 60, Duration::ZERO).unwrap();
        (0..40).filter_map(take).collect()
    };
    let held = take(&fleet);
    assert_eq!(held.len(), 40);
    assert!(take(&Fleet::open(&format!("memcache://{second}?node={first}")).unwrap()).is_empty());
    let free_on_first = take(&Fleet::open(&format!("memcache://{first}")).unwrap()).len();
    assert!((1..40).contains(&free_on_first));
}

#[cfg(feature = "redis-tls")]
#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn tls_checks_the_server_and_presents_a_client_certificate() {
    let directory = tempfile::TempDir::new().unwrap();
    let [cert, key, stranger, strangers_key] = ["cert", "key", "stranger", "strangers-key"]
        .map(|name| directory.path().join(name).display().to_string());
    for (cert, key) in [(&cert, &key), (&stranger, &strangers_key)] {
        let made = std::process::Command::new("openssl")
            .args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '))
            .args(["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"])
            .args(["-addext", "basicConstraints=critical,CA:FALSE", "-out", cert, "-keyout", key])
            .output();
        assert!(made.unwrap().status.success());
    }
    let tls = ["--port", "0", "--tls-port", "{port}", "--tls-ca-cert-file", &cert];
    let tls = [&tls[..], &["--tls-cert-file", &cert, "--tls-key-file", &key]].concat();
    let server = Server::redis(&tls);
    let url = |ca: &str| format!("rediss://127.0.0.1:{}?ca={ca}", server.port);
    try_server(&format!("{}&cert={cert}&key={key}", url(&cert))).unwrap();
    try_server(&url(&cert)).expect_err("the server asks for a certificate");
    let error = try_server(&format!("{}&cert={cert}&key={key}", url(&stranger))).unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");

    let bus = crate::servers::free_port().to_string();
    let clustered = ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", &bus];
    let node = Server::redis(&[&tls[..], &clustered].concat());
    let cli = ["--tls", "--cacert", &cert, "--cert", &cert, "--key", &key, "cluster"];
    node.cli(&[&cli[..], &["addslotsrange", "0", "16383"]].concat());
    eventually("the cluster has formed", || {
        node.cli(&[&cli[..], &["info"]].concat()).contains("cluster_state:ok")
    });
    let url = format!("rediss+cluster://127.0.0.1:{}?ca={cert}&cert={cert}&key={key}", node.port);
    try_server(&url).unwrap();
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn the_documented_access_rules_are_enough() {
    let mut spans = include_str!("../../docs/fleet.md").split('`');
    let rules = spans.find(|span| span.starts_with("~herdless:")).unwrap();
    let mut backend = Backend::cluster();
    let user = format!("acl setuser app on >s3cret {rules} +cluster|slots");
    for server in &backend.servers {
        assert_eq!(server.cli(&user.split(' ').collect::<Vec<_>>()), "OK\n");
    }
    backend.url = backend.url.replace("://", "://app:s3cret@");
    let fleet = backend.fleet();
    let [here, there] = [(); 2].map(|()| join(&fleet, |cache| cache));
    assert_eq!([offer(&here, "v"), offer(&there, "mine")], ["v"; 2]);
    here.invalidate_everywhere(KEY).unwrap();
    eventually("the notice has arrived", || there.is_empty());
    assert!(fleet.lock("job", SECOND * 60, Duration::ZERO).unwrap().unwrap().renew().unwrap());
    assert!(fleet.last_error().is_none(), "{:?}", fleet.last_error());
}
