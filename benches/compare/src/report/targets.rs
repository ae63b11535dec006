//! The project's speed targets, judged from measured tables. Each ratio comes from one table.

use crate::common::workload::Workload;
use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::parts::overheads::{IDLE_WITH_CACHES, IDLE_WITH_NONE};
use crate::parts::throughput::row;
use crate::roster::{COUNTING, DASHMAP, HERDLESS, MOKA, QUICK_CACHE};
use crate::table::{Results, Row, Table, markdown, number};

use Bound::{AtLeast, AtMost};

/// The traces that the target for the mean hit ratio was set on.
const PUBLIC_TRACES: [&str; 8] =
    ["gli", "multi1", "oltp", "orm-busy", "p3", "scarab-recs", "w106", "web07"];

const HEADER: [&str; 6] = ["measure", "measured", "target", "result", "aim", "result"];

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
    aim: Option<Bound>,
}

impl Target {
    fn new(
        measure: &str,
        value: Option<f64>,
        target: impl Into<Option<Bound>>,
        aim: impl Into<Option<Bound>>,
    ) -> Self {
        Self { measure: measure.to_owned(), value, target: target.into(), aim: aim.into() }
    }

    fn cells(&self) -> Vec<String> {
        let value = self.value.map_or("not measured".to_owned(), number);
        let judge =
            |bound: Option<Bound>| bound.map(|bound| bound.cells(self.value)).unwrap_or_default();
        [[self.measure.clone(), value], judge(self.target), judge(self.aim)].concat()
    }
}

/// Every target, as a Markdown table.
pub fn all(results: &Results) -> String {
    markdown(&HEADER, targets(results).iter().map(Target::cells).collect())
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
    let table = |part: Part| results.get(&part.to_string());
    let or_quick = |part| table(part).or(table(Part::Targets)).unwrap_or(&absent);
    let table = |part| table(part).unwrap_or(&absent);
    let mut targets = throughput(or_quick(Part::Throughput));
    targets.extend(calls(or_quick(Part::Calls)));
    targets.extend(counting(table(Part::Counting)));
    targets.push(latency(table(Part::Latency)));
    targets.push(memory(table(Part::Memory)));
    targets.extend(hit_ratio(table(Part::HitRatio)));
    targets.extend(idle(table(Part::Overheads)));
    targets
}

fn ratio(row: &Row, above: &str, below: &str) -> Option<f64> {
    Some(row.get(above)? / row.get(below)?)
}

fn throughput(table: &Table) -> Vec<Target> {
    let bounds = [
        (Workload::Read, 1, 1.0, 1.25),
        (Workload::Read, 2, 1.7, 2.0),
        (Workload::HotKey, 2, 3.0, 4.0),
        (Workload::Mixed, 2, 1.4, 2.0),
        (Workload::Overwrite, 2, 1.1, 2.0),
        (Workload::Churn, 2, 1.1, 2.0),
    ];
    let mut targets = Vec::new();
    for (workload, threads, target, aim) in bounds {
        let name = row(workload.name(), threads);
        let value = table.rows.get(&name).and_then(|row| ratio(row, HERDLESS, QUICK_CACHE));
        targets.push(Target::new(
            &format!("{name}, × quick_cache"),
            value,
            AtLeast(target),
            AtLeast(aim),
        ));
    }
    let worst = table.rows.values().filter_map(|row| ratio(row, HERDLESS, MOKA)).reduce(f64::min);
    targets.push(Target::new(
        "worst workload and thread count, × moka",
        worst,
        AtLeast(8.0),
        AtLeast(15.0),
    ));
    targets
}

fn calls(table: &Table) -> [Target; 3] {
    let against_read = |call, cache| {
        Some(table.get(&row(call, 1), HERDLESS)? / table.get(&row("read", 1), cache)?)
    };
    [
        Target::new(
            "get_or_load hit, 1 thread, × our get",
            against_read("get_or_load", HERDLESS),
            AtLeast(0.9),
            AtLeast(1.0),
        ),
        Target::new(
            "batch read, 1 thread, × our get",
            against_read("batch", HERDLESS),
            AtLeast(1.5),
            None,
        ),
        Target::new(
            "batch read, 1 thread, × dashmap's get",
            against_read("batch", DASHMAP),
            None,
            AtLeast(1.0),
        ),
    ]
}

fn counting(table: &Table) -> [Target; 2] {
    [Workload::Read, Workload::HotKey].map(|workload| {
        let rows = table.rows.iter().filter(|(name, _)| name.starts_with(workload.name()));
        let kept = rows.filter_map(|(_, row)| ratio(row, COUNTING, HERDLESS)).reduce(f64::min);
        let measure = format!("{} with count_hits, at worst, × without", workload.name());
        Target::new(&measure, kept, AtLeast(0.95), None)
    })
}

fn latency(table: &Table) -> Target {
    let value =
        table.rows.get("writers, read p99.9").and_then(|row| ratio(row, QUICK_CACHE, HERDLESS));
    Target::new(
        "read p99.9 beside three writers, quick_cache's ÷ ours",
        value,
        AtLeast(10.0),
        AtLeast(40.0),
    )
}

fn memory(table: &Table) -> Target {
    let rows = table.rows.iter().filter(|(name, _)| name.starts_with("entry"));
    let worst = rows.filter_map(|(_, row)| row.get(HERDLESS).copied()).reduce(f64::max);
    Target::new("heap bytes an entry, full or churned, at worst", worst, AtMost(96.0), AtMost(64.0))
}

fn hit_ratio(table: &Table) -> [Target; 2] {
    let cases = || table.rows.iter().filter(|(name, _)| *name != MEAN);
    let mut traces: Vec<_> = cases().filter_map(|(name, _)| name.split(',').next()).collect();
    traces.dedup();
    let mean = table.get(MEAN, HERDLESS).filter(|_| traces == PUBLIC_TRACES);
    let lead = |row: &Row| {
        let peers = row.iter().filter(|(cache, _)| *cache != HERDLESS);
        Some(row.get(HERDLESS)? - peers.map(|(_, &percent)| percent).reduce(f64::max)?)
    };
    let worst = cases().filter_map(|(_, row)| lead(row)).reduce(f64::min);
    [
        Target::new("mean hit ratio on the public traces, %", mean, AtLeast(57.3), AtLeast(58.5)),
        Target::new(
            "hit ratio less the best peer's, worst case, points",
            worst,
            AtLeast(-1.5),
            None,
        ),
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
        table.set(row("read", 2), HERDLESS, 90.0);
        table.set(row("read", 2), QUICK_CACHE, 50.0);
        let targets = throughput(&table);
        assert_eq!(targets[0].cells()[1..4], ["not measured", "≥ 1", "–"]);
        assert_eq!(targets[1].cells()[1..], ["1.80", "≥ 1.7", "met", "≥ 2", "**missed**"]);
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
