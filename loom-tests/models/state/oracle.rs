//! Judges a race on one key. Every execution must end as some order of the
//! specification's steps does, and every order of whole calls must be seen.

use std::collections::{BTreeMap, BTreeSet};

use herdless_shim::race;

use super::spec::{Answer, Name, News, Op, Spec};
use super::start::{HOLDER, SUPERSEDED, Start};
use crate::Model;
use crate::orders::interleavings;

const LATECOMER: Name = 99;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Outcome {
    answers: Vec<Vec<Answer>>,
    news: BTreeMap<Name, News>,
    len: usize,
    afterwards: Vec<Answer>,
}

struct Race {
    start: Start,
    threads: Vec<Vec<Op>>,
    ops: Vec<Op>,
    /// Calls that show the key's value, its phase, who has its lease, and which loads may store.
    probes: Vec<Op>,
}

pub fn model(family: &str, start: Start, threads: &[&[Op]]) -> Model {
    let ops = threads.concat();
    let leases = ops.iter().filter_map(|op| op.name()).chain([HOLDER]);
    let mut probes = vec![Op::Get, Op::Claim(LATECOMER)];
    probes.extend(leases.clone().map(Op::Renew));
    // The policy may turn one newcomer away and not the next, which the specification cannot say.
    if !ops.contains(&Op::Evict) {
        probes.extend(leases.flat_map(|lease| [Op::Publish(lease), Op::Get]));
    }
    let race =
        Race { start, threads: threads.iter().map(|ops| ops.to_vec()).collect(), ops, probes };

    let allowed: BTreeSet<_> =
        [false, true].into_iter().flat_map(|rejects| race.specified(2, rejects)).collect();
    let required = race.specified(1, false);
    let calls = |ops: &&[Op]| ops.iter().map(describe).collect::<Vec<_>>().join(", ");
    let threads = threads.iter().map(calls).collect::<Vec<_>>().join(" | ");
    Model::between(format!("{family} {start}: {threads}"), required, allowed, move || race.run())
}

impl Race {
    /// With one step to a call, nothing comes between its change and its message.
    fn specified(&self, steps_to_a_call: usize, rejects_newcomers: bool) -> BTreeSet<Outcome> {
        let steps: Vec<_> = self.threads.iter().map(|ops| ops.len() * steps_to_a_call).collect();
        let outcome = |order: Vec<(usize, usize)>| {
            let mut spec = Spec { rejects_newcomers, ..self.start.spec(&self.ops) };
            let (mut answers, mut messages) =
                (vec![vec![]; steps.len()], vec![vec![]; steps.len()]);
            for (thread, step) in order {
                if step % steps_to_a_call == 0 {
                    let (answer, message) =
                        spec.change(self.threads[thread][step / steps_to_a_call]);
                    answers[thread].push(answer);
                    messages[thread] = message;
                }
                if (step + 1) % steps_to_a_call == 0 {
                    spec.tell(std::mem::take(&mut messages[thread]));
                }
            }
            let (news, len) = (spec.news(), spec.len());
            let afterwards = self.probes.iter().map(|&op| spec.change(op).0).collect();
            Outcome { answers, news, len, afterwards }
        };
        interleavings(&steps).into_iter().map(outcome).collect()
    }

    fn run(&self) -> Option<Outcome> {
        let real = self.start.real(&self.ops, self.threads.len());
        let calls = |thread: usize| self.threads[thread].iter().map(|&op| real.call(op)).collect();
        let answers = race(self.threads.len(), calls)?;
        real.cache.check_invariants(|_, _| ());
        let (news, len) = (real.news(), real.cache.len());
        let afterwards = self.probes.iter().map(|&op| real.call(op)).collect();
        Some(Outcome { answers, news, len, afterwards })
    }
}

fn describe(op: &Op) -> String {
    let text = format!("{op:?}").to_lowercase();
    let verb = text.split('(').next().unwrap_or_default();
    let is_superseded = op.name().is_some_and(|name| SUPERSEDED.contains(&name));
    format!("{}{verb}", if is_superseded { "superseded " } else { "" })
}
