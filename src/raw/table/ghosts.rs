//! Room beside each bucket for the eviction policy's notes on keys that have left it.

use std::sync::atomic::{AtomicU64, Ordering};

/// Eight notes of 32 bits, newest first. Their halves lie apart, so that a search reads only one row.
#[derive(Clone, Default)]
#[repr(align(32))]
pub(crate) struct GhostSet {
    pub upper: Row,
    pub lower: Row,
}

/// Eight *ways* of 16 bits. Relaxed, and outside the shim: a lost or torn note costs only accuracy.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Row([AtomicU64; 2]);

impl Row {
    /// The first way is in the lowest bits.
    #[inline]
    fn load(&self) -> u128 {
        let [low, high] = self.0.each_ref().map(|word| u128::from(word.load(Ordering::Relaxed)));
        low | high << 64
    }

    #[inline]
    fn store(&self, ways: u128) {
        self.0[0].store(ways as u64, Ordering::Relaxed);
        self.0[1].store((ways >> 64) as u64, Ordering::Relaxed);
    }

    /// The first way that has `wanted` in the bits of `mask`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn find(&self, mask: u16, wanted: u16) -> Option<u32> {
        native::find(self, mask, wanted)
    }

    /// Takes one out, and moves the later ones forward.
    #[inline]
    pub fn remove(&self, way: u32) -> u16 {
        let (ways, earlier) = (self.load(), (1 << (16 * way)) - 1);
        self.store(ways & earlier | ways >> 16 & !earlier);
        (ways >> (16 * way)) as u16
    }

    /// Moves the others back by one way. If it `keeps_last`, the seventh is lost instead of the eighth.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push(&self, first: u16, keeps_last: bool) {
        native::push(self, first, keeps_last);
    }
}

impl Clone for Row {
    fn clone(&self) -> Self {
        let copy = Self::default();
        copy.store(self.load());
        copy
    }
}

#[cfg(not(all(target_arch = "x86_64", target_pointer_width = "64", not(miri))))]
use portable as native;

#[cfg(any(test, not(all(target_arch = "x86_64", target_pointer_width = "64", not(miri)))))]
mod portable {
    use super::Row;

    const EACH_WAY: u128 = u128::MAX / 0xffff;

    #[inline]
    pub fn find(row: &Row, mask: u16, wanted: u16) -> Option<u32> {
        let difference =
            row.load() & (EACH_WAY * u128::from(mask)) ^ (EACH_WAY * u128::from(wanted));
        // Taking one from each way sets the top bit of the first that is zero.
        let same = difference.wrapping_sub(EACH_WAY) & !difference & (EACH_WAY << 15);
        (same != 0).then_some(same.trailing_zeros() / 16)
    }

    #[inline]
    pub fn push(row: &Row, first: u16, keeps_last: bool) {
        let (ways, kept) = (row.load(), if keeps_last { 0xffff << 112 } else { 0 });
        row.store((ways << 16 | u128::from(first)) & !kept | ways & kept);
    }
}

#[cfg(all(target_arch = "x86_64", target_pointer_width = "64", not(miri)))]
mod native {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use super::Row;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load(row: &Row) -> __m128i {
        let ways;
        // SAFETY: the row is aligned, and only atomics and this module touch it. Any bits are valid,
        // so a load that races with a store may be torn.
        unsafe {
            asm!(
                "movdqa {}, [{}]",
                out(xmm_reg) ways,
                in(reg) row,
                options(readonly, nostack, preserves_flags),
            );
        }
        ways
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn find(row: &Row, mask: u16, wanted: u16) -> Option<u32> {
        let ways = load(row);
        // SAFETY: every x86-64 has SSE2, and these touch no memory.
        let same = unsafe {
            let masked = _mm_and_si128(ways, _mm_set1_epi16(mask as i16));
            _mm_movemask_epi8(_mm_cmpeq_epi16(masked, _mm_set1_epi16(wanted as i16)))
        };
        (same != 0).then_some(same.trailing_zeros() / 2)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push(row: &Row, first: u16, keeps_last: bool) {
        let ways = load(row);
        // SAFETY: as in `find` and `load`.
        unsafe {
            let moved = _mm_insert_epi16::<0>(_mm_slli_si128::<2>(ways), first.into());
            let kept = _mm_slli_si128::<14>(_mm_cvtsi32_si128(-i32::from(keeps_last)));
            let new = _mm_or_si128(_mm_andnot_si128(kept, moved), _mm_and_si128(kept, ways));
            asm!("movdqa [{}], {}", in(reg) row, in(xmm_reg) new, options(nostack, preserves_flags));
        }
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_code_push_and_find_as_an_array_does() {
        type Kind = (fn(&Row, u16, bool), fn(&Row, u16, u16) -> Option<u32>);
        let kinds: [Kind; 2] = [(native::push, native::find), (portable::push, portable::find)];
        for (push, find) in kinds {
            let (mut rng, row, mut ways) = (fastrand::Rng::with_seed(7), Row::default(), [0; 8]);
            for _ in 0..10_000 {
                let [new, wanted] = [(); 2].map(|()| rng.u16(..) & 0x80c9);
                let keeps_last = rng.bool();
                ways[..if keeps_last { 7 } else { 8 }].rotate_right(1);
                ways[0] = new;
                push(&row, new, keeps_last);
                assert_eq!(std::array::from_fn(|way| (row.load() >> (16 * way)) as u16), ways);
                let first = ways.iter().position(|way| way & !7 == wanted & !7);
                assert_eq!(find(&row, !7, wanted & !7), first.map(|way| way as u32));
                if let Some(way) = first.filter(|_| rng.bool()) {
                    assert_eq!(row.remove(way as u32), std::mem::take(&mut ways[way]));
                    ways[way..].rotate_left(1);
                }
            }
        }
    }
}
