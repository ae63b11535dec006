//! The command line.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::common::paired::{BASELINE, WINDOW};
use crate::roster;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Part {
    /// get_or_load on u64 and text keys, and async
    Loading,
    /// Traces through get_or_load on two threads
    Replay,
    /// get and insert
    Plain,
    /// read, views, the batch reads and count_hits
    Calls,
    /// A million entries
    Scale,
    /// Percentiles beside busy writers, during growth and while filling to ten million entries
    Latency,
    /// Creating a cache, idle CPU and probe lengths
    Overheads,
    /// Hit ratios on traces, or on generated workloads
    HitRatio,
    /// Hit ratios with a capacity in bytes
    Weighted,
    /// Hit ratios of values that are written and soon read once
    Recency,
    /// Heap bytes an entry
    Memory,
    /// Peak heap while threads load large values
    Peak,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Group {
    /// The parts that need an idle machine
    Timed,
    /// The parts that count hits and bytes
    Counted,
}

impl Part {
    pub fn group(self) -> Group {
        match self {
            Self::HitRatio | Self::Weighted | Self::Recency | Self::Memory | Self::Peak => {
                Group::Counted
            }
            _ => Group::Timed,
        }
    }

    pub fn counts_heap(self) -> bool {
        matches!(self, Self::Memory | Self::Peak)
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Loading | Self::Replay | Self::Plain | Self::Calls | Self::Scale => {
                "Speed as a multiple of quick_cache's; higher is better"
            }
            Self::Latency => "Nanoseconds a call; lower is better",
            Self::Overheads => "Lower is better",
            Self::HitRatio | Self::Weighted | Self::Recency => {
                "Percent of requests that hit; higher is better"
            }
            Self::Memory => "Heap bytes; lower is better",
            Self::Peak => "Peak heap in MB; lower is better",
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no part is hidden").get_name())
    }
}

fn cache_names() -> Vec<&'static str> {
    roster::COLUMNS.into_iter().filter(|name| *name != BASELINE && roster::is_whole(name)).collect()
}

/// Measures herdless beside other Rust caches.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p herdless-compare --")]
pub struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,

    /// Run this group of parts
    #[arg(long, conflicts_with = "parts")]
    only: Option<Group>,

    /// Only these caches. quick_cache always runs where speeds are multiples of its own
    #[arg(long, value_delimiter = ',', value_parser = cache_names())]
    cache: Vec<String>,

    /// Only these workloads, each named by the first word of its rows: miss, churn, room, a trace
    #[arg(long, value_delimiter = ',')]
    workload: Vec<String>,

    /// Thread counts, in place of each part's own
    #[arg(long, value_delimiter = ',')]
    threads: Vec<NonZeroUsize>,

    /// Processes to take the median of, in place of each part's own number
    #[arg(long)]
    pub rounds: Option<NonZeroUsize>,

    /// The timed window of one turn, in milliseconds [default: 12]
    #[arg(long)]
    millis: Option<NonZeroU64>,

    /// A folder of .txt or .gz traces, one key a line; relative to the repository's root
    #[arg(long)]
    pub traces: Option<PathBuf>,

    /// The same, with a key and a size on each line
    #[arg(long)]
    pub sized_traces: Option<PathBuf>,

    /// Put the results in docs/performance.md and the README
    #[arg(long, conflicts_with_all = ["cache", "workload", "threads", "rounds", "millis"])]
    pub write: bool,

    /// Measure nothing, and write those pages again from the stored figures
    #[arg(long, conflicts_with_all = ["parts", "only"])]
    pub redraw: bool,

    /// Run one job in this process: part, job and round, by index.
    #[arg(long, hide = true, num_args = 3)]
    pub job: Vec<usize>,

    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    pub bench: bool,
}

impl Options {
    pub fn parts(&self) -> Vec<Part> {
        if !self.parts.is_empty() {
            return self.parts.clone();
        }
        let all = Part::value_variants().iter().copied();
        all.filter(|part| self.only.is_none_or(|group| group == part.group())).collect()
    }

    pub fn names(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    pub fn wants_cache(&self, name: &str) -> bool {
        self.cache.is_empty() || self.cache.iter().any(|wanted| wanted == name)
    }

    pub fn wants_workload(&self, name: &str) -> bool {
        self.workload.is_empty() || self.workload.iter().any(|wanted| wanted == name)
    }

    pub fn threads_or(&self, usual: &[usize]) -> Vec<usize> {
        if self.threads.is_empty() {
            return usual.to_vec();
        }
        self.threads.iter().map(|count| count.get()).collect()
    }

    pub fn window(&self) -> Duration {
        self.millis.map_or(WINDOW, |millis| Duration::from_millis(millis.get()))
    }
}
