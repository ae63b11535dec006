//! Reads a trace: one request a line, in columns or not, gzipped or not.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, mem};

use ahash::AHashMap;
use anyhow::{Context, Result, anyhow, bail, ensure};
use csv_core::ReadFieldResult;
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
/// In order of preference, since a file that uses one often has the later ones in its fields.
const SEPARATORS: [u8; 4] = *b"\t;, ";
/// The separator is chosen by so many lines.
const SAMPLE_LINES: usize = 200;
/// A title may come before the header.
const LINES_FOR_HEADER: usize = 10;

/// What each line of a trace holds, if it has no header and nothing else.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Columns {
    Key,
    KeyAndSize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Column {
    /// From 1.
    Number(usize),
    Name(String),
}

impl FromStr for Column {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().parse::<i128>() {
            Ok(number @ 1..=1_000_000) => Ok(Self::Number(number as usize)),
            Ok(_) => Err("columns are numbered from 1"),
            Err(_) if text.trim().is_empty() => Err("give a column's name or number"),
            Err(_) => Ok(Self::Name(text.trim().to_owned())),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Separator {
    Byte(u8),
    /// The whole line is one column.
    None,
}

impl fmt::Display for Separator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Byte(b'\t') => "tab",
            Self::Byte(b';') => "semicolon",
            Self::Byte(b',') => "comma",
            Self::Byte(_) => "space",
            Self::None => "none",
        })
    }
}

impl FromStr for Separator {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = SEPARATORS.map(Self::Byte).into_iter().chain([Self::None]);
        all.find(|one| one.to_string() == text).ok_or("use comma, semicolon, tab, space or none")
    }
}

/// Where a line's key and size are.
#[derive(Clone, Debug)]
pub struct Layout {
    pub key: Column,
    pub size: Option<Column>,
    /// Whether a line may have further columns.
    pub has_others: bool,
    /// Found from the first lines, if it is not given.
    pub separator: Option<Separator>,
}

