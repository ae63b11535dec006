//! The project's own targets that are not a row of a table. They are printed, and not published.

use crate::common::figures::{markdown, number};
use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::parts::memory::{PEAK_THREADS, peak_row};
use crate::parts::overheads::{IDLE_WITH_CACHES, IDLE_WITH_NONE};
use crate::roster::{COUNTING, HERDLESS, MOKA, QUICK_CACHE, is_peer};
use crate::table::{Results, Row, Table};

use Bound::{AtLeast, AtMost};

/// The traces that the target for the mean hit ratio was set on.
const PUBLIC_TRACES: [&str; 8] =
    ["gli", "multi1", "oltp", "orm-busy", "p3", "scarab-recs", "w106", "web07"];

const HEADER: [&str; 6] = ["measure", "measured", "target", "result", "stretch goal", "result"];

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    /// The bound, and whether `value` keeps it.
    fn cells(self, value: Option<f64>) -> [String; 2] {
        let (text, met) = match self {
            AtLeast(bound) => (format!("≥ {bound}"), value.map(|value| value >= bound)),
            AtMost(bound) => (format!("≤ {bound}"), value.map(|value| value <= bound)),
        };
        [text, met.map_or("–", |met| if met { "met" } else { "**missed**" }).to_owned()]
    }
}

struct Target {
    measure: String,
    value: Option<f64>,
    target: Option<Bound>,
    stretch: Option<Bound>,
}

impl Target {
    fn new(
        measure: &str,
        value: Option<f64>,
        target: impl Into<Option<Bound>>,
        stretch: impl Into<Option<Bound>>,
    ) -> Self {
        Self { measure: measure.to_owned(), value, target: target.into(), stretch: stretch.into() }
    }

    fn cells(&self) -> Vec<String> {
        let value = self.value.map_or("not measured".to_owned(), number);
        let judge =
            |bound: Option<Bound>| bound.map(|bound| bound.cells(self.value)).unwrap_or_default();
        [[self.measure.clone(), value], judge(self.target), judge(self.stretch)].concat()
    }
}

/// Only the targets that these results bear on; empty if there are none.
pub fn measured(results: &Results) -> String {
    let mut targets = targets(results);
    targets.retain(|target| target.value.is_some());
    if targets.is_empty() {
        return String::new();
    }
    markdown(&HEADER, targets.iter().map(Target::cells).collect())
}

fn targets(results: &Results) -> Vec<Target> {
    let absent = Table::default();
    let table = |part: Part| results.get(&part.to_string()).unwrap_or(&absent);
    let mut targets = vec![beside_moka(table(Part::Plain))];
    targets.extend(calls(table(Part::Calls)));
    targets.push(latency(table(Part::Latency)));
    targets.extend(hit_ratio(table(Part::HitRatio)));
    targets.extend(weighted(table(Part::Weighted), table(Part::Recency)));
    targets.push(memory(table(Part::Memory)));
    targets.extend(peak(table(Part::Peak)));
    targets.extend(idle(table(Part::Overheads)));
    targets
}

fn ratio(row: &Row, above: &str, below: &str) -> Option<f64> {
    Some(row.get(above)? / row.get(below)?)
}

fn least(table: &Table, value: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    table.rows.values().filter_map(value).reduce(f64::min)
}

/// herdless's figure less the highest of the peers'.
fn lead(row: &Row) -> Option<f64> {
    let peers = row.iter().filter(|(cache, _)| is_peer(cache));
    Some(row.get(HERDLESS)? - peers.map(|(_, &percent)| percent).reduce(f64::max)?)
}

fn beside_moka(table: &Table) -> Target {
    let worst = least(table, |row| ratio(row, HERDLESS, MOKA));
    Target::new("speed ÷ moka's, worst plain case", worst, AtLeast(8.0), AtLeast(15.0))
}

