//! The public calls. Each checks its settings or hashes its key, and hands the work down.

/// The whole body of an async loading call, given its `AnswerOrFuture`. With `value:` it is given
/// the value of a hit or else an `AnswerOrFuture`, and returns a plain value.
///
/// A macro, because a function's future would need room for the early answer, and so for a `V`.
macro_rules! finish {
    (value: $hit_or_miss:expr) => {{
        let rest = match $hit_or_miss {
            Ok(value) => return Ok(value),
            Err(Ok(answer)) => return answer.map(|served| served.value),
            Err(Err(rest)) => rest,
        };
        rest.await.map(|served| served.value)
    }};
    ($answer_or_future:expr) => {{
        let rest = match $answer_or_future {
            Ok(answer) => return answer,
            Err(rest) => rest,
        };
        rest.await
    }};
}

#[cfg(doctest)]
mod bounds;
pub(crate) mod builder;
pub(crate) mod cache;
pub(crate) mod entry;
pub(crate) mod hash;
pub(crate) mod key;
pub(crate) mod loading;
