//! Best-fit allocation of addresses. Its books lie outside the memory, which may be a device's.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(crate) struct FreeList {
    /// Each gap's end, by its start.
    by_start: BTreeMap<usize, usize>,
    /// Each gap's length and start.
    by_len: BTreeSet<(usize, usize)>,
    granule: usize,
    used: usize,
}

impl FreeList {
    /// `range` starts at a multiple of `granule`, and so will all that is taken from it.
    pub(crate) fn new(range: Range<usize>, granule: usize) -> Self {
        let mut list = Self {
            by_start: BTreeMap::new(),
            by_len: BTreeSet::new(),
            granule,
            used: 0,
        };
        list.add(range);
        list
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn longest_gap(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    /// The address of `len` bytes. A length of zero still gets an address of its own.
    pub(crate) fn take(&mut self, len: usize) -> Option<usize> {
        let len = len.max(1).checked_next_multiple_of(self.granule)?;
        let &(gap, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start..start + gap);
        self.add(start + len..start + gap);
        self.used += len;
        Some(start)
    }

    /// Undoes a `take` of this length.
    pub(crate) fn give(&mut self, addr: usize, len: usize) {
        let mut gap = addr..addr + len.max(1).next_multiple_of(self.granule);
        self.used -= gap.len();
        if let Some(&end) = self.by_start.get(&gap.end) {
            self.remove(gap.end..end);
            gap.end = end;
        }
        if let Some((&start, &end)) = self.by_start.range(..addr).next_back()
            && end == addr
        {
            self.remove(start..end);
            gap.start = start;
        }
        self.add(gap);
    }

    fn add(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.by_start.insert(gap.start, gap.end);
            self.by_len.insert((gap.len(), gap.start));
        }
    }

    fn remove(&mut self, gap: Range<usize>) {
        self.by_start.remove(&gap.start);
        self.by_len.remove(&(gap.len(), gap.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_overlaps_and_all_comes_back() {
        const ALL: Range<usize> = 4096..69632;
        let (mut list, mut random) = (FreeList::new(ALL, 64), fastrand::Rng::with_seed(6));
        let mut held: Vec<Range<usize>> = Vec::new();
        for _ in 0..5000 {
            let len = random.usize(1..2000);
            if let Some(addr) = list.take(len) {
                assert!(addr % 64 == 0 && ALL.start <= addr && addr + len <= ALL.end);
                assert!(
                    held.iter()
                        .all(|other| other.end <= addr || addr + len <= other.start)
                );
                held.push(addr..addr + len);
            } else {
                let back = held.swap_remove(random.usize(..held.len()));
                list.give(back.start, back.len());
            }
        }
        held.iter()
            .for_each(|back| list.give(back.start, back.len()));
        assert_eq!((list.used(), list.take(ALL.len())), (0, Some(ALL.start)));
    }
}
