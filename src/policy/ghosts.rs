//! An approximate memory of recent evictions, four bytes each.

const WAYS: usize = 8;
const ERA_BITS: u32 = 10;
const ERA_MASK: u32 = (1 << ERA_BITS) - 1;
const IDLE_MASK: u32 = (1 << 9) - 1;
const FINGERPRINT: u32 = !0 << 20;

/// What is remembered of an evicted entry.
#[derive(Clone, Copy)]
pub(super) struct Ghost {
    /// Eras since it was evicted.
    pub(super) gone: u32,
    /// Eras from its last use to its eviction.
    pub(super) idle: u32,
    pub(super) from_main: bool,
}

#[derive(Clone, Copy)]
#[repr(align(32))]
struct Set([u32; WAYS]);

pub(super) struct Ghosts {
    sets: Vec<Set>,
}

fn fingerprint(hash: u32) -> u32 {
    (hash.wrapping_mul(0x9E37_79B1) & FINGERPRINT).max(1 << 20)
}

impl Ghosts {
    pub(super) const fn new() -> Ghosts {
        Ghosts { sets: Vec::new() }
    }

    pub(super) fn fit(&mut self, residents: u32) {
        let wanted = residents as usize * 5 / 2 / WAYS + 1;
        if wanted.abs_diff(self.sets.len()) > self.sets.len() / 3 {
            self.sets = vec![Set([0; WAYS]); wanted];
        }
    }

    pub(super) fn is_allocated(&self) -> bool {
        !self.sets.is_empty()
    }

    #[inline]
    fn set(&mut self, hash: u32) -> Option<&mut [u32; WAYS]> {
        let index = (u64::from(hash) * self.sets.len() as u64) >> 32;
        self.sets.get_mut(index as usize).map(|set| &mut set.0)
    }

    #[inline]
    pub(super) fn record(&mut self, hash: u32, now: u32, idle: u32, from_main: bool) {
        if let Some(set) = self.set(hash) {
            set.copy_within(..WAYS - 1, 1);
            set[0] = fingerprint(hash)
                | u32::from(from_main) << 19
                | idle.min(IDLE_MASK) << ERA_BITS
                | now & ERA_MASK;
        }
    }

    #[inline]
    pub(super) fn take(&mut self, hash: u32, now: u32) -> Option<Ghost> {
        let set = self.set(hash)?;
        let way = set
            .iter()
            .position(|word| word & FINGERPRINT == fingerprint(hash))?;
        let word = set[way];
        set.copy_within(way + 1.., way);
        set[WAYS - 1] = 0;
        Some(Ghost {
            gone: now.wrapping_sub(word) & ERA_MASK,
            idle: word >> ERA_BITS & IDLE_MASK,
            from_main: word >> 19 & 1 == 1,
        })
    }
}
