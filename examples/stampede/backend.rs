//! A stand-in for a database, which counts what reaches it.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub const QUERY_TIME: Duration = Duration::from_millis(40);
pub const FAILURE_TIME: Duration = Duration::from_millis(1);
pub const HANG_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Row {
    pub read_at: Instant,
}

#[derive(Debug)]
pub struct Refused;

#[derive(Clone, Copy, Default)]
pub enum Health {
    /// Answers at once, to fill a cache before the measurement.
    #[default]
    Instant,
    Normal,
    Down,
    FirstQueryHangs,
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub queries: usize,
    pub most_at_once: usize,
    running: usize,
}

#[derive(Clone, Default)]
pub struct Backend(Arc<Mutex<(Health, Load)>>);

impl Backend {
    /// Starts the counts anew.
    pub fn reset(&self, health: Health) {
        *self.0.lock() = (health, Load::default());
    }

    pub fn load(&self) -> Load {
        self.0.lock().1
    }

    pub fn query(&self) -> Result<Row, Refused> {
        let (health, is_first) = {
            let (health, load) = &mut *self.0.lock();
            load.queries += 1;
            load.running += 1;
            load.most_at_once = load.most_at_once.max(load.running);
            (*health, load.queries == 1)
        };
        thread::sleep(match health {
            Health::Instant => Duration::ZERO,
            Health::Down => FAILURE_TIME,
            Health::FirstQueryHangs if is_first => HANG_TIME,
            Health::Normal | Health::FirstQueryHangs => QUERY_TIME,
        });
        self.0.lock().1.running -= 1;
        match health {
            Health::Down => Err(Refused),
            _ => Ok(Row { read_at: Instant::now() }),
        }
    }
}
