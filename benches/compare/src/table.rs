//! A part's results: a row for each case, a column for each cache.

use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::roster;

/// Tables by the name of their part.
pub type Results = IndexMap<String, Table>;

/// Values by the name of their cache.
pub type Row = IndexMap<String, f64>;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Table {
    pub machine: String,
    pub rows: IndexMap<String, Row>,
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, |count| count.get())
}

impl Table {
    pub fn on_this_machine() -> Result<Self> {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()))?;
        let cpu = system.cpus().first().map_or("", |cpu| cpu.brand());
        let rustc = Command::new("rustc").arg("-V").output().context("cannot run rustc -V")?;
        let rustc = String::from_utf8(rustc.stdout)?;
        let version = rustc.split_whitespace().nth(1).unwrap_or("unknown");
        let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
        Ok(Self {
            machine: format!("{}, {} cores, {arch} {os}, Rust {version}", cpu.trim(), cores()),
            rows: IndexMap::new(),
        })
    }

    pub fn set(&mut self, row: String, cache: &str, value: f64) {
        // Digits beyond these are noise, and would only clutter the stored figures.
        let value = (value * 1e4).round() / 1e4;
        self.rows.entry(row).or_default().insert(cache.to_owned(), value);
    }

    pub fn get(&self, row: &str, cache: &str) -> Option<f64> {
        self.rows.get(row)?.get(cache).copied()
    }

    pub fn caches(&self) -> Vec<&'static str> {
        let present = |name: &&str| self.rows.values().any(|row| row.contains_key(*name));
        roster::NAMES.into_iter().filter(present).collect()
    }

    pub fn markdown(&self) -> String {
        let caches = self.caches();
        let line = |(name, row): (&String, &Row)| {
            let cell =
                |cache: &&str| row.get(*cache).map_or("–".to_owned(), |&value| number(value));
            [name.clone()].into_iter().chain(caches.iter().map(cell)).collect()
        };
        markdown(&[&["case"], &caches[..]].concat(), self.rows.iter().map(line).collect())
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
