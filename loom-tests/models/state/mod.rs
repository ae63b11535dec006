//! The state machine of one key, with no bound on preemptions.

mod oracle;
mod real;
mod spec;
mod start;

use oracle::model;
use spec::{Age, Name, Op};
use start::{HOLDER, JOINED, Load, SUCCESSOR, SUPERSEDED, Start};

use crate::Model;

/// The callers that come during the race.
const CALLERS: [Name; 3] = [10, 11, 12];

const STARTS: [Start; 17] = [
    Start(None, Load::Idle),
    Start(None, Load::Loading),
    Start(None, Load::Retrying),
    Start(None, Load::Overdue),
    Start(None, Load::BackingOff),
    Start(None, Load::Inherited),
    Start(None, Load::Paused),
    Start(Some(Age::Fresh), Load::Idle),
    Start(Some(Age::Due), Load::Idle),
    Start(Some(Age::Due), Load::Loading),
    Start(Some(Age::Stale), Load::Idle),
    Start(Some(Age::Stale), Load::Marked),
    Start(Some(Age::Stale), Load::Loading),
    Start(Some(Age::Stale), Load::Overdue),
    Start(Some(Age::Stale), Load::BackingOff),
    Start(Some(Age::Gone), Load::Idle),
    Start(Some(Age::Gone), Load::Loading),
];

pub fn models() -> Vec<Model> {
    [triples(), sequences(), two_loads()].into_iter().chain(STARTS.map(pairs)).flatten().collect()
}

/// Every call that `thread` can make from `start`.
fn calls(start: Start, thread: usize) -> Vec<Op> {
    let caller = CALLERS[thread];
    let mut ops =
        vec![Op::Get, Op::Claim(caller), Op::Mark, Op::Insert(caller), Op::Invalidate, Op::Evict];
    ops.extend(start.has_waiters().then_some(Op::Wait(JOINED[thread])));
    for lease in start.has_holder().then_some(HOLDER).into_iter().chain([SUPERSEDED[thread]]) {
        ops.extend([Op::Publish, Op::Fail, Op::Drop, Op::Renew].map(|op| op(lease)));
    }
    ops
}

fn pairs(start: Start) -> Vec<Model> {
    let mut models = Vec::new();
    for (index, first) in calls(start, 0).into_iter().enumerate() {
        for second in calls(start, 1).into_iter().skip(index) {
            // Ending a lease consumes it, so two threads can share one only to renew it.
            let share_a_lease = first.name() == Some(HOLDER) && second.name() == Some(HOLDER);
            if !share_a_lease || first == Op::Renew(HOLDER) {
                models.push(model("pair", start, &[&[first], &[second]]));
            }
        }
    }
    models
}

fn triples() -> Vec<Model> {
    use Op::*;
    let [a, b, c] = CALLERS;
    let stale = |load| Start(Some(Age::Stale), load);
    let (fresh, cold) = (Start(Some(Age::Fresh), Load::Idle), Start(None, Load::Loading));
    let races = [
        (stale(Load::Idle), [Claim(a), Claim(b), Claim(c)]),
        (stale(Load::Overdue), [Claim(a), Claim(b), Renew(HOLDER)]),
        (stale(Load::Loading), [Claim(a), Claim(b), Drop(HOLDER)]),
        (stale(Load::Loading), [Get, Mark, Publish(HOLDER)]),
        (cold, [Wait(JOINED[0]), Wait(JOINED[1]), Publish(HOLDER)]),
        (cold, [Wait(JOINED[0]), Invalidate, Fail(HOLDER)]),
        (fresh, [Get, Insert(b), Insert(c)]),
    ];
    let too_long = [
        (stale(Load::Overdue), [Claim(a), Claim(b), Publish(HOLDER)]),
        (Start(None, Load::Idle), [Claim(a), Claim(b), Claim(c)]),
        (stale(Load::Idle), [Claim(a), Insert(b), Mark]),
        (stale(Load::Overdue), [Claim(a), Invalidate, Publish(HOLDER)]),
        (stale(Load::Loading), [Claim(a), Insert(b), Fail(HOLDER)]),
        (stale(Load::Loading), [Insert(a), Invalidate, Publish(HOLDER)]),
        (cold, [Wait(JOINED[0]), Insert(b), Publish(HOLDER)]),
        (cold, [Claim(a), Invalidate, Publish(HOLDER)]),
        (fresh, [Get, Insert(b), Invalidate]),
    ];
    let triple = |(start, [a, b, c]): (_, [Op; 3])| model("triple", start, &[&[a], &[b], &[c]]);
    races.map(triple).into_iter().chain(too_long.map(|race| triple(race).bounded(2))).collect()
}

/// An old result never replaces a newer one, and neither outlives an invalidation.
fn two_loads() -> Vec<Model> {
    use Op::*;
    let mut models = Vec::new();
    for value in [None, Some(Age::Stale)] {
        let start = Start(value, Load::TakenOver);
        for (own, other) in [(HOLDER, SUCCESSOR), (SUCCESSOR, HOLDER)] {
            let mut ops = vec![Get, Claim(CALLERS[1]), Mark, Insert(CALLERS[1]), Invalidate];
            ops.extend([Fail(other), Drop(other), Renew(other)]);
            ops.extend((own == HOLDER).then_some(Publish(other)));
            ops.extend(value.is_none().then_some(Wait(JOINED[1])));
            let family = if own == HOLDER { "older result" } else { "newer result" };
            models.extend(ops.iter().map(|&op| model(family, start, &[&[Publish(own)], &[op]])));
        }
        let both = [Publish(HOLDER), Publish(SUCCESSOR)];
        models.push(model("both results", start, &[&both, &[Invalidate, Get]]).bounded(3));
    }
    models
}

/// What a call leaves for the same thread's next call to see.
fn sequences() -> Vec<Model> {
    use Op::*;
    let [a, b, _] = CALLERS;
    let mut models = Vec::new();
    for value in [None, Some(Age::Stale)] {
        let mut add = |load, first: &[Op], second: &[Op]| {
            let model = model("sequence", Start(value, load), &[first, second]);
            let is_too_long = value.is_none() && load == Load::Overdue;
            models.push(if is_too_long { model.bounded(3) } else { model });
        };
        add(Load::Idle, &[Claim(a), Publish(a)], &[Claim(b)]);
        add(Load::Overdue, &[Claim(a), Publish(a)], &[Publish(HOLDER)]);
        add(Load::Loading, &[Claim(a), Publish(a)], &[Drop(HOLDER)]);
        add(Load::Loading, &[Claim(a), Fail(a)], &[Fail(HOLDER)]);
        add(Load::Loading, &[Get, Get], &[Publish(HOLDER)]);
        for change in [Invalidate, Mark, Insert(a)] {
            add(Load::Loading, &[change, Get], &[Publish(HOLDER)]);
            add(Load::Loading, &[change, Claim(a)], &[Publish(HOLDER)]);
        }
    }
    models
}
