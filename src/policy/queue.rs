//! A FIFO queue that grows and shrinks in blocks, and can be purged a few nodes at a time.

use std::collections::VecDeque;

use super::node::Node;

/// A block is a 32nd of the queue, within these bounds. So there is little slack, and no long copy.
const BLOCK: (usize, usize) = (16, 4096);

/// A purge takes nodes from the front of `unchecked`, and puts the live ones at the back of
/// `checked`. The queue is the two in a row, so that keeps their order.
#[derive(Default)]
pub(super) struct Queue {
    checked: Blocks,
    unchecked: Blocks,
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.checked.len + self.unchecked.len == 0
    }

    #[inline]
    pub fn push(&mut self, nodes: &[Node]) {
        self.unchecked.push(nodes);
    }

    /// Moves up to `count` nodes from the front to the end of `out`.
    #[inline]
    pub fn take(&mut self, count: usize, out: &mut Vec<Node>) {
        let checked = count.min(self.checked.len);
        if checked > 0 {
            self.checked.take(checked, out);
        }
        self.unchecked.take(count - checked, out);
    }

    /// Undoes a `take`.
    pub fn put_back(&mut self, nodes: &[Node]) {
        if !nodes.is_empty() {
            self.checked.blocks.push_front(nodes.iter().copied().collect());
            self.checked.len += nodes.len();
        }
    }

    /// Takes the next nodes for a purge.
    pub fn take_unchecked(&mut self, count: usize, out: &mut Vec<Node>) {
        self.unchecked.take(count, out);
    }

    /// Makes the next purge start at the front.
    pub fn restart_purge(&mut self) {
        let Blocks { blocks, len } = std::mem::take(&mut self.unchecked);
        self.checked.blocks.extend(blocks.into_iter().filter(|block| !block.is_empty()));
        self.checked.len += len;
        self.unchecked = std::mem::take(&mut self.checked);
    }

    pub fn push_checked(&mut self, nodes: &[Node]) {
        self.checked.push(nodes);
    }

    #[cfg(any(test, feature = "internals"))]
    pub fn iter(&self) -> impl Iterator<Item = Node> {
        self.checked.blocks.iter().chain(&self.unchecked.blocks).flatten().copied()
    }

    #[cfg(test)]
    pub fn heap_bytes(&self) -> usize {
        let bytes = |blocks: &VecDeque<VecDeque<Node>>| {
            let nodes: usize = blocks.iter().map(VecDeque::capacity).sum();
            blocks.capacity() * size_of::<VecDeque<Node>>() + nodes * size_of::<Node>()
        };
        bytes(&self.checked.blocks) + bytes(&self.unchecked.blocks)
    }
}

#[derive(Default)]
struct Blocks {
    /// Rings, so a short queue goes round in one and allocates nothing.
    blocks: VecDeque<VecDeque<Node>>,
    len: usize,
}

impl Blocks {
    fn push(&mut self, nodes: &[Node]) {
        if nodes.is_empty() {
            return;
        }
        self.len += nodes.len();
        let room = self.blocks.back().map_or(0, |last| last.capacity() - last.len());
        let (first, rest) = nodes.split_at(room.min(nodes.len()));
        if let Some(last) = self.blocks.back_mut() {
            last.extend(first);
        }
        if !rest.is_empty() {
            let size =
                (self.len / 32).clamp(BLOCK.0, BLOCK.1).max(rest.len() + 3 * rest.len().min(64));
            let mut block = VecDeque::with_capacity(size);
            block.extend(rest);
            self.blocks.push_back(block);
        }
    }

    fn take(&mut self, count: usize, out: &mut Vec<Node>) {
        let mut left = count.min(self.len);
        self.len -= left;
        while left > 0
            && let Some(block) = self.blocks.front_mut()
        {
            let run = block.as_slices().0;
            let run = &run[..left.min(run.len())];
            out.extend_from_slice(run);
            left -= run.len();
            block.drain(..run.len());
            if block.is_empty() && self.blocks.len() > 1 {
                self.blocks.pop_front();
            }
        }
        if self.blocks.capacity() > 4 * self.blocks.len() + 4 {
            self.blocks.shrink_to(2 * self.blocks.len());
        }
    }
}
