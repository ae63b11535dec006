//! One thread that does every cache's upkeep once a second, while there are caches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::runtime::util::contain_panic;

const PERIOD: Duration = Duration::from_secs(1);

type Chore = Arc<dyn Fn() + Send + Sync>;

struct Rota {
    chores: BTreeMap<u64, Chore>,
    serial: u64,
    has_thread: bool,
}

static ROTA: Mutex<Rota> =
    Mutex::new(Rota { chores: BTreeMap::new(), serial: 0, has_thread: false });

/// Takes its chore off the rota when dropped.
pub(crate) struct Registration(u64);

pub(crate) fn register(chore: impl Fn() + Send + Sync + 'static) -> Registration {
    let mut rota = ROTA.lock();
    rota.serial += 1;
    let serial = rota.serial;
    rota.chores.insert(serial, Arc::new(chore));
    // A model schedules all of its threads itself.
    if !rota.has_thread && !cfg!(herdless_loom) {
        // If no thread can start, the next cache tries again.
        rota.has_thread = thread::Builder::new().name("herdless-upkeep".into()).spawn(run).is_ok();
    }
    Registration(serial)
}

fn run() {
    loop {
        thread::sleep(PERIOD);
        let mut rota = ROTA.lock();
        if rota.chores.is_empty() {
            rota.has_thread = false;
            return;
        }
        let chores: Vec<Chore> = rota.chores.values().cloned().collect();
        drop(rota);
        for chore in chores {
            contain_panic(|| chore());
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Bound to a name so that the chore is dropped after the lock.
        let _chore = ROTA.lock().chores.remove(&self.0);
    }
}
