//! The outer layer of a snapshot: a signature, and then frames with checksums.
//!
//! docs/snapshot-format.md describes the bytes.

use std::fmt::Display;
use std::io::{self, ErrorKind, Read, Write};

/// As in PNG, its first and last bytes show up a transfer that took the file for text.
const SIGNATURE: &[u8; 12] = b"\x89herdless\r\n\x1a";
const VERSION: u32 = 1;

pub(super) fn invalid(cause: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.to_string())
}

pub(super) struct FrameWriter<W> {
    output: W,
    /// Of every length and payload so far, so that frames cannot be dropped or moved either.
    checksum: crc32fast::Hasher,
}

impl<W: Write> FrameWriter<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(SIGNATURE)?;
        output.write_all(&VERSION.to_le_bytes())?;
        Ok(Self { output, checksum: crc32fast::Hasher::new() })
    }

    pub fn write(&mut self, payload: &[u8]) -> io::Result<()> {
        self.write_checked(&(payload.len() as u64).to_le_bytes())?;
        self.write_checked(payload)
    }

    fn write_checked(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.output.write_all(bytes)?;
        self.output.write_all(&self.checksum.clone().finalize().to_le_bytes())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write(&[])?;
        self.output.flush()
    }
}

/// Reads nothing beyond the snapshot's end.
pub(super) struct FrameReader<R> {
    input: R,
    checksum: crc32fast::Hasher,
    buffer: Vec<u8>,
    offset: u64,
}

impl<R: Read> FrameReader<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let checksum = crc32fast::Hasher::new();
        let mut reader = Self { input, checksum, buffer: Vec::new(), offset: 0 };
        let whole = reader.fill(SIGNATURE.len() as u64 + 4);
        if reader.buffer.iter().zip(SIGNATURE).any(|(byte, expected)| byte != expected) {
            return Err(invalid("this is not a herdless snapshot"));
        }
        whole?;
        match u32::from_le_bytes(*reader.buffer.last_chunk().expect("it was filled")) {
            VERSION => Ok(reader),
            other => Err(invalid(format_args!(
                "the snapshot has format version {other}, and this herdless reads only {VERSION}"
            ))),
        }
    }

    /// The next payload. An empty one is the last.
    pub fn read(&mut self) -> io::Result<&[u8]> {
        let length = self.read_checked(8)?.try_into().expect("it was filled");
        self.read_checked(u64::from_le_bytes(length))
    }

    fn read_checked(&mut self, length: u64) -> io::Result<&[u8]> {
        let start = self.offset;
        self.fill(length.saturating_add(4))?;
        let (bytes, stored) = self.buffer.split_last_chunk().expect("it was filled");
        self.checksum.update(bytes);
        if self.checksum.clone().finalize() != u32::from_le_bytes(*stored) {
            return Err(invalid(format_args!(
                "the snapshot is damaged: bytes {start} to {} do not match their checksum",
                self.offset
            )));
        }
        Ok(bytes)
    }

    /// The buffer grows only as bytes arrive, whatever `length` claims.
    fn fill(&mut self, length: u64) -> io::Result<()> {
        self.buffer.clear();
        let read = self.input.by_ref().take(length).read_to_end(&mut self.buffer)? as u64;
        self.offset += read;
        if read < length {
            let cause = format!("the snapshot is cut short: it ends after {} bytes", self.offset);
            return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
        }
        Ok(())
    }
}
