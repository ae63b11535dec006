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
/// - A store may forget any value or lease at any time, which costs a load. It should forget
///   last what it was asked to keep longest, because the record of a tag's invalidation is such
///   a value.
///
/// Each request takes one of the fleet's [threads](super::FleetBuilder::threads) while it runs.
/// Only the built-in stores are pipelined, and only while no other store wraps them.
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
    /// listeners of `channel`, if this store has any.
    fn invalidate(&self, name: &str, channel: &str, notice: &[u8]) -> Result<(), Error>;

    /// Reports the notices on `channel` until `listener` breaks or the subscription fails.
    ///
    /// Return an error as soon as a notice may have been missed: local copies are then checked
    /// again and the method is called again. Returning `Ok` ends the listening for good, which
    /// is what the default does, for stores that have no notices.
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
    /// No notice will be missed from now on. Report it first, and again every second or so
    /// while the channel is quiet, which lets the listener stop.
    Listening,
    /// The notice of one [`Store::invalidate`].
    Notice(&'a [u8]),
}
