//! Reads a trace: one request a line, gzipped or not.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use ahash::AHashMap;
use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// What each line holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Columns {
    /// The whole line is the key.
    Key,
    KeyAndSize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// The key of each request. Keys are numbered from 0 in the order that they first appear.
    pub keys: Vec<u64>,
    /// The size of each request, or 1 if the trace has none.
    pub sizes: Vec<u32>,
    pub distinct_keys: usize,
}

impl Trace {
    /// Reads the first `limit` requests of a file.
    pub fn read(path: &Path, columns: Columns, limit: usize) -> Result<Self> {
        let read = || {
            let mut file = BufReader::new(File::open(path)?);
            if file.fill_buf()?.starts_with(GZIP_MAGIC) {
                let unpacked = BufReader::new(MultiGzDecoder::new(file));
                Self::parse(unpacked, columns, limit).context("in its gzip data")
            } else {
                Self::parse(file, columns, limit)
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(input: impl BufRead, columns: Columns, limit: usize) -> Result<Self> {
        let mut numbers = AHashMap::<Vec<u8>, u64>::new();
        let mut trace = Self::default();
        let mut line_number = 0u64;
        'file: for text in input.split(b'\n') {
            let text = text?;
            for line in text.strip_suffix(b"\r").unwrap_or(&text).split(|&byte| byte == b'\r') {
                line_number += 1;
                // Any other bytes make a key, so binary data would replay and give a wrong answer.
                ensure!(
                    !line.contains(&0),
                    "line {line_number} holds a NUL byte: save UTF-16 as UTF-8, and unpack any \
                     archive but gzip"
                );
                // On any line, because traces get concatenated.
                let line = line.strip_prefix(UTF8_BOM).unwrap_or(line).trim_ascii();
                let (key, size) = match columns {
                    _ if line.is_empty() => continue,
                    Columns::Key => (line, 1),
                    // A spreadsheet saves an empty row as its separators.
                    Columns::KeyAndSize if line.iter().all(is_separator) => continue,
                    Columns::KeyAndSize => {
                        key_and_size(line).with_context(|| format!("line {line_number}"))?
                    }
                };
                let next = numbers.len() as u64;
                trace.keys.push(*numbers.entry(key.to_vec()).or_insert(next));
                trace.sizes.push(size);
                if trace.keys.len() == limit {
                    break 'file;
                }
            }
        }
        ensure!(!trace.keys.is_empty(), "it holds no keys; a trace has one key a line");
        Ok(Self { distinct_keys: numbers.len(), ..trace })
    }
}

fn is_separator(byte: &u8) -> bool {
    matches!(byte, b',' | b';')
}

/// Takes exactly two fields, so that a third column or a size like `1,024` is never misread.
fn key_and_size(line: &[u8]) -> Result<(&[u8], u32)> {
    let mut fields: Vec<&[u8]> = line.split(u8::is_ascii_whitespace).collect();
    if fields.len() == 1 {
        fields = line.split(is_separator).collect();
    }
    fields.retain(|field| !field.iter().all(is_separator));
    let [key, size] = fields[..] else {
        bail!(
            "expected a key and a size, separated by a space, tab, comma or semicolon, but found {}",
            quoted(line)
        );
    };
    // `key,1 024` would otherwise read as the key `key,1` with the size 24.
    let key_end = key.iter().rposition(is_separator).map_or(&[][..], |at| &key[at + 1..]);
    let ends_in_thousands =
        matches!(key_end.len(), 1..=3) && key_end.iter().all(u8::is_ascii_digit);
    ensure!(
        !ends_in_thousands || size.len() != 3 || line.contains(&b'\t'),
        "{} is ambiguous: write the size without spaces, or put a tab before it",
        quoted(line)
    );
    let key = key.strip_suffix(b",").or(key.strip_suffix(b";")).unwrap_or(key);
    let digits = String::from_utf8_lossy(unquoted(size));
    let Ok(size) = digits.parse() else {
        bail!(
            "the size {} is not a whole number from 0 to {}; if the line is a header, remove it",
            quoted(size),
            u32::MAX
        );
    };
    Ok((unquoted(key), size))
}

fn unquoted(field: &[u8]) -> &[u8] {
    field.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(field)
}

/// The start of some input, for a message.
fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(80)]))
}
