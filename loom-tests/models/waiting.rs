//! The wait queue. No wait here times out by itself, so a lost wake-up is a deadlock.

use std::cell::Cell;
use std::time::Duration;

use herdless::{Clock, Waiter};
use herdless_shim::race;

use crate::Model;
use crate::fixture::{self, Bell, Cache, run_task, seconds};
use crate::signal::Signal;
use crate::token::Token;

const KEY: u32 = 0;
const VALUE: u32 = 7;

#[derive(Clone, Copy, Debug)]
enum Caller {
    Thread,
    Task,
}

impl Caller {
    fn wait(self, waiter: &Waiter<Token>) -> Option<u32> {
        let value = match self {
            Self::Thread => waiter.wait(),
            Self::Task => run_task(waiter.wait_async()),
        };
        value.map(|value| value.label())
    }
}

pub fn models() -> Vec<Model> {
    // The first real clock makes statics, and no execution may differ from the rest in that.
    Clock::precise();
    let mut models = vec![
        Model::showing("queue: finish | finish | park", [1, 2], two_finishers),
        Model::showing("queue: finish | join", [false, true], late_joiner),
        Model::showing("queue: finish | park | park and leave", [false, true], leaver),
        Model::showing("queue: finish | park again with another waker", [false, true], moved_task),
        Model::showing("queue: publish | thread on a real clock", [Some(VALUE)], || on_time(1)),
        Model::showing("queue: publish | two threads on a real clock", [Some(VALUE)], || {
            on_time(2)
        })
        .bounded(3),
    ];
    for caller in [Caller::Thread, Caller::Task] {
        let name = |others| format!("queue: {others} | {caller:?}").to_lowercase();
        models.extend([
            Model::showing(name("publish"), [Some(VALUE)], move || ending(caller, true, false)),
            Model::showing(name("deadline"), [None], move || ending(caller, false, true)),
            Model::showing(name("publish | deadline"), [None, Some(VALUE)], move || {
                ending(caller, true, true)
            })
            .bounded(3),
        ]);
    }
    models
}

/// Parks as a task does. `None` if it has to wait for `waker`.
fn poll(signal: &Signal<Token>, waker: std::task::Waker) -> Option<u32> {
    signal.poll(&mut None, &waker).map(Token::label)
}

fn two_finishers() -> Option<u32> {
    let (signal, (bell, waker)) = (Signal::new(), Bell::new());
    let answers = race(3, |thread| match thread as u32 {
        0 => poll(&signal, waker.clone()),
        value => signal.finish(Token::new(value)).then_some(value),
    })?;
    let result = signal.result().map(Token::label);
    assert_eq!(answers[1].xor(answers[2]), result, "one finisher wins");
    assert!(answers[0] == result || (answers[0].is_none() && bell.has_rung()));
    result
}

/// A finisher copies the value only if somebody has joined.
fn late_joiner() -> Option<bool> {
    let signal = Signal::new();
    let has_joined = race(2, |thread| {
        if thread == 1 {
            signal.finish_if_wanted(|| VALUE);
        }
        thread == 0 && signal.join()
    })?[0];
    assert_eq!(signal.result(), has_joined.then_some(&VALUE));
    Some(has_joined)
}

fn leaver() -> Option<bool> {
    let (signal, (bell, waker)) = (Signal::new(), Bell::new());
    let answers = race(3, |thread| {
        match thread {
            0 => return poll(&signal, waker.clone()),
            1 => {
                let mut seat = None;
                signal.poll(&mut seat, &Bell::new().1);
                signal.leave(seat);
            }
            _ => assert!(signal.finish(Token::new(VALUE))),
        }
        None
    })?;
    assert_eq!(bell.has_rung(), answers[0].is_none());
    Some(bell.has_rung())
}

fn moved_task() -> Option<bool> {
    let (signal, (bell, waker)) = (Signal::new(), Bell::new());
    let mut seat = None;
    assert!(signal.poll(&mut seat, &Bell::new().1).is_none());
    let answers = race(2, |thread| {
        if thread == 1 {
            return signal.finish(Token::new(VALUE)).then_some(VALUE);
        }
        signal.poll(&mut { seat }, &waker).map(Token::label)
    })?;
    assert_eq!(bell.has_rung(), answers[0].is_none());
    Some(bell.has_rung())
}

fn ending(caller: Caller, publishes: bool, times_out: bool) -> Option<Option<u32>> {
    let threads = 1 + usize::from(publishes) + usize::from(times_out);
    let (cache, clock) = fixture::warm(fixture::builder(1000).lease(seconds(1)), threads);
    let (lease, waiter) =
        (Cell::new(Some(fixture::lease(&cache, KEY))), fixture::waiter(&cache, KEY));
    let answers = race(threads, |thread| {
        match thread {
            0 => return caller.wait(&waiter),
            1 if publishes => assert!(lease.take()?.publish(Token::new(VALUE))),
            _ => clock.advance(seconds(1)),
        }
        None
    });
    Some(answers?[0])
}

/// Without a mock clock a thread parks on a path of its own.
fn on_time(waiters: usize) -> Option<Option<u32>> {
    let builder = fixture::builder(1000).lease(Duration::MAX).wait_timeout(Duration::MAX);
    let cache: Cache = builder.clock(Clock::precise()).build().unwrap();
    fixture::warm_up(&cache, waiters + 1);
    let (lease, waiter) =
        (Cell::new(Some(fixture::lease(&cache, KEY))), fixture::waiter(&cache, KEY));
    let answers = race(waiters + 1, |thread| match thread {
        0 => lease.take()?.publish(Token::new(VALUE)).then_some(VALUE),
        _ => Caller::Thread.wait(&waiter),
    })?;
    assert!(answers.iter().all(|answer| *answer == answers[0]));
    Some(answers[0])
}
