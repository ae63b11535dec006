//! Runs each job in several new processes, and takes the medians.
//!
//! A new process keeps one job's heap, garbage and background threads out of the next one's figures.

use anyhow::{Context, Result};

use crate::common::figures::{self, Figure};
use crate::options::Options;

/// Processes for a figure that varies from run to run.
pub const ROUNDS: usize = 3;

/// What one process measures.
pub struct Job {
    workload: String,
    rounds: usize,
    /// Takes the round's seed.
    measure: Box<dyn Fn(u64) -> Result<Vec<Figure>>>,
}

impl Job {
    pub fn new(
        workload: &str,
        rounds: usize,
        measure: impl Fn(u64) -> Result<Vec<Figure>> + 'static,
    ) -> Self {
        Self { workload: workload.to_owned(), rounds, measure: Box::new(measure) }
    }

    /// The child's side.
    pub fn run_here(&self, round: usize) -> Result<()> {
        figures::report_to_parent(&(self.measure)(round as u64)?);
        Ok(())
    }
}

/// A child gets this process's arguments, so it plans the same jobs and needs only their indices.
pub fn run_all(part: usize, jobs: &[Job], options: &Options) -> Result<Vec<Figure>> {
    let rounds = |job: &Job| options.rounds.map_or(job.rounds, |rounds| rounds.get());
    let mut samples = Vec::new();
    for round in 0..jobs.iter().map(rounds).max().unwrap_or(0) {
        for (index, job) in jobs.iter().enumerate() {
            if round < rounds(job) && options.wants_workload(&job.workload) {
                let [part, index, round] = [part, index, round].map(|index| index.to_string());
                let figures = figures::from_child(&["--job", &part, &index, &round]);
                samples.extend(figures.with_context(|| format!("`{}` failed", job.workload))?);
            }
        }
    }
    Ok(figures::medians(&samples))
}
