//! The fuzz targets. They share one cache type, so the engine is compiled once.

pub mod futures;
pub mod model;
pub mod snapshot;
pub mod table;

use std::fmt;
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use arbitrary::{Arbitrary, Unstructured};

pub type Key = u16;
pub type Cache = herdless::Cache<Key, Value, Collider>;

/// A setup, and as many steps as the rest of the input holds.
#[derive(Debug)]
pub struct Script<Setup, Step> {
    pub setup: Setup,
    pub steps: Vec<Step>,
}

impl<'a, Setup: Arbitrary<'a>, Step: Arbitrary<'a>> Arbitrary<'a> for Script<Setup, Step> {
    fn arbitrary(input: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        // The cache draws its jitter from this generator, and a run must repeat.
        fastrand::seed(0);
        let (setup, mut steps) = (input.arbitrary()?, Vec::new());
        while !input.is_empty() {
            steps.push(input.arbitrary()?);
        }
        Ok(Self { setup, steps })
    }
}

/// A value that can be told from every other.
#[derive(Clone)]
pub struct Value {
    id: u32,
    weight: u32,
    _alive: Arc<()>,
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.id)
    }
}

/// Makes values, and knows how many are alive.
#[derive(Default)]
struct Mint {
    last_id: u32,
    alive: Arc<()>,
}

impl Mint {
    fn value(&mut self, weight: u32) -> Value {
        self.last_id += 1;
        Value { id: self.last_id, weight, _alive: self.alive.clone() }
    }

    fn assert_all_dropped(&self) {
        assert_eq!(Arc::strong_count(&self.alive), 1, "values leaked, or were dropped twice");
    }
}

/// A hasher whose output varies only in the bits of `varying`. The table takes the shard, the
/// fingerprint and the bucket from different bits, so any of them can be made to collide.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Collider {
    varying: u32,
    fixed: u32,
}

impl BuildHasher for Collider {
    type Hasher = Colliding;

    fn build_hasher(&self) -> Colliding {
        Colliding { bits: *self, state: 0 }
    }
}

pub struct Colliding {
    bits: Collider,
    state: u32,
}

impl Hasher for Colliding {
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.state = (self.state ^ u32::from(byte)).wrapping_mul(0x2c1b_3c6d).rotate_left(15);
        }
    }

    fn finish(&self) -> u64 {
        /// Undoes the multiplication with which the cache spreads a weak hash.
        const UNSPREAD: u64 = 0xf1de_83e1_9937_733d;
        let Collider { varying, fixed } = self.bits;
        (u64::from(self.state & varying | fixed & !varying) << 32).wrapping_mul(UNSPREAD)
    }
}

fn builder(hasher: Collider, weighted: bool) -> herdless::Builder<Key, Value, Collider> {
    let builder = herdless::Cache::builder(1).hasher(hasher);
    if weighted { builder.weigher(|_, value: &Value| value.weight) } else { builder }
}
