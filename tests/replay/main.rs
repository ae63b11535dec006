//! The `replay` example: its trace reader, and what it counts.

#[path = "../../examples/replay/run.rs"]
mod run;
#[path = "../../examples/replay/trace.rs"]
mod trace;

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use run::{Misses, Replay};
use trace::Columns::{Key, KeyAndSize};
use trace::{Columns, Trace};

fn read_first(bytes: &[u8], columns: Columns, limit: usize) -> Result<Trace, String> {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Trace::read(file.path(), columns, limit).map_err(|error| format!("{error:#}"))
}

fn read(text: &str, columns: Columns) -> Result<Trace, String> {
    read_first(text.as_bytes(), columns, usize::MAX)
}

fn misses(replay: &Replay, trace: &Trace) -> Misses {
    replay.run(&replay.cache().unwrap(), trace).unwrap()
}

#[test]
fn without_sizes_the_whole_line_is_the_key() {
    let trace = read("a 1\r\n\r\n a 2 \ra 1", Key).unwrap();
    assert_eq!(trace, Trace { keys: vec![0, 1, 0], sizes: vec![1; 3], distinct_keys: 2 });
}

#[test]
fn a_sized_trace_reads_the_same_however_it_was_saved() {
    let clean = Trace { keys: vec![0, 1, 0], sizes: vec![10, 0, 10], distinct_keys: 2 };
    for text in [
        "a 10\nb 0\na 10\n",
        "\u{feff}a\t10\r\n\r\nb\t0\r\na\t10",
        "a,10\rb,0\r,\ra,10,\r",
        "a;10\nb; 0\n  a ; 10  \n",
        "\"a\",\"10\"\nb, 0\na, 10\n",
        "a,1 10\na,2\t000\na,1\t010\n",
        "/x?a,b 10\n/x?a,c 0\n/x?a,b 10\n",
    ] {
        assert_eq!(read(text, KeyAndSize).as_ref(), Ok(&clean), "{text:?}");
    }
}

#[test]
fn a_size_that_cannot_be_read_names_its_line() {
    let bad = ["b", "b big", "b -1", "b 1.5", "b 1,024", "b,1,024", "b 1 024", "b 4294967296"];
    for line in bad.into_iter().chain(["b,1 024"]) {
        for end in ["\n", "\r\n", "\r"] {
            let error = read(&["a 1", "", line, "c 1"].join(end), KeyAndSize).unwrap_err();
            assert!(error.contains("line 3: "), "{error}");
        }
    }
    let error = read("key,size\na,1\n", KeyAndSize).unwrap_err();
    assert!(error.contains("line 1: the size \"size\"") && error.contains("header"), "{error}");
}

#[test]
fn empty_and_binary_files_are_refused() {
    assert!(read("\n\n", Key).unwrap_err().contains("no keys"));
    assert!(read("a\nb\0\n", Key).unwrap_err().contains("line 2 holds a NUL"));
}

#[test]
fn gzip_is_unpacked_up_to_the_limit_and_refused_when_cut_short() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(b"a 5\nb 6\nc 7\n").unwrap();
    let packed = encoder.finish().unwrap();
    assert_eq!(read_first(&packed, KeyAndSize, 2).unwrap().sizes, [5, 6]);
    let error = read_first(&packed[..packed.len() - 4], KeyAndSize, usize::MAX).unwrap_err();
    assert!(error.contains("gzip"), "{error}");
}

#[test]
fn threads_load_each_key_once_when_all_fit() {
    let keys: Vec<u64> = (0..5_000).map(|request| request % 300).collect();
    let trace = Trace { sizes: vec![1; keys.len()], keys, distinct_keys: 300 };
    let load_time = Some(Duration::from_micros(20));
    let replay = Replay { capacity: 300, threads: 4, columns: Key, load_time };
    assert_eq!(misses(&replay, &trace).count, 300);
}

#[test]
fn sizes_count_against_the_capacity() {
    let trace = read("small 10\nhuge 101\nsmall 10\nhuge 101\n", KeyAndSize).unwrap();
    for load_time in [None, Some(Duration::ZERO)] {
        let replay = Replay { capacity: 100, threads: 1, columns: KeyAndSize, load_time };
        assert_eq!(misses(&replay, &trace), Misses { count: 3, total_size: 212 });
    }
}
