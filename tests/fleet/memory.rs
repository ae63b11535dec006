//! A store written as a user would write one, which lets the shared tests run with no server.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use herdless::remote::{Error, Store};

#[derive(Default)]
pub struct Memory(Mutex<HashMap<String, Slot>>);

#[derive(Default)]
struct Slot {
    value: Option<(Vec<u8>, Instant, Duration)>,
    lease: Option<(u128, Instant)>,
}

impl Memory {
    /// Applies `change` if `allowed` accepts the lease's present owner.
    fn update(
        &self,
        name: &str,
        allowed: impl FnOnce(Option<u128>) -> bool,
        change: impl FnOnce(&mut Slot),
    ) -> Result<bool, Error> {
        let mut slots = self.0.lock().unwrap();
        let slot = slots.entry(name.to_owned()).or_default();
        let holder = slot.lease.filter(|(_, end)| Instant::now() < *end).map(|(owner, _)| owner);
        Ok(allowed(holder).then(|| change(slot)).is_some())
    }
}

impl Store for Memory {
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let value = self.0.lock().unwrap().get(name).and_then(|slot| slot.value.clone());
        Ok(value.filter(|(_, stored, keep)| stored.elapsed() < *keep).map(|(value, ..)| value))
    }

    fn acquire(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        let take = |slot: &mut Slot| slot.lease = Some((owner, Instant::now() + lease));
        self.update(name, |holder| holder.is_none_or(|holder| holder == owner), take)
    }

    fn renew(&self, name: &str, owner: u128, lease: Duration) -> Result<bool, Error> {
        let extend = |slot: &mut Slot| slot.lease = Some((owner, Instant::now() + lease));
        self.update(name, |holder| holder == Some(owner), extend)
    }

    fn release(&self, name: &str, owner: u128) -> Result<bool, Error> {
        self.update(name, |holder| holder == Some(owner), |slot| slot.lease = None)
    }

    fn publish(
        &self,
        name: &str,
        owner: u128,
        value: &[u8],
        keep: Duration,
    ) -> Result<bool, Error> {
        let value = Some((value.to_vec(), Instant::now(), keep));
        self.update(
            name,
            |holder| holder == Some(owner),
            |slot| *slot = Slot { value, lease: None },
        )
    }

    fn invalidate(&self, name: &str, _channel: &str, _notice: &[u8]) -> Result<(), Error> {
        self.0.lock().unwrap().remove(name);
        Ok(())
    }
}
