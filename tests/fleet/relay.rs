//! A loopback relay in front of a server. It delays answers, counts, can hold a request up, and can
//! cut the line.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub struct Relay {
    pub port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    clients: Mutex<Vec<TcpStream>>,
    round_trips: AtomicUsize,
    trap: Mutex<Option<Trap>>,
    is_cut: AtomicBool,
    is_dropped: AtomicBool,
}

struct Trap {
    text: Vec<u8>,
    release: mpsc::Receiver<()>,
    _delivery: mpsc::Sender<()>,
}

/// A request that is held up, with all that follows it on its connection.
pub struct HeldUp {
    release: mpsc::Sender<()>,
    delivery: mpsc::Receiver<()>,
}

impl HeldUp {
    /// Returns once it has been passed on. The relay must be [disarmed](Relay::disarm).
    pub fn deliver(self) {
        drop(self.release);
        let _ = self.delivery.recv();
    }
}

impl Relay {
    /// Holds up the next request that has `text` in it.
    pub fn hold_up(&self, text: &str) -> HeldUp {
        let ((release, released), (delivered, delivery)) = (mpsc::channel(), mpsc::channel());
        let trap = Trap { text: text.into(), release: released, _delivery: delivered };
        *self.state.trap.lock().unwrap() = Some(trap);
        HeldUp { release, delivery }
    }

    /// Says whether a request was caught.
    pub fn disarm(&self) -> bool {
        self.state.trap.lock().unwrap().take().is_none()
    }

    pub fn start(server_port: u16, delay: Duration) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", 0)).unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = relay.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !state.is_dropped.load(SeqCst)) {
                let _ = client.and_then(|client| connect(client, server_port, delay, &state));
            }
        });
        relay
    }

    /// How often a client sent something, on a new connection or after an answer.
    pub fn round_trips(&self) -> usize {
        self.state.round_trips.load(SeqCst)
    }

    pub fn connections(&self) -> usize {
        self.state.clients.lock().unwrap().len()
    }

    /// Closes every connection, and each new one until [`mend`](Self::mend).
    pub fn cut(&self) {
        let clients = self.state.clients.lock().unwrap();
        self.state.is_cut.store(true, SeqCst);
        clients.iter().for_each(|client| _ = client.shutdown(Shutdown::Both));
    }

    pub fn mend(&self) {
        self.state.is_cut.store(false, SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.state.is_dropped.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn connect(client: TcpStream, port: u16, delay: Duration, state: &Arc<State>) -> io::Result<()> {
    let mut clients = state.clients.lock().unwrap();
    if state.is_cut.load(SeqCst) {
        return Ok(());
    }
    let server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    clients.push(client.try_clone()?);
    let (mut to_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    let (state, was_answered) = (state.clone(), Arc::new(AtomicBool::new(true)));
    let (is_answered, (hold, held)) = (was_answered.clone(), mpsc::channel());

    thread::spawn(move || {
        read_all(client, |bytes| {
            state.round_trips.fetch_add(was_answered.swap(false, SeqCst).into(), SeqCst);
            let has_text =
                |trap: &mut Trap| bytes.windows(trap.text.len()).any(|it| it == trap.text);
            let trap = state.trap.lock().unwrap().take_if(has_text);
            trap.iter().for_each(|trap| _ = trap.release.recv());
            to_server.write_all(bytes).is_ok()
        });
        to_server.shutdown(Shutdown::Write)
    });
    thread::spawn(move || {
        read_all(server, |bytes| hold.send((Instant::now() + delay, bytes.to_vec())).is_ok())
    });
    thread::spawn(move || {
        for (due, bytes) in held {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            is_answered.store(true, SeqCst);
            to_client.write_all(&bytes)?;
        }
        to_client.shutdown(Shutdown::Both)
    });
    Ok(())
}

fn read_all(mut from: TcpStream, mut pass_on: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 1 << 20];
    while from.read(&mut buffer).is_ok_and(|length| length > 0 && pass_on(&buffer[..length])) {}
}
