//! How far apart two threads' cores are just now.
//!
//! A host may move a virtual machine's cores every few seconds, between ones that share a cache
//! and ones that do not. That changes what a shared cache line costs, several times over.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Cores are near if a cache line goes from one to the other in less than this.
const FAR_FROM: Duration = Duration::from_nanos(120);
const ROUND_TRIPS: u32 = 32;
const RALLIES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distance {
    Near,
    Far,
}

/// One measurement, in which one thread calls `serve` and another `answer`.
/// Relaxed: the count is all that they exchange.
#[derive(Default)]
#[repr(align(128))]
pub struct PingPong(AtomicU32);

impl PingPong {
    /// `None` if the threads did not run at the same time.
    pub fn serve(&self) -> Option<Distance> {
        let give_up = Instant::now() + Duration::from_millis(2);
        let rally = |number| {
            let start = Instant::now();
            for trip in number * ROUND_TRIPS..(number + 1) * ROUND_TRIPS {
                self.0.store(2 * trip + 1, Relaxed);
                for spins in 1u32.. {
                    if self.0.load(Relaxed).is_multiple_of(2) {
                        break;
                    } else if spins % 4096 == 0 && Instant::now() > give_up {
                        return None;
                    }
                }
            }
            Some(start.elapsed() / (2 * ROUND_TRIPS))
        };
        let quickest = (0..RALLIES).map_while(rally).min();
        self.0.store(u32::MAX, Relaxed);
        quickest.map(|one_way| if one_way < FAR_FROM { Distance::Near } else { Distance::Far })
    }

    pub fn answer(&self) {
        loop {
            match self.0.load(Relaxed) {
                u32::MAX => return,
                count if count % 2 == 1 => {
                    _ = self.0.compare_exchange(count, count + 1, Relaxed, Relaxed);
                }
                // No pause, which would add its own length to the time.
                _ => {}
            }
        }
    }
}
