//! When a new region takes in its neighbours.
//!
//! Regions may overlap, so merging is never needed, and it costs registering bytes again. It is
//! done only where it keeps a sliding window from pinning the same pages many times over.

use std::ops::Range;

use super::Locked;
use super::ledger::Phase;
use super::region::RegionId;

/// A merged region is at most this many times as long as the request that made it.
const GROWTH: usize = 2;

impl<T> Locked<'_, T> {
    /// Widens `range` over neighbours that have exactly its rights and hold more than half of it.
    /// They come back pinned, for the caller to check that they stayed true. None means that no
    /// region overlaps it at all.
    pub(crate) fn merge(
        &mut self,
        range: &mut Range<usize>,
        rights: u32,
        longest: usize,
        can_join: impl Fn(RegionId, &T) -> bool,
    ) -> Option<Vec<RegionId>> {
        let asked = range.clone();
        let longest = longest.min(asked.len().saturating_mul(GROWTH));
        let mut neighbours = self.overlapping(&asked, None);
        if neighbours.is_empty() {
            return None;
        }
        neighbours.retain(|&id| {
            let other = self.range(id);
            let shared = other.end.min(asked.end) - other.start.max(asked.start);
            let union = other.start.min(range.start)..other.end.max(range.end);
            let joins = self.is_ordinary(id)
                && self.rights(id) == rights
                && shared > asked.len() / 2
                && union != *range
                && union.len() <= longest
                && self
                    .payload(id)
                    .is_some_and(|payload| can_join(id, payload));
            if joins {
                *range = union;
            }
            joins
        });
        neighbours.iter().for_each(|&id| self.pin(id));
        Some(neighbours)
    }

    /// Retires the regions that this one has made redundant.
    pub(crate) fn absorb(&mut self, id: RegionId, can_go: impl Fn(&T) -> bool) {
        let (range, rights) = (self.range(id), self.rights(id));
        for other in self.overlapping(&range, Some(id)) {
            let within =
                range.start <= self.range(other).start && self.range(other).end <= range.end;
            if within
                && self.is_ordinary(other)
                && self.rights(other) & !rights == 0
                && self.payload(other).is_some_and(&can_go)
            {
                self.retire(other);
            }
        }
    }

    fn is_ordinary(&self, id: RegionId) -> bool {
        self.phase(id) == Phase::Live && !self.is_promised(id)
    }
}