fn calls(table: &Table) -> [Target; 2] {
    let batch = table.rows.get("batch, 1 thread");
    let beside_get = || Some(batch?.get(HERDLESS)? / table.get("read, 1 thread", HERDLESS)?);
    let counting = least(table, |row| ratio(row, COUNTING, HERDLESS));
    [
        Target::new("speed of get_many ÷ get, 1 thread", beside_get(), AtLeast(1.5), None),
        Target::new(
            "read speed with count_hits ÷ without, worst case",
            counting,
            AtLeast(0.95),
            None,
        ),
    ]
}

fn latency(table: &Table) -> Target {
    let value =
        table.rows.get("writers, read p99.9").and_then(|row| ratio(row, QUICK_CACHE, HERDLESS));
    Target::new(
        "quick_cache's read p99.9 ÷ herdless's, beside three writers",
        value,
        AtLeast(10.0),
        AtLeast(40.0),
    )
}

fn memory(table: &Table) -> Target {
    let rows = table.rows.iter().filter(|(name, _)| name.starts_with("entry"));
    let worst = rows.filter_map(|(_, row)| row.get(HERDLESS).copied()).reduce(f64::max);
    Target::new("heap bytes per entry, worst case", worst, AtMost(72.0), AtMost(64.0))
}

/// One and a half capacities of 100 MB, and one value of 1 MB for each thread.
fn peak(table: &Table) -> [Target; 3] {
    PEAK_THREADS.map(|threads| {
        let row = peak_row(threads);
        let bound = AtMost(150.0 + threads as f64);
        Target::new(&format!("{row}, MB"), table.get(&row, HERDLESS), bound, None)
    })
}

fn hit_ratio(table: &Table) -> [Target; 2] {
    let cases = table.only(|name| name != MEAN);
    let mut traces: Vec<_> = cases.rows.keys().filter_map(|name| name.split(',').next()).collect();
    traces.dedup();
    let mean = table.get(MEAN, HERDLESS).filter(|_| traces == PUBLIC_TRACES);
    let worst = least(&cases, lead);
    [
        Target::new("mean hit ratio on the public traces, %", mean, AtLeast(57.5), AtLeast(58.5)),
        Target::new("hit % minus the best other cache's, worst case", worst, AtLeast(-1.5), None),
    ]
}

fn weighted(weighted: &Table, recency: &Table) -> [Target; 2] {
    let (lead, redeemed) =
        (least(weighted, lead), least(recency, |row| row.get(HERDLESS).copied()));
    let measure = "weighted hit % minus the best other cache's, worst case";
    [
        Target::new(measure, lead, AtLeast(-3.0), AtLeast(0.0)),
        Target::new("hit % of recent writes, worst case", redeemed, AtLeast(80.0), None),
    ]
}

fn idle(table: &Table) -> [Target; 2] {
    [(IDLE_WITH_CACHES, 0.5), (IDLE_WITH_NONE, 0.0)]
        .map(|(name, bound)| Target::new(name, table.get(name, HERDLESS), AtMost(bound), None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_follow_the_figures() {
        let mut table = Table::default();
        assert_eq!(beside_moka(&table).cells()[1..4], ["not measured", "≥ 8", "–"]);
        table.set("read, 2 threads".to_owned(), HERDLESS, 1.0);
        table.set("read, 2 threads".to_owned(), MOKA, 0.1);
        let cells = beside_moka(&table).cells();
        assert_eq!(cells[1..], ["10.0", "≥ 8", "met", "≥ 15", "**missed**"]);
    }

    #[test]
    fn other_traces_do_not_count_towards_the_mean() {
        let mut table = Table::default();
        table.set("zipf, 250 entries".to_owned(), HERDLESS, 70.0);
        table.set("zipf, 250 entries".to_owned(), MOKA, 72.0);
        table.set(MEAN.to_owned(), HERDLESS, 70.0);
        assert_eq!(hit_ratio(&table).map(|target| target.value), [None, Some(-2.0)]);
    }
}
