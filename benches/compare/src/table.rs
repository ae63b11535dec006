//! A part's results: a row for each case, a column for each cache.

use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::common::figures::{Figure, markdown, number};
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
    pub fn measured_here(figures: Vec<Figure>) -> Result<Self> {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()))?;
        let cpu = system.cpus().first().map_or("", |cpu| cpu.brand());
        let rustc = Command::new("rustc").arg("-V").output().context("cannot run rustc -V")?;
        let rustc = String::from_utf8(rustc.stdout)?;
        let version = rustc.split_whitespace().nth(1).unwrap_or("unknown");
        let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
        let machine = format!("{}, {} cores, {arch} {os}, Rust {version}", cpu.trim(), cores());
        let mut table = Self { machine, rows: IndexMap::new() };
        for Figure { row, column, value } in figures {
            table.set(row, &column, value);
        }
        Ok(table)
    }

    pub fn set(&mut self, row: String, cache: &str, value: f64) {
        // Digits beyond these are noise, and would only clutter the stored figures.
        let value = (value * 1e4).round() / 1e4;
        self.rows.entry(row).or_default().insert(cache.to_owned(), value);
    }

    pub fn get(&self, row: &str, cache: &str) -> Option<f64> {
        self.rows.get(row)?.get(cache).copied()
    }

    /// The columns that any row has, in the roster's order.
    pub fn columns(&self) -> Vec<&'static str> {
        let present = |name: &&str| self.rows.values().any(|row| row.contains_key(*name));
        roster::COLUMNS.into_iter().filter(present).collect()
    }

    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        let mut table = self.clone();
        table.rows.retain(|name, _| keep(name));
        table
    }

    pub fn markdown(&self) -> String {
        let columns = self.columns();
        let line = |(name, row): (&String, &Row)| {
            let cell = |column: &&str| row.get(*column).copied().map_or("–".to_owned(), number);
            std::iter::once(name.clone()).chain(columns.iter().map(cell)).collect()
        };
        markdown(&[&["case"], &columns[..]].concat(), self.rows.iter().map(line).collect())
    }
}
