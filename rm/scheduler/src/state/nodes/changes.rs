//! The nodes that have changed lately, so that what was worked out about the others can be kept.

use std::collections::VecDeque;

use crate::keys::NodeKey;

#[derive(Debug, Clone, Default)]
pub struct Changes {
    latest: VecDeque<NodeKey>,
    count: u64,
}

impl Changes {
    /// Beyond one change for each of the `nodes`, it is as quick to look at them all.
    #[inline]
    pub(super) fn note(&mut self, node: NodeKey, nodes: usize) {
        if self.latest.len() >= nodes {
            self.latest.pop_front();
        }
        self.latest.push_back(node);
        self.count += 1;
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Those after the first `count`, with repeats. `None` if that is too long ago.
    pub fn since(&self, count: u64) -> Option<impl ExactSizeIterator<Item = NodeKey>> {
        let skipped = self.latest.len().checked_sub(usize::try_from(self.count - count).ok()?)?;
        Some(self.latest.range(skipped..).copied())
    }
}