impl From<Columns> for Layout {
    fn from(columns: Columns) -> Self {
        let size = (columns == Columns::KeyAndSize).then_some(Column::Number(2));
        Self { key: Column::Number(1), size, has_others: false, separator: None }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// The key of each request. Keys are numbered from 0 in the order that they first appear.
    pub keys: Vec<u64>,
    /// The size of each request, or 1 if the trace has none.
    pub sizes: Vec<u32>,
    pub distinct_keys: usize,
}

/// A line that is not blank, with its number.
type Line = (u64, Vec<u8>);

impl Trace {
    /// Reads the first `limit` requests of a file.
    pub fn read(path: &Path, layout: impl Into<Layout>, limit: usize) -> Result<Self> {
        let read = || {
            let mut file = BufReader::new(File::open(path)?);
            if file.fill_buf()?.starts_with(GZIP_MAGIC) {
                let unpacked = BufReader::new(MultiGzDecoder::new(file));
                Self::parse(unpacked, layout.into(), limit).context("in its gzip data")
            } else {
                Self::parse(file, layout.into(), limit)
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(input: impl BufRead, layout: Layout, limit: usize) -> Result<Self> {
        let mut lines = lines(input);
        let sample = lines.by_ref().take(SAMPLE_LINES).collect::<Result<Vec<_>>>()?;
        ensure!(!sample.is_empty(), "it holds no keys; a trace has one request a line");
        let mut reader = RequestReader::fitting(&layout, &sample)?;
        let (mut trace, mut numbers) = (Self::default(), AHashMap::<Vec<u8>, u64>::new());
        for line in sample.into_iter().map(Ok).chain(lines) {
            let line = line?;
            let request = reader.read(&line).with_context(|| format!("line {}", line.0))?;
            let Some((key, size)) = request else { continue };
            let next = numbers.len() as u64;
            trace.keys.push(*numbers.entry(key).or_insert(next));
            trace.sizes.push(size);
            if trace.keys.len() == limit {
                break;
            }
        }
        ensure!(!trace.keys.is_empty(), "it holds no keys, only a header");
        Ok(Self { distinct_keys: numbers.len(), ..trace })
    }
}

fn lines(input: impl BufRead) -> impl Iterator<Item = Result<Line>> {
    let texts = input.split(b'\n').flat_map(|text| match text {
        Ok(text) => {
            let lines = text.strip_suffix(b"\r").unwrap_or(&text).split(|&byte| byte == b'\r');
            // On any line, because traces get concatenated.
            lines.map(|line| Ok(line.strip_prefix(UTF8_BOM).unwrap_or(line).to_vec())).collect()
        }
        Err(error) => vec![Err(error)],
    });
    // A spreadsheet saves an empty row as its separators.
    let is_blank = |text: &[u8]| text.iter().all(|byte| SEPARATORS.contains(byte));
    (1..).zip(texts).filter_map(move |(number, text)| match text {
        Err(error) => Some(Err(error.into())),
        // Any other bytes make a key, so binary data would replay and give a wrong answer.
        Ok(text) if text.contains(&0) => Some(Err(anyhow!(
            "line {number} holds a NUL byte: save UTF-16 as UTF-8, and unpack any archive but gzip"
        ))),
        Ok(text) => (!is_blank(&text)).then_some(Ok((number, text))),
    })
}

/// Takes the key and the size from each line.
struct RequestReader {
    splitter: Splitter,
    /// From 0.
    key: usize,
    size: Option<usize>,
    /// The header's line number and fields.
    header: Option<(u64, Vec<Vec<u8>>)>,
    /// A line with more columns than this has a separator inside a field.
    width: usize,
}

impl RequestReader {
    /// The reader with the first separator that makes sense of most lines. A few bad lines must
    /// be reported, and not tip the choice to a separator that hides them.
    fn fitting(layout: &Layout, sample: &[Line]) -> Result<Self> {
        let divides_most = |byte: &u8| {
            2 * sample.iter().filter(|line| is_divided_by(*byte, &line.1)).count() > sample.len()
        };
        let separators: Vec<_> = match layout.separator {
            Some(given) => vec![given],
            None => SEPARATORS.into_iter().filter(divides_most).map(Separator::Byte).collect(),
        };
        let fits = |separator: &&Separator| {
            Self::new(layout, **separator, sample).is_ok_and(|mut trial| {
                2 * sample.iter().filter(|line| trial.read(line).is_ok()).count() > sample.len()
            })
        };
        let separator = separators.iter().find(fits).or(separators.first());
        Self::new(layout, separator.copied().unwrap_or(Separator::None), sample)
    }

    fn new(layout: &Layout, separator: Separator, sample: &[Line]) -> Result<Self> {
        let mut splitter = Splitter::new(separator);
        let top = sample.iter().take(LINES_FOR_HEADER);
        let mut top: Vec<_> =
            top.map(|line| (line.0, splitter.split(&line.1).unwrap_or_default())).collect();
        let name = [Some(&layout.key), layout.size.as_ref()].into_iter().find_map(|it| match it {
            Some(Column::Name(name)) => Some(name),
            _ => None,
        });
        let header_at =
            name.and_then(|name| top.iter().position(|(_, it)| !named(name, it).is_empty()));
        let (first_number, first) = mem::take(&mut top[header_at.unwrap_or(0)]);
        let index = |column: &Column| match column {
            Column::Number(number) => Ok(number - 1),
            Column::Name(name) => match named(name, &first)[..] {
                [index] => Ok(index),
                [] => {
                    bail!("no column is named {name:?}; line {first_number} has {}", list(&first))
                }
                _ => bail!(
                    "several columns are named {name:?}, so give one's number: {}",
                    list(&first)
                ),
            },
        };
        let (key, size) = (index(&layout.key)?, layout.size.as_ref().map(index).transpose()?);
        ensure!(Some(key) != size, "the key and the size cannot both be column {}", key + 1);
        let width = match separator {
            _ if !layout.has_others => 1 + usize::from(size.is_some()),
            // A log's lines often end in free text.
            Separator::Byte(b' ') => usize::MAX,
            _ => first.len(),
        };
        let header = name.map(|_| (first_number, first));
        Ok(Self { splitter, key, size, header, width })
    }

    /// `None` for the header, and for what comes before it.
    fn read(&mut self, (number, text): &Line) -> Result<Option<(Vec<u8>, u32)>> {
        if self.header.as_ref().is_some_and(|header| *number < header.0) {
            return Ok(None);
        }
        let mut fields = self.splitter.split(text)?;
        if self.header.as_ref().is_some_and(|header| header.1 == fields) {
            return Ok(None);
        }
        if fields.iter().skip(self.width).any(|field| !field.is_empty()) {
            let advice = match (self.width, self.size, &self.header) {
                (1, None, None) => {
                    "choose one with --key, or use --separator none for the whole line"
                }
                (2, Some(1), None) => "choose two with --key and --size",
                _ => "put quotes around a field that holds the separator",
            };
            bail!("it has more columns than {}: {advice}. It has {}", self.width, list(&fields));
        }
        let field = |index: usize| {
            let field = fields.get(index).filter(|field| !field.is_empty());
            field.with_context(|| {
                format!("column {} is empty or missing: {}", index + 1, list(&fields))
            })
        };
        let key = field(self.key)?;
        // `key,1 024` would otherwise read as the key `key,1` with the size 24.
        ensure!(
            self.splitter.separator != Separator::Byte(b' ')
                || self.width != 2
                || !(ends_in_thousands(key) && field(1)?.len() == 3),
            "{} is ambiguous: write the size without spaces, or separate the columns by tabs",
            quoted(text)
        );
        let size = self.size.map_or(Ok(1), |index| parse_size(field(index)?))?;
        Ok(Some((fields.swap_remove(self.key), size)))
    }
}

fn ends_in_thousands(key: &[u8]) -> bool {
    let end = key.iter().rposition(|byte| b",;".contains(byte)).map(|at| &key[at + 1..]);
    end.is_some_and(|end| matches!(end.len(), 1..=3) && end.iter().all(u8::is_ascii_digit))
}

fn parse_size(field: &[u8]) -> Result<u32> {
    // An access log has a dash for a response with no body.
    let digits = String::from_utf8_lossy(if field == b"-" { b"0" } else { field });
    // A data frame writes whole numbers so, once their column has had a gap.
    digits.strip_suffix(".0").unwrap_or(&digits).parse().map_err(|_| {
        anyhow!(
            "the size {} is not a whole number from 0 to {}; if the line is a header, give --key \
             and --size the columns' names",
            quoted(field),
            u32::MAX
        )
    })
}

/// Whether `separator` stands between two fields, and not only inside quotes.
fn is_divided_by(separator: u8, line: &[u8]) -> bool {
    let line = if separator == b'\t' { line } else { line.trim_ascii() };
    line.split(|&byte| byte == b'"').step_by(2).any(|unquoted| unquoted.contains(&separator))
}

fn named(name: &str, header: &[Vec<u8>]) -> Vec<usize> {
    let is_it = |field| String::from_utf8_lossy(field).to_lowercase() == name.to_lowercase();
    (0..header.len()).filter(|&index| is_it(&header[index])).collect()
}

struct Splitter {
    separator: Separator,
    csv: Option<csv_core::Reader>,
    buffer: Vec<u8>,
}

impl Splitter {
    fn new(separator: Separator) -> Self {
        let csv = match separator {
            Separator::Byte(byte) => {
                // Web servers write a quote inside a field as \".
                let escape = (byte == b' ').then_some(b'\\');
                Some(csv_core::ReaderBuilder::new().delimiter(byte).escape(escape).build())
            }
            Separator::None => None,
        };
        Self { separator, csv, buffer: Vec::new() }
    }

    /// The line's fields, without the spaces around them.
    fn split(&mut self, line: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(csv) = &mut self.csv else { return Ok(vec![line.trim_ascii().to_vec()]) };
        let (line, mut fields) = ([line, b"\n"].concat(), Vec::new());
        let mut rest = &line[..];
        self.buffer.resize(line.len(), 0);
        csv.reset();
        loop {
            let (result, read, written) = csv.read_field(rest, &mut self.buffer);
            let ReadFieldResult::Field { record_end } = result else {
                bail!("a quote is not closed; each request must be on one line");
            };
            // Any run of spaces is one separator.
            if read > 1 || self.separator != Separator::Byte(b' ') {
                fields.push(self.buffer[..written].trim_ascii().to_vec());
            }
            if record_end {
                return Ok(fields);
            }
            rest = &rest[read..];
        }
    }
}

/// A line's columns with their numbers, for a message.
fn list(fields: &[Vec<u8>]) -> String {
    let numbered =
        (1..=40).zip(fields).map(|(number, field)| format!("{number}: {}", quoted(field)));
    numbered.collect::<Vec<_>>().join(", ")
}

/// The start of some input, for a message.
fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(80)]))
}
