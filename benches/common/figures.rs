//! Measured values: their medians over several processes, and Markdown tables.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// One cell of a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    pub row: String,
    pub column: String,
    pub value: f64,
}

impl Figure {
    pub fn new(row: &str, column: &str, value: f64) -> Self {
        Self { row: row.to_owned(), column: column.to_owned(), value }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// One figure for each cell, in the order of first appearance.
pub fn medians(samples: &[Figure]) -> Vec<Figure> {
    let mut figures: Vec<Figure> = Vec::new();
    for sample in samples {
        let same_cell = |other: &&Figure| other.row == sample.row && other.column == sample.column;
        if figures.iter().find(same_cell).is_none() {
            let value = median(samples.iter().filter(same_cell).map(|other| other.value));
            figures.push(Figure { value, ..sample.clone() });
        }
    }
    figures
}

/// Runs this program again with its own arguments and `extra`, and reads what it reports.
pub fn from_child(extra: &[&str]) -> Result<Vec<Figure>> {
    let output = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .args(extra)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "a measuring process ended with {}", output.status);
    let parse = |line: &str| {
        let (row, rest) = line.split_once('\t')?;
        let (column, value) = rest.split_once('\t')?;
        Some(Figure::new(row, column, value.parse().ok()?))
    };
    let text = String::from_utf8(output.stdout)?;
    text.lines().map(|line| parse(line).with_context(|| format!("bad figure {line:?}"))).collect()
}

/// The child's side of [`from_child`].
pub fn report_to_parent(figures: &[Figure]) {
    for Figure { row, column, value } in figures {
        println!("{row}\t{column}\t{value}");
    }
}

/// A table padded so that it also reads well in a terminal. The first column is aligned left.
pub fn markdown(header: &[&str], body: Vec<Vec<String>>) -> String {
    let mut lines = vec![header.iter().map(|&cell| cell.to_owned()).collect::<Vec<_>>()];
    lines.extend(body);
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).fold(3, usize::max);
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let rule = |(column, width): (usize, &usize)| {
        "-".repeat(width - 1) + if column == 0 { "-" } else { ":" }
    };
    lines.insert(1, widths.iter().enumerate().map(rule).collect());

    let mut text = String::new();
    for line in lines {
        text += &format!("| {:<1$} |", line[0], widths[0]);
        for (cell, width) in line.iter().zip(&widths).skip(1) {
            text += &format!(" {cell:>width$} |");
        }
        text.push('\n');
    }
    text
}

/// Three significant digits, or all the whole ones.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        ..0.9995 => format!("{value:.3}"),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => grouped(value.round() as usize),
    }
}

/// With a comma between thousands.
pub fn grouped(count: usize) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}
