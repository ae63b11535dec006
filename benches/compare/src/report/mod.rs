//! Rewrites the generated sections of docs/performance.md, and its charts.
//!
//! The figures are kept in a file beside the charts, so that one part can be measured again alone.

mod charts;
pub mod targets;

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use clap::ValueEnum;
use indexmap::IndexMap;

use crate::options::Part;
use crate::table::Results;

/// Replaces the stored tables that `new` has, and renders them all.
pub fn write(mut new: Results) -> Result<()> {
    let page_path = crate::repository().join("docs/performance.md");
    let folder = page_path.with_extension("");
    let figures_path = folder.join("figures.json");
    let mut results: Results = match fs::read(&figures_path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Results::new(),
        stored => serde_json::from_slice(&stored?)
            .with_context(|| format!("cannot read {}", figures_path.display()))?,
    };
    // That part repeats cases of the others, and has no section.
    new.shift_remove(&Part::Targets.to_string());
    results.extend(new);
    fs::create_dir_all(&folder)?;
    fs::write(&figures_path, serde_json::to_string_pretty(&results)? + "\n")?;

    let mut page = fs::read_to_string(&page_path)?;
    page = replace_section(&page, "machine", &machines(&results))?;
    page = replace_section(&page, "targets", &targets::all(&results))?;
    for &part in Part::value_variants() {
        let Some(table) = results.get(&part.to_string()) else {
            continue;
        };
        let mut section = String::new();
        if let Some(chart) = charts::draw(part, table)? {
            fs::write(folder.join(format!("{part}.svg")), chart.svg)?;
            section += &format!("![{}](performance/{part}.svg)\n\n", chart.title);
        }
        let (initial, rest) = part.unit().split_at(1);
        section += &format!("{}{rest}.\n\n{}", initial.to_uppercase(), table.markdown());
        page = replace_section(&page, &part.to_string(), &section)?;
    }
    Ok(fs::write(&page_path, page)?)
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
    let missing = |marker: &str| format!("docs/performance.md lacks the marker {marker}");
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
