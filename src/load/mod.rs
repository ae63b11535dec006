//! Loading, written once for every kind of call, on top of the engine's claim.
//!
//! Each file imports only from those below it:
//!
//! | File | Job |
//! |---|---|
//! | `plain` | `get_or_load` with no options |
//! | `manual`, `caller`, `background` | Who runs a load: the user by hand, the caller, or a task |
//! | `batch`, `task` | The tasks that run background loads |
//! | `fast` | The usual miss, which takes the same steps with nothing to wait for |
//! | `drive` | Moves the keys of a call along, on a thread or a task |
//! | `call` | What a call asks for, and how it claims a key |
//! | `key_call` | One key of a call, as a state machine with no I/O |
//! | `start`, `run`, `consult`, `job` | From a won lease to its loader, and on to its end |
//! | `lease`, `permit` | The guards that end a lease and free a permit |
//! | `host` | What a load needs of its cache |
//! | `backend` | The cap, its queue, and what the cache knows of its backend |
//! | `waits`, `running` | Which loaders wait for which |

mod backend;
mod background;
mod batch;
mod call;
mod caller;
mod consult;
mod drive;
mod fast;
mod host;
mod job;
mod key_call;
mod lease;
mod manual;
mod options;
mod permit;
mod plain;
mod run;
mod running;
mod shutdown;
mod start;
mod task;
#[allow(dead_code, reason = "a build without a shared tier has no implementation")]
pub(crate) mod tier;
mod waits;

pub(crate) use background::Background;
pub(crate) use batch::Batcher;
pub(crate) use call::{AnswerOrFuture, Call, NowOrLater, Target};
pub(crate) use caller::in_order;
#[allow(unused_imports, reason = "only a shared tier uses it")]
pub(crate) use host::EngineHandle;
pub(crate) use host::{Core, LoadSettings};
pub(crate) use key_call::{AcceptedAbsence, Answer};
pub use manual::{Claim, Lease, Waiter};
pub use options::LoadOptions;
pub(crate) use running::{is_running, new_id};
pub(crate) use task::{Loading, OnFailure, OwnedLoad};
