//! Transparent huge pages of which the program has given a part back.
//!
//! A pin on any part keeps the whole page, so an idle region of 4 KiB can cost 2 MiB. Nothing tells
//! a process which of its pins are on such pages. So each aligned block that a change has cut is
//! counted as kept whole, and past a budget the oldest block's idle regions are evicted.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Mutex;

use super::record::Locked;
use crate::sys::memory_limits::transparent_huge_page_size;
use crate::sys::sync::lock;

/// The blocks may come to the cache's limit on bytes divided by this.
const SHARE: u64 = 2;
const MOST_BLOCKS: u64 = 1 << 14;

#[derive(Default)]
struct Blocks {
    by_age: VecDeque<usize>,
    all: HashSet<usize>,
}

/// Its lock is taken under the cache's.
pub(super) struct SplitHugePages {
    /// None where there is nothing to count.
    size: Option<usize>,
    blocks: Mutex<Blocks>,
}

impl SplitHugePages {
    pub(super) fn new(is_wanted: bool) -> Self {
        Self {
            size: is_wanted.then(transparent_huge_page_size).flatten(),
            blocks: Mutex::default(),
        }
    }

    /// Counts the blocks in which `range` begins and ends, unless it holds the whole of them.
    pub(super) fn note_ends(&self, cache: &mut Locked<'_>, range: &Range<usize>) {
        let Some(size) = self.size else { return };
        let most = (cache.limits().bytes / SHARE / size as u64).min(MOST_BLOCKS) as usize;
        let Blocks { by_age, all } = &mut *lock(&self.blocks);
        let mut evict = |block: usize| cache.evict_parts_of(&(block..block.saturating_add(size)));
        for end in [range.start, range.end]
            .into_iter()
            .filter(|end| end % size != 0)
        {
            let block = end - end % size;
            if by_age.try_reserve(1).is_err() || all.try_reserve(1).is_err() {
                evict(block);
            } else if all.insert(block) {
                by_age.push_back(block);
            }
        }
        for block in by_age.drain(..by_age.len().saturating_sub(most)) {
            all.remove(&block);
            evict(block);
        }
    }
}
