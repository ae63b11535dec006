//! Who takes part, and what each can do.

use crate::common::driver::Entrant;
use crate::common::paired::{BASELINE, FAR, NEAR};
use crate::common::quick;
pub use crate::common::quick::QUICK_CACHE;
use crate::{moka_contender, peers};

pub const HERDLESS: &str = "herdless";
pub const COUNTING: &str = "count_hits";
pub const RECENCY: &str = "Recency";
pub const MOKA: &str = moka_contender::ENTRANT.name;
pub const FOYER: &str = "foyer";
pub const TINYUFO: &str = "TinyUFO";
pub const SCC: &str = "scc";
pub const PAPAYA: &str = "papaya";
pub const DASHMAP: &str = "dashmap";
pub const LRU: &str = "LRU";

/// Every column that a table can have, in order.
pub const COLUMNS: [&str; 14] = [
    HERDLESS,
    NEAR,
    FAR,
    COUNTING,
    RECENCY,
    QUICK_CACHE,
    MOKA,
    FOYER,
    TINYUFO,
    SCC,
    PAPAYA,
    DASHMAP,
    LRU,
    BASELINE,
];

/// False for the maps, which never evict.
pub fn is_bounded(name: &str) -> bool {
    !matches!(name, PAPAYA | DASHMAP)
}

/// False for the columns that hold part of herdless's figure.
pub fn is_whole(column: &str) -> bool {
    !matches!(column, NEAR | FAR)
}

/// False for herdless under any setting, and for the column of quick_cache's own speed.
pub fn is_peer(column: &str) -> bool {
    !matches!(column, HERDLESS | COUNTING | RECENCY | BASELINE | NEAR | FAR)
}

pub const PEERS: [Entrant; 7] = [
    quick::ENTRANT,
    moka_contender::ENTRANT,
    Entrant { name: FOYER, numbers: peers::foyer, text: peers::foyer },
    Entrant { name: TINYUFO, numbers: peers::tinyufo, text: peers::tinyufo },
    Entrant { name: SCC, numbers: peers::scc, text: peers::scc },
    Entrant { name: PAPAYA, numbers: peers::papaya, text: peers::papaya },
    Entrant { name: DASHMAP, numbers: peers::dashmap, text: peers::dashmap },
];
