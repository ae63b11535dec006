//! Equal cells carved from larger chunks, so that entries pack whole cache lines.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

const FIRST_CHUNK_BYTES: usize = 256;
const LARGEST_CHUNK_BYTES: usize = 32 * 1024;
const CACHE_LINE: usize = 64;
/// Moving entries is worth it for this much. The models and fuzzers get there with few.
const SPARSE_BYTES: usize =
    if cfg!(any(herdless_loom, fuzzing)) { 2048 } else { 8 * LARGEST_CHUNK_BYTES };

/// The memory for one entry.
pub(super) type CellPtr = NonNull<u8>;

struct Chunk {
    start: CellPtr,
    layout: Layout,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        unpoison(self.start, self.layout.size());
        // SAFETY: allocated in `grow` with this layout. A chunk is dropped only
        // when all its cells are free, or with the whole arena.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// Free cells of one size, and some chunks. A cell may sit in another slab than
/// its chunk does, so the slabs of an arena are dropped together.
#[derive(Default)]
pub(super) struct Slab {
    pub free: Vec<CellPtr>,
    chunks: Vec<Chunk>,
    bytes: usize,
    /// How many free cells the last trim could not give back.
    stranded: usize,
}

impl Slab {
    /// Adds a chunk about as large as the `held` bytes that the arena has so far.
    pub fn grow(&mut self, cell: Layout, held: usize) {
        let bytes = (self.bytes + held).clamp(FIRST_CHUNK_BYTES, LARGEST_CHUNK_BYTES);
        let cells = (bytes / cell.size()).max(1);
        let layout = Layout::from_size_align(cells * cell.size(), cell.align().max(CACHE_LINE))
            .expect("a chunk is one valid cell, or a few kilobytes");
        // SAFETY: a cell holds at least a state word, so the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        poison(start, layout.size());
        self.chunks.push(Chunk { start, layout });
        self.bytes += layout.size();
        // SAFETY: each offset is inside the chunk.
        self.free.extend((0..cells).rev().map(|i| unsafe { start.add(i * cell.size()) }));
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether most of its chunks' cells are free.
    pub fn is_sparse(&self, cell: Layout) -> bool {
        self.free.len() * cell.size() > SPARSE_BYTES.max(self.bytes / 2)
    }

    /// Moves up to `count` free cells to `other`.
    pub fn give(&mut self, count: usize, other: &mut Self) {
        other.free.extend(self.free.drain(self.free.len().saturating_sub(count)..));
    }

    pub fn give_all(&mut self, other: &mut Self) {
        other.free.extend(std::mem::take(&mut self.free));
        other.chunks.extend(std::mem::take(&mut self.chunks));
        other.bytes += std::mem::take(&mut self.bytes);
    }

    /// Frees the chunks whose cells are all here, if enough has changed to pay
    /// for the sort.
    ///
    /// # Safety
    /// `cell` is the layout that the chunks grew with, and `free` lists only unused cells, once.
    pub unsafe fn trim(&mut self, cell: Layout) {
        let (free, total) = (self.free.len(), self.bytes / cell.size());
        self.stranded = self.stranded.min(free);
        let has_grown = free - self.stranded > total.saturating_sub(free) / 16;
        if free <= total / 8 || !has_grown {
            return;
        }
        self.free.sort_unstable();
        self.chunks.sort_unstable_by_key(|chunk| chunk.start);
        let mut kept = Vec::new();
        let mut rest = &self.free[..];
        self.chunks.retain(|chunk| {
            let (start, size) = (chunk.start.addr().get(), chunk.layout.size());
            let first = rest.partition_point(|cell| cell.addr().get() < start);
            let end = rest.partition_point(|cell| cell.addr().get() < start + size);
            let in_use = (end - first) * cell.size() < size;
            kept.extend_from_slice(&rest[..if in_use { end } else { first }]);
            rest = &rest[end..];
            self.bytes -= if in_use { 0 } else { size };
            in_use
        });
        kept.extend_from_slice(rest);
        kept.shrink_to_fit();
        self.chunks.shrink_to_fit();
        self.stranded = kept.len();
        self.free = kept;
    }
}

/// Under AddressSanitizer, makes any access to a free cell an error.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn poison(_cell: CellPtr, _size: usize) {
    #[cfg(herdless_asan)]
    __asan_poison_memory_region(_cell, _size);
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn unpoison(_cell: CellPtr, _size: usize) {
    #[cfg(herdless_asan)]
    __asan_unpoison_memory_region(_cell, _size);
}

#[cfg(herdless_asan)]
unsafe extern "C" {
    safe fn __asan_poison_memory_region(start: CellPtr, size: usize);
    safe fn __asan_unpoison_memory_region(start: CellPtr, size: usize);
}
