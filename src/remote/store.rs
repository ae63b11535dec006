//! The contract between a fleet and its server.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use super::Error;
use super::transport::Driver;

/// A server that holds one value and one lease under each name.
///
/// - Methods block. They run on the fleet's own threads, never on a caller's, and should give
///   up after about the fleet's timeout.
/// - Each method is atomic on the server, and leases run out by the server's clock.
/// - Names and channels are at most 200 bytes of printable ASCII, with no spaces.
/// - An owner is a random, nonzero token that stands for one attempt to hold one lease.
/// - A lease lasts between 10 ms and 24 hours. It may be rounded up, never down.
/// - A store may forget any value or lease at any time, which costs only a load. If it can go back
///   to older data, as from a snapshot, [`unverified_ttl`](super::FleetBuilder::unverified_ttl)
///   bounds how long an invalidated value is then served.
///
/// Each call occupies one of the fleet's [threads](super::FleetBuilder::threads) until it returns.
/// Only the built-in stores send requests in batches, and not when another store wraps them.
pub trait Store: Send + Sync + 'static {
    /// Reads the value, whether or not somebody holds the lease.
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error>;

    /// Gives `owner` the lease unless another owner holds it, and says whether it did.
    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error>;

    /// Makes the lease end `lease` from now if `owner` still holds it, and says whether it did.
    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error>;

    /// Frees the lease if `owner` still holds it, and says whether it did. The value stays.
    fn release(&self, name: &str, owner: u128) -> Result<bool, Error>;

    /// Stores `value`, which is never empty, and frees the lease, if `owner` still holds it,
    /// and says whether it did.
    ///
    /// The value should be kept for `keep`, which is nonzero and may be `Duration::MAX`.
    /// Keeping it longer is harmless, since it carries its own deadlines.
    fn publish(&self, name: &str, owner: u128, value: &[u8], keep: Duration)
    -> Result<bool, Error>;

    /// Removes the value and the lease, whoever holds it, and then sends `notice` to the
    /// listeners of `channel`, if this store has any. The notice must be sent even if there was
    /// nothing to remove.
    ///
    /// After an error of kind `Unavailable` this is retried until it succeeds, and after any other
    /// four times.
    fn invalidate(&self, name: &str, channel: &str, notice: &[u8]) -> Result<(), Error>;

    /// Passes the notices on `channel` to `listener`, until that returns `Break` or the
    /// subscription fails. Each shared cache calls this on a thread of its own.
    ///
    /// Return an error as soon as a notice may have been missed. The cache then marks its copies
    /// stale, and calls this again after a pause. Once it returns `Ok` it is not called again. The
    /// default does so at once, which suits a store that has no notices.
    fn listen(
        &self,
        channel: &str,
        listener: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let _ = (channel, listener);
        Ok(())
    }

    /// How a built-in store, passed as a `dyn Store`, is recognised. Not part of the API.
    #[doc(hidden)]
    fn built_in_driver(&self) -> Option<BuiltInDriver> {
        None
    }
}

/// No other crate can name or make one.
#[expect(missing_debug_implementations)]
pub struct BuiltInDriver(pub(super) Arc<dyn Driver>);

/// What [`Store::listen`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The subscription is in place, and no notice will be missed from now on. Report this first.
    /// Repeat it about once a second while no notice comes, so that the listener can ask to stop.
    Listening,
    /// The notice of one [`Store::invalidate`].
    Notice(&'a [u8]),
}
