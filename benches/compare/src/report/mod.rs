//! Rewrites the generated sections of docs/performance.md and the README, and the charts.
//!
//! The figures are kept in a file beside the charts, so that one part can be measured again alone.

mod charts;
mod summary;
pub mod targets;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use indexmap::IndexMap;

use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::parts::replay::{ALL_TRACES, LOADS};
use crate::table::{Results, Table};

/// Replaces the stored tables that `new` has, and renders them all.
pub fn write(new: Results) -> Result<()> {
    let page_path = crate::repository().join("docs/performance.md");
    let folder = page_path.with_extension("");
    let figures_path = folder.join("figures.json");
    let mut results: Results = match fs::read(&figures_path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Results::new(),
        stored => serde_json::from_slice(&stored?)
            .with_context(|| format!("cannot read {}", figures_path.display()))?,
    };
    results.extend(new);
    fs::create_dir_all(&folder)?;
    fs::write(&figures_path, serde_json::to_string_pretty(&results)? + "\n")?;

    let mut sections = vec![
        ("machine".to_owned(), machines(&results)),
        ("losses".to_owned(), summary::losses(&results)),
    ];
    for &part in Part::value_variants() {
        let mut section = String::new();
        if let Some(table) = results.get(&part.to_string()) {
            if let Some(chart) = charts::draw(part, table)? {
                fs::write(folder.join(format!("{part}.svg")), chart.svg)?;
                section += &format!("![{}](performance/{part}.svg)\n\n", chart.title);
            }
            section += &tables(part, &table.only(|row| is_published(part, row)));
        }
        sections.push((part.to_string(), section));
    }
    rewrite(&page_path, &sections)?;
    let readme = crate::repository().join("README.md");
    if fs::read_to_string(&readme)?.contains("<!-- begin headline -->") {
        rewrite(&readme, &[("headline".to_owned(), summary::headline(&results))])?;
    }
    Ok(())
}

/// Whether a row is on the page. The stored figures have them all.
fn is_published(part: Part, row: &str) -> bool {
    match part {
        Part::Replay => row.contains(ALL_TRACES) || row.contains(", 0 µs"),
        Part::Latency => !row.ends_with("p99"),
        Part::HitRatio => row == MEAN,
        Part::Weighted | Part::Recency => row.ends_with(", 2 cores"),
        Part::Memory => !row.starts_with("entry") || row.ends_with(" 100,000"),
        Part::Overheads => !row.starts_with("probe"),
        _ => true,
    }
}

/// A part's figures in Markdown, each table under its unit.
pub fn tables(part: Part, table: &Table) -> String {
    if part != Part::Replay {
        return format!("{}.\n\n{}", part.unit(), table.markdown());
    }
    let counts_loads = |row: &str| row.starts_with(&format!("{LOADS} "));
    let mut loads = table.only(counts_loads);
    let unmarked = |(name, row): (String, _)| (name[LOADS.len() + 1..].to_owned(), row);
    loads.rows = loads.rows.into_iter().map(unmarked).collect();
    format!(
        "{}.\n\n{}\nLoads for each 100 requests; lower is better.\n\n{}",
        part.unit(),
        table.only(|row| !counts_loads(row)).markdown(),
        loads.markdown()
    )
}

fn rewrite(path: &Path, sections: &[(String, String)]) -> Result<()> {
    let rewrite = || {
        let mut page = fs::read_to_string(path)?;
        for (name, text) in sections {
            let text = if text.is_empty() { "Not measured.\n" } else { text };
            page = replace_section(&page, name, text)?;
        }
        anyhow::Ok(fs::write(path, page)?)
    };
    rewrite().with_context(|| format!("cannot update {}", path.display()))
}

/// One line, unless the parts were measured on different machines.
fn machines(results: &Results) -> String {
    let mut parts: IndexMap<&str, Vec<&str>> = IndexMap::new();
    for (part, table) in results {
        parts.entry(&table.machine).or_default().push(part);
    }
    let line = |(machine, names): (&&str, &Vec<&str>)| match parts.len() {
        1 => format!("Measured on: {machine}.\n"),
        _ => format!("- Measured on: {machine} ({}).\n", names.join(", ")),
    };
    parts.iter().map(line).collect()
}

fn replace_section(page: &str, name: &str, text: &str) -> Result<String> {
    let (begin, end) = (format!("<!-- begin {name} -->"), format!("<!-- end {name} -->"));
    let missing = |marker: &str| format!("it lacks the marker {marker}");
    let (before, rest) = page.split_once(&begin).with_context(|| missing(&begin))?;
    let (_, after) = rest.split_once(&end).with_context(|| missing(&end))?;
    Ok(format!("{before}{begin}\n\n{text}\n{end}{after}"))
}

#[cfg(test)]
mod tests {
    use super::replace_section;

    #[test]
    fn only_the_marked_section_changes() {
        let page = "a\n<!-- begin x -->\nold\n<!-- end x -->\nb";
        let new = replace_section(page, "x", "new\n").unwrap();
        assert_eq!(new, "a\n<!-- begin x -->\n\nnew\n\n<!-- end x -->\nb");
        let error = replace_section(page, "y", "").unwrap_err();
        assert!(error.to_string().contains("<!-- begin y -->"));
    }
}
