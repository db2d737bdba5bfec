//! When a new region takes in its neighbours.
//!
//! Regions may overlap, so merging is never needed, and it costs registering bytes again. It is
//! done only where it keeps a sliding window from pinning the same pages many times over.

use std::ops::Range;

use super::locked::Locked;
use super::region::{RegionId, has_ordering};

/// A merged region is at most this many times as long as the request that made it.
const GROWTH: usize = 2;
const MOST_NEIGHBOURS: usize = 8;

/// The regions whose pages a new one takes in. Each has a reference, for the caller to drop.
#[derive(Default)]
pub(crate) struct Neighbours {
    ids: [RegionId; MOST_NEIGHBOURS],
    len: usize,
}

impl std::ops::Deref for Neighbours {
    type Target = [RegionId];

    fn deref(&self) -> &[RegionId] {
        &self.ids[..self.len]
    }
}

impl<T> Locked<'_, T> {
    /// Widens `range` over neighbours that have exactly its rights and hold more than half of it.
    /// `can_join` is given each, and the length that the range would have with it. None means
    /// that no cached region overlaps the range at all.
    pub(crate) fn merge(
        &mut self,
        range: &mut Range<usize>,
        rights: u32,
        can_join: impl Fn(&Self, RegionId, &T, usize) -> bool,
    ) -> Option<Neighbours> {
        let (asked, mut found) = (range.clone(), None::<Neighbours>);
        self.indexed_in(&self.lookup().index, &asked, |id| {
            let (neighbours, other) = (found.get_or_insert_default(), self.range(id));
            let shared = other.end.min(asked.end) - other.start.max(asked.start);
            let union = other.start.min(range.start)..other.end.max(range.end);
            if self.is_evictable(id)
                && self.rights(id) == rights
                && shared > asked.len() / 2
                && union != *range
                && union.len() <= asked.len().saturating_mul(GROWTH)
                && neighbours.len < MOST_NEIGHBOURS
                && self
                    .payload(id)
                    .is_some_and(|payload| can_join(self, id, payload, union.len()))
            {
                *range = union;
                neighbours.ids[neighbours.len] = id;
                neighbours.len += 1;
            }
        });
        for &id in found.as_deref().unwrap_or_default() {
            self.split().1.regions.add_reference(id);
        }
        found
    }

    /// Retires the regions that this one has made redundant.
    pub(crate) fn absorb(&mut self, id: RegionId, can_go: impl Fn(&T) -> bool) {
        let (range, rights) = (self.range(id), self.rights(id));
        self.with_scratch(|cache, found| {
            cache.indexed_in(&cache.lookup().index, &range, |other| found.push(other));
            for &other in found.iter().filter(|&&other| other != id) {
                let own = cache.range(other);
                if range.start <= own.start
                    && own.end <= range.end
                    && cache.is_evictable(other)
                    && cache.rights(other) & !rights == 0
                    && has_ordering(cache.rights(other), rights)
                    && cache.payload(other).is_some_and(&can_go)
                {
                    cache.retire(other);
                }
            }
        });
    }
}
