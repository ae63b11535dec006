//! Who goes on with an abandoned load.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::task::Poll;

use herdless::LoadOptions;
use herdless_shim::race;

use crate::Model;
use crate::fixture::{self, run_task, seconds};
use crate::polled::Polled;
use crate::succession::Succession;
use crate::token::Token;

const KEY: u32 = 0;

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("successor: three waiters", [2], || in_turn(None)).bounded(3),
        Model::showing("successor: three waiters, the first gives up", [1], || in_turn(Some(2)))
            .bounded(3),
        Model::showing("successor: cancel the leading task | two callers", [2], callers).bounded(2),
    ]
}

/// Each waiter's deadline is its number. Returns the one that claimed first.
fn in_turn(gives_up: Option<usize>) -> Option<usize> {
    let (succession, first) = (Succession::default(), Cell::new(None));
    let ranks = [0, 1, 2].map(|deadline| succession.enter(deadline));
    race(3, |thread| {
        let claims = gives_up != Some(thread);
        if claims {
            run_task(poll_fn(|context| {
                match succession.has_turn(ranks[thread], context.waker()) {
                    true => Poll::Ready(()),
                    false => Poll::Pending,
                }
            }));
            first.set(first.get().or(Some(thread)));
        }
        succession.leave(ranks[thread], claims);
    })?;
    first.get()
}

/// Returns the timeout of the caller that loaded, which is the value that both get.
fn callers() -> Option<u32> {
    let ((cache, _), key) = (fixture::warm(fixture::builder(1000), 2), Token::new(KEY));
    let leader = Polled::waiting(cache.get_or_load_async(&key, pending::<Result<Token, ()>>));
    let [patient, hurried] = [2, 1].map(|timeout| {
        let options = LoadOptions::new().timeout(seconds(timeout.into()));
        let load = move |_| async move { Ok::<_, ()>(Token::new(timeout).into()) };
        Polled::waiting(cache.get_or_load_with_async(&key, options, load))
    });
    let (leader, callers) =
        (Cell::new(Some(leader)), [patient, hurried].map(|it| Cell::new(Some(it))));
    let values = race(2, |thread| {
        if thread == 1 {
            drop(leader.take());
        }
        callers[thread].take().unwrap().finish().ok().map(|served| served.value.label())
    })?;
    assert_eq!(values[0], values[1]);
    values[0]
}
