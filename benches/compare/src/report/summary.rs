//! Tables drawn from several parts: the README's headline, and the cases that herdless loses.

use crate::common::figures::{markdown, number};
use crate::common::paired::BASELINE;
use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::parts::memory::peak_row;
use crate::parts::replay::{self, ALL_TRACES, LOADS};
use crate::roster::{HERDLESS, MOKA, QUICK_CACHE, is_bounded, is_peer};
use crate::table::{Results, Row};

/// A cache's figure. In a row of ratios, quick_cache's is 1.
fn value(row: &Row, cache: &str) -> Option<f64> {
    let is_baseline = cache == QUICK_CACHE && row.contains_key(BASELINE);
    if is_baseline { Some(1.0) } else { row.get(cache).copied() }
}

/// Empty if none of its parts has been measured.
pub fn headline(results: &Results) -> String {
    type Format = fn(f64) -> String;
    let times: Format = |ratio| format!("{ratio:.2}×");
    let percent: Format = |percent| format!("{percent:.1}%");
    let micros: Format = |nanos| format!("{} µs", number(nanos / 1e3));
    let millis: Format = |nanos| format!("{} ms", number(nanos / 1e6));
    let whole: Format = |value| format!("{value:.0}");
    let pair = |title: &str| vec![format!("{title}, 1 thread"), format!("{title}, 2 threads")];
    let one = |row: &str| vec![row.to_owned()];
    let replays = [0, 2].map(|micros| replay::row(ALL_TRACES, micros, 2)).to_vec();
    let lines = [
        ("`get_or_load`, every call hits (1 / 2 threads)", Part::Loading, pair("hit, u64"), times),
        ("`get_or_load`, most calls hit (1 / 2 threads)", Part::Loading, pair("serve, u64"), times),
        (
            "`get_or_load`, every call loads (1 / 2 threads)",
            Part::Loading,
            pair("miss, u64"),
            times,
        ),
        ("Real traces, 2 threads (loads take 0 / 2 µs)", Part::Replay, replays, times),
        ("`get` (1 / 2 threads)", Part::Plain, pair("read"), times),
        ("`insert` over an existing key (1 / 2 threads)", Part::Plain, pair("overwrite"), times),
        (
            "99.9% of reads end within (beside 3 writers)",
            Part::Latency,
            one("writers, read p99.9"),
            micros,
        ),
        (
            "Longest insert while filling to ten million",
            Part::Latency,
            one("fill, write max"),
            millis,
        ),
        ("Requests that hit, mean of the real traces", Part::HitRatio, one(MEAN), percent),
        (
            "Heap bytes per entry (`u64` key and value)",
            Part::Memory,
            one("entry, churned, capacity 100,000"),
            whole,
        ),
        ("Peak MB of a 100 MB cache, 64 threads loading", Part::Peak, one(&peak_row(64)), whole),
    ];
    let caches = [HERDLESS, QUICK_CACHE, MOKA];
    let line = |(label, part, rows, format): (&str, Part, Vec<String>, Format)| {
        let table = results.get(&part.to_string())?;
        let mut cells = vec![label.to_owned()];
        for cache in caches {
            let figures = rows.iter().map(|row| value(table.rows.get(row)?, cache).map(format));
            cells.push(figures.collect::<Option<Vec<_>>>()?.join(" / "));
        }
        Some(cells)
    };
    table_or_nothing(&[&[""], &caches[..]].concat(), lines.into_iter().filter_map(line).collect())
}

/// Every timed case in which another cache is faster. The maps do not count, and a single trace
/// only if it is lost to quick_cache.
pub fn losses(results: &Results) -> String {
    let mut lines = Vec::new();
    for part in [Part::Loading, Part::Replay, Part::Plain, Part::Scale] {
        let Some(table) = results.get(&part.to_string()) else { continue };
        for (name, row) in &table.only(|name| !name.starts_with(&format!("{LOADS} "))).rows {
            let peers = row.keys().map(String::as_str).chain([QUICK_CACHE]);
            let peers = peers.filter(|cache| is_peer(cache) && is_bounded(cache));
            let speeds = peers.filter_map(|cache| Some((cache, value(row, cache)?)));
            if let Some((cache, best)) = speeds.max_by(|a, b| a.1.total_cmp(&b.1))
                && let Some(ours) = value(row, HERDLESS).filter(|&ours| ours < best)
                && (part != Part::Replay || name.starts_with(ALL_TRACES) || ours < 1.0)
            {
                let share = format!("{:.2}", ours / best);
                lines.push(vec![name.clone(), part.to_string(), cache.to_owned(), share]);
            }
        }
    }
    table_or_nothing(&["case", "table", "fastest", "herdless's speed ÷ the fastest"], lines)
}

fn table_or_nothing(header: &[&str], lines: Vec<Vec<String>>) -> String {
    if lines.is_empty() { String::new() } else { markdown(header, lines) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::{DASHMAP, SCC};
    use crate::table::Table;

    #[test]
    fn a_loss_is_to_the_fastest_cache_and_never_to_a_map() {
        let mut table = Table::default();
        for (row, ours, scc) in [("won", 1.2, 1.1), ("to scc", 1.2, 2.4), ("to base", 0.8, 0.9)] {
            for (cache, value) in [(HERDLESS, ours), (SCC, scc), (DASHMAP, 9.0), (BASELINE, 30.0)] {
                table.set(row.to_owned(), cache, value);
            }
        }
        let text = losses(&[(Part::Plain.to_string(), table)].into()).replace(' ', "");
        let lines: Vec<_> = text.lines().skip(2).collect();
        assert_eq!(lines, ["|toscc|plain|scc|0.50|", "|tobase|plain|quick_cache|0.80|"]);
    }
}
