//! The manual's examples that need a server, which `cargo test --doc` only compiles.

use std::process::Command;
use std::{env, fs};

use crate::servers::Backend;

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn the_examples_run() {
    let (redis, memcached) = (Backend::redis(), Backend::memcached());
    let rustdoc = include_str!("../../src/remote/lock.rs").lines();
    let rustdoc = rustdoc.filter_map(|line| line.trim_start().strip_prefix("/// "));
    let page = (include_str!("../../docs/fleet.md").lines().chain(rustdoc).collect::<Vec<_>>())
        .join("\n")
        .replace("no_run", "")
        .replace("\"redis://127.0.0.1\"", &format!("{:?}", redis.url))
        .replace("\"memcache://127.0.0.1\"", &format!("{:?}", memcached.url));
    let directory = tempfile::TempDir::new().unwrap();
    fs::write(directory.path().join("fleet.md"), page).unwrap();
    fs::create_dir(directory.path().join("users")).unwrap();
    fs::write(directory.path().join("users/7"), "Ada").unwrap();

    // `.ci/fleet` has built the library with this test's features.
    let dependencies = env::current_exe().unwrap().parent().unwrap().to_owned();
    let library = dependencies.with_file_name("libherdless.rlib");
    let output = Command::new("rustdoc")
        .args(["--test", "fleet.md", "--edition", "2024"])
        .arg(format!("--extern=herdless={}", library.display()))
        .arg(format!("-Ldependency={}", dependencies.display()))
        .current_dir(&directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let commands = redis.servers[0].cli(&["info", "commandstats"]);
    assert!(commands.contains("cmdstat_publish:"), "the first example invalidates: {output:?}");
}
