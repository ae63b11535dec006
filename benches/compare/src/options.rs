//! The command line.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::roster;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Part {
    /// The five workloads
    Throughput,
    /// get beside get_or_load, the pinned view and the batch reads
    Calls,
    /// String keys with Arc values
    Strings,
    /// The cost of count_hits
    Counting,
    /// 10 thousand to 10 million entries
    Scale,
    /// Percentiles beside busy writers and during growth
    Latency,
    /// Replays traces, or generated workloads
    HitRatio,
    /// Creating a cache, idle CPU and probe lengths
    Overheads,
    /// Heap bytes an entry
    Memory,
    /// Only when named: the throughput targets, beside quick_cache alone
    Targets,
    /// Only when named: redraws docs/performance.md from the stored figures
    Report,
}

impl Part {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Scale | Self::Latency => "nanoseconds an operation; lower is better",
            Self::HitRatio => "percent of requests that hit; higher is better",
            Self::Memory => "heap bytes; lower is better",
            Self::Overheads => "lower is better",
            _ => "million operations a second, all threads together; higher is better",
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no part is hidden").get_name())
    }
}

/// Measures herdless beside other Rust caches.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p herdless-compare --")]
pub struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,

    /// Only these caches
    #[arg(long, value_delimiter = ',', value_parser = roster::NAMES)]
    cache: Vec<String>,

    /// Only these workloads, each named as its rows begin: read, churn, batch, growth, a trace
    #[arg(long, value_delimiter = ',')]
    workload: Vec<String>,

    /// Thread counts, in place of a throughput part's own
    #[arg(long, value_delimiter = ',')]
    threads: Vec<NonZeroUsize>,

    /// Rounds, in place of each part's own number
    #[arg(long)]
    pub rounds: Option<NonZeroUsize>,

    /// The timed window of one throughput round, in milliseconds
    #[arg(long, default_value = "80")]
    millis: NonZeroU64,

    /// A folder of .txt or .gz traces, one key a line; relative to the repository's root
    #[arg(long)]
    traces: Option<PathBuf>,

    /// Put the results in docs/performance.md
    #[arg(long, conflicts_with_all = ["cache", "workload", "threads"])]
    pub write: bool,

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
        all.filter(|part| !matches!(part, Part::Targets | Part::Report)).collect()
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
        Duration::from_millis(self.millis.get())
    }

    /// Cargo runs a benchmark in its package's folder, which is not where its user stands.
    pub fn trace_folder(&self) -> Option<PathBuf> {
        Some(crate::repository().join(self.traces.as_ref()?))
    }
}
