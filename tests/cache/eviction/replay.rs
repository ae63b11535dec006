//! The `replay` example: its trace reader, and what it counts.

#[path = "../../../examples/replay/run.rs"]
mod run;
#[path = "../../../examples/replay/trace.rs"]
mod trace;

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use run::{Misses, Replay};
use trace::Columns::{Key, KeyAndSize};
use trace::{Layout, Separator, Trace};

fn read_first(bytes: &[u8], layout: impl Into<Layout>, limit: usize) -> Result<Trace, String> {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Trace::read(file.path(), layout, limit).map_err(|error| format!("{error:#}"))
}

fn read(text: &str, layout: impl Into<Layout>) -> Result<Trace, String> {
    read_first(text.as_bytes(), layout, usize::MAX)
}

fn misses(replay: &Replay, trace: &Trace) -> Misses {
    replay.run(&replay.cache().unwrap(), trace).unwrap()
}

fn chosen(key: &str, size: Option<&str>) -> Layout {
    let size = size.map(|size| size.parse().unwrap());
    Layout { key: key.parse().unwrap(), size, has_others: true, separator: None }
}

const ACCESS_LOG: &str = r#"::1 - - [01/May/2025:10:00:01 +0000] "GET /a?x=1,2 HTTP/1.1" 200 10 "-" "Moz (X; \"Y\", Z)"
::2 - - [01/May/2025:10:00:02 +0000] "GET /b;c HTTP/1.1" 304 - "" "Moz (X; Y, Z)"
::3 - ann [01/May/2025:10:00:03 +0000] "GET /a?x=1,2 HTTP/1.1" 200 10 "-" "Moz (X; Y, Z)"
"#;

#[test]
fn a_line_with_one_column_is_the_key() {
    let clean = Ok(Trace { keys: vec![0, 1, 0], sizes: vec![1; 3], distinct_keys: 2 });
    assert_eq!(read("a\r\n\r\n a,b \ra", Key), clean);
    assert_eq!(read("Key\na\nb c\na\n", chosen("key", None)), clean);
    let whole_lines = Layout { separator: Some(Separator::None), ..Key.into() };
    assert_eq!(read("a 1\na 2\na 1", whole_lines), clean);
}

#[test]
fn several_columns_need_a_key() {
    for text in ["time,url\n1,/a\n", "1;/a\n2;/b\n", "1\t/a\n", "1 /a\n", ACCESS_LOG] {
        let error = read(text, Key).unwrap_err();
        assert!(error.contains("--key") && error.contains("2: "), "{error}");
    }
}

#[test]
fn columns_are_chosen_by_name_or_number_however_the_file_was_saved() {
    let clean = Ok(Trace { keys: vec![0, 1, 0], sizes: vec![10, 0, 10], distinct_keys: 2 });
    for text in [
        "time,URL,Bytes\n1 pm,/a,10\n2 pm,\"/a,b\",0\n3 pm,\"/a\",10\n",
        "\u{feff}Report\r\n;;\r\nbytes;url;cost\r\n10;/a;1,5\r\n0;/b;2,5\r\n10;/a;3,5\r\n",
        "time\turl\tbytes\n\t/a b\t10\n1\t/a\t0\ntime\turl\tbytes\n2\t/a b\t10\n",
        "time   url  bytes\n   1   /a      10\n   2   /b       0\n   3   /a      10\n",
    ] {
        assert_eq!(read(text, chosen("Url", Some("bytes"))), clean, "{text:?}");
    }
    assert_eq!(read("1 pm,/a,10\n2 pm,/b,0\n3 pm,/a,10.0", chosen("2", Some("3"))), clean);
    assert_eq!(read(ACCESS_LOG, chosen("6", Some("8"))), clean);
}

#[test]
fn a_column_that_cannot_be_read_is_named() {
    for (text, key, cause) in [
        (
            "time,url\n1,/a\n",
            "path",
            "no column is named \"path\"; line 1 has 1: \"time\", 2: \"url\"",
        ),
        ("url,URL\n/a,/b\n", "url", "several columns are named"),
        ("time,url\n", "url", "only a header"),
        ("1,/a\n2,/b\n", "3", "line 1: column 3 is empty or missing"),
        ("1,/a\n2,\n", "2", "line 2: column 2 is empty or missing"),
        ("1 pm,/a\n2 pm,/b,c\n3 pm,/a", "2", "line 2: it has more columns than 2"),
        ("1,/a\n2,\"/b\n3,/c\n", "2", "line 2: a quote is not closed"),
    ] {
        let error = read(text, chosen(key, None)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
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
        "a,1\t10\na,2\t000\na,1\t010\n",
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
    let replay = Replay { capacity: 300, threads: 4, has_sizes: false, load_time };
    assert_eq!(misses(&replay, &trace).count, 300);
}

#[test]
fn sizes_count_against_the_capacity() {
    let trace = read("small 10\nhuge 101\nsmall 10\nhuge 101\n", KeyAndSize).unwrap();
    for load_time in [None, Some(Duration::ZERO)] {
        let replay = Replay { capacity: 100, threads: 1, has_sizes: true, load_time };
        assert_eq!(misses(&replay, &trace), Misses { count: 3, total_size: 212 });
    }
}
