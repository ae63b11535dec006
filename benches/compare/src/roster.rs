//! Who takes part, and what each can do.

use std::sync::Arc;

use crate::common::driver::{Build, Op};
use crate::common::rivals;
use crate::{Ours, peers};

pub const HERDLESS: &str = "herdless";
pub const COUNTING: &str = "count_hits";
pub const QUICK_CACHE: &str = "quick_cache";
pub const MOKA: &str = "moka";
pub const FOYER: &str = "foyer";
pub const TINYUFO: &str = "TinyUFO";
pub const SCC: &str = "scc";
pub const PAPAYA: &str = "papaya";
pub const DASHMAP: &str = "dashmap";

/// Every column that a table can have, in order.
pub const NAMES: [&str; 9] =
    [HERDLESS, COUNTING, QUICK_CACHE, MOKA, FOYER, TINYUFO, SCC, PAPAYA, DASHMAP];

#[derive(Clone, Copy)]
pub struct Entrant {
    pub name: &'static str,
    /// With `u64` keys and values.
    pub numbers: Build<u64>,
    /// With `String` keys and `Arc` values.
    pub strings: Option<Build<String>>,
}

/// False for the maps, which never evict.
pub fn is_bounded(name: &str) -> bool {
    !matches!(name, PAPAYA | DASHMAP)
}

impl Entrant {
    pub fn supports(&self, op: Op) -> bool {
        match op {
            Op::Get | Op::Insert | Op::Mixed => true,
            Op::GetThenInsert => is_bounded(self.name),
            Op::GetOrLoad => matches!(self.name, HERDLESS | QUICK_CACHE | MOKA),
            Op::Pinned => matches!(self.name, HERDLESS | PAPAYA),
            Op::Batch | Op::BatchVec => self.name == HERDLESS,
        }
    }
}

pub fn all(ours: Ours) -> Vec<Entrant> {
    macro_rules! peer {
        ($name:expr, $module:ident :: $build:ident) => {
            Entrant {
                name: $name,
                numbers: $module::$build::<u64, u64>,
                strings: Some($module::$build::<String, Arc<u64>>),
            }
        };
    }
    vec![
        Entrant { name: HERDLESS, numbers: ours.numbers, strings: ours.strings },
        peer!(QUICK_CACHE, rivals::quick_cache),
        peer!(MOKA, rivals::moka),
        peer!(FOYER, peers::foyer),
        peer!(TINYUFO, peers::tinyufo),
        peer!(SCC, peers::scc),
        peer!(PAPAYA, peers::papaya),
        peer!(DASHMAP, peers::dashmap),
    ]
}
