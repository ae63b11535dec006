//! Runs jobs in interleaved rounds, each in a new process.
//!
//! A new process keeps one cache's heap, garbage and background threads out of the next one's time.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use crate::options::Options;
use crate::table::Table;

/// Values by row name. A name may repeat: its values all go into one median.
pub type Figures = Vec<(String, f64)>;

/// One measurement of one cache.
pub struct Job {
    pub cache: &'static str,
    pub workload: &'static str,
    pub rounds: usize,
    /// Takes the round's seed.
    pub measure: Box<dyn Fn(u64) -> Result<Figures>>,
}

/// The child's side: measures once and prints the figures.
pub fn run_here(job: &Job, round: usize) -> Result<()> {
    println!("{}", serde_json::to_string(&(job.measure)(round as u64)?)?);
    Ok(())
}

/// The child gets this process's arguments, so it makes the same plan.
fn run_in_child(part: usize, job: usize, round: usize) -> Result<Figures> {
    let output = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg("--job")
        .args([part, job, round].map(|index| index.to_string()))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "its process ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn run_all(part: usize, jobs: &[Job], options: &Options) -> Result<Table> {
    let rounds = |job: &Job| options.rounds.map_or(job.rounds, |rounds| rounds.get());
    let wanted = |job: &Job| options.wants_cache(job.cache) && options.wants_workload(job.workload);
    let mut samples: IndexMap<_, Vec<f64>> = IndexMap::new();
    for round in 0..jobs.iter().map(rounds).max().unwrap_or(0) {
        let mut due: Vec<_> =
            jobs.iter().enumerate().filter(|(_, job)| wanted(job) && round < rounds(job)).collect();
        // No cache always follows the same neighbour.
        if round % 2 == 1 {
            due.reverse();
        }
        for (index, job) in due {
            let figures = run_in_child(part, index, round)
                .with_context(|| format!("{} failed on {}", job.cache, job.workload))?;
            for (row, value) in figures {
                samples.entry((row, job.cache)).or_default().push(value);
            }
        }
    }
    let mut table = Table::on_this_machine()?;
    for ((row, cache), values) in samples {
        table.set(row, cache, median(values));
    }
    Ok(table)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn median_of_odd_and_even_counts() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(vec![9.0, 1.0, 2.0, 4.0]), 3.0);
    }
}
