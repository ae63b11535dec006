//! Pooled connections to one memcached server, each used for one pipeline at a time.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use memcache::exp::{self, MetaCommand, MetaCommandResult, MetaConnection};
use parking_lot::Mutex;

use crate::remote::Error;
use crate::remote::transport::Watch;

pub(super) type MetaAnswer = Result<MetaCommandResult, Error>;

/// The crate's own pipelines have one deadline for all answers and fail whole on one refusal. So
/// commands are written to the socket in one piece, and the answers are read one by one.
struct Connection {
    writer: TcpStream,
    reader: MetaConnection,
}

pub(super) struct Connections {
    pub address: String,
    timeout: Duration,
    idle: Mutex<Vec<Connection>>,
}

impl Connections {
    pub fn new(address: String, timeout: Duration) -> Self {
        Self { address, timeout, idle: Mutex::default() }
    }

    /// One round trip. The outer error means that the server did not answer.
    pub fn pipeline(
        &self,
        commands: &[MetaCommand],
        watch: &Watch,
    ) -> Result<Vec<MetaAnswer>, Error> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let mut payload = Vec::new();
        for command in commands {
            command.encode_into(&mut payload).map_err(Error::refused)?;
        }
        let pooled = self.idle.lock().pop();
        if let Some(connection) = pooled {
            match self.exchange(connection, &payload, commands.len()) {
                // The server may have restarted, or closed a connection that sat idle.
                Err(exp::Error::Io(error)) if !is_timeout(&error) => self.idle.lock().clear(),
                answers => return answers.map_err(Error::unavailable),
            }
        }
        let connection = watch.during(|| self.connect()).map_err(Error::unavailable)?;
        self.exchange(connection, &payload, commands.len()).map_err(Error::unavailable)
    }

    fn exchange(
        &self,
        mut connection: Connection,
        payload: &[u8],
        count: usize,
    ) -> exp::Result<Vec<MetaAnswer>> {
        connection.writer.set_write_timeout(Some(self.timeout))?;
        connection.writer.write_all(payload)?;
        let mut answers = Vec::with_capacity(count);
        while answers.len() < count {
            match connection.reader.receive().and_then(exp::parse_meta_result) {
                Ok(answer) => answers.push(Ok(answer)),
                // Too large, or out of memory. The server has skipped the value.
                Err(error @ exp::Error::Server(_)) => {
                    answers.push(Err(Error::refused(error).passing()));
                }
                // The server has lost its place, so later answers cannot be trusted.
                Err(error @ exp::Error::Rejected(_)) => {
                    answers.resize(count, Err(Error::refused(error)));
                    return Ok(answers);
                }
                Err(error) => return Err(error),
            }
        }
        self.idle.lock().push(connection);
        Ok(answers)
    }

    fn connect(&self) -> io::Result<Connection> {
        let mut stream = Err(io::Error::other("the host has no address"));
        for address in self.address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, self.timeout));
        }
        let writer = stream?;
        writer.set_nodelay(true)?;
        let mut reader = MetaConnection::from_stream(writer.try_clone()?);
        reader.set_io_timeout(Some(self.timeout));
        Ok(Connection { writer, reader })
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock)
}
