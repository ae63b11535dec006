//! An incident's totals, as a Markdown table.

use crate::Outcome;

const HEADINGS: [&str; 6] = ["Cache", "Queries", "Served", "Waited", "Slowest call", "Outdated"];

pub fn of(outcomes: &[Outcome]) -> String {
    let heading = [HEADINGS.map(String::from), ["---"; HEADINGS.len()].map(String::from)];
    let lines = heading.into_iter().chain(outcomes.iter().map(cells));
    lines
        .map(|[name, figures @ ..]| {
            format!("| {name:20} | {} |\n", figures.map(|cell| format!("{cell:>14}")).join(" | "))
        })
        .collect()
}

fn cells(Outcome { contender, report }: &Outcome) -> [String; HEADINGS.len()] {
    let served = report.outcomes().filter(|call| call.is_served()).count();
    let slowest = report.calls.iter().map(|call| call.latency()).max().unwrap_or(0);
    [
        contender.to_string(),
        report.queries.len().to_string(),
        format!("{served} of {}", report.outcomes().count()),
        report.calls.iter().filter(|call| call.latency() > 0).count().to_string(),
        format!("{slowest} ms"),
        report.outdated().count().to_string(),
    ]
}
