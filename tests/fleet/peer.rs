//! A replica in a process of its own: this test program, started again and steered by lines.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};
use std::{env, panic, thread};

use herdless::remote::Fleet;

use crate::PATIENCE;
use crate::released::peer::serve;
use crate::replica::{KEY, join};
use crate::servers::{Backend, signal};

const URL: &str = "HERDLESS_PEER_URL";
const LEASE: &str = "HERDLESS_PEER_LEASE_SECONDS";
/// The arguments of a peer that runs the program which the releases run.
const ARGUMENTS: &str = "HERDLESS_PEER_ARGUMENTS";
/// Tells the peer's words from the test harness's.
const MARK: &str = "peer says ";

/// In a peer, obeys until the input ends, and exits.
pub fn serve_if_asked() {
    if let Ok(arguments) = env::var(ARGUMENTS) {
        serve(&arguments.split(' ').collect::<Vec<_>>()).unwrap();
    }
    let Ok(url) = env::var(URL) else { return };
    let lease = Duration::from_secs(env::var(LEASE).unwrap().parse().unwrap());
    let fleet = Fleet::builder().timeout(Duration::from_secs(5)).lease(lease).open(&url).unwrap();
    let cache = join(&fleet, |cache| cache);
    let hear = || stdin().lines().next().unwrap_or_else(|| process::exit(0)).unwrap();
    let load = || {
        println!("{MARK}loading");
        match &*hear() {
            "fail" => Err("failed"),
            "panic" => panic::resume_unwind(Box::new("unlike `panic!`, this prints nothing")),
            "huge" => Ok("huge ".repeat(500_000)),
            value => Ok(value.to_owned()),
        }
    };
    loop {
        let value = match &*hear() {
            "get" => cache.get(KEY),
            _ => panic::catch_unwind(|| cache.get_or_load(KEY, load).ok()).ok().flatten(),
        };
        println!("{MARK}{:.4}", value.as_deref().unwrap_or("none"));
    }
}

fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]);
    command
}

pub struct Peer {
    child: Child,
    said: Receiver<String>,
}

impl Peer {
    /// A peer that holds the shared lease on `KEY`, and whose loader waits to be told its result.
    pub fn loading(backend: &Backend, lease: Duration) -> Self {
        let mut peer = Self::start(
            this_test().envs([(URL, backend.url.clone()), (LEASE, lease.as_secs().to_string())]),
        );
        assert_eq!(peer.tell("load"), "loading");
        peer
    }

    /// A peer that takes the commands of `released/peer.rs`, and whose wall clock is `seconds` ahead.
    pub fn skewed(backend: &Backend, seconds: i32, settings: &str) -> Self {
        // The loader fills in the folder for this machine's architecture.
        let library = "/usr/$LIB/faketime/libfaketimeMT.so.1";
        let mut peer = Self::start(
            this_test()
                .env(ARGUMENTS, format!("{} {settings}", backend.url).trim())
                .envs([("LD_PRELOAD", library), ("FAKETIME", &format!("{seconds:+}"))])
                .envs([
                    ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
                    ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
                ]),
        );
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let (before, theirs) = (now(), peer.tell("time").parse::<f64>().unwrap());
        assert!((before..now()).contains(&(theirs - f64::from(seconds))), "faketime is missing");
        peer
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (say, said)) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || {
            let words = lines.filter_map(|line| Some(line.unwrap().split_once(MARK)?.1.to_owned()));
            words.for_each(|words| _ = say.send(words));
        });
        Self { child, said }
    }

    /// Sends a command or a loader's result, and returns the reply.
    pub fn tell(&mut self, line: &str) -> String {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        self.said.recv_timeout(PATIENCE).unwrap()
    }

    pub fn signal(&self, name: &str) {
        signal(&self.child, name);
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
