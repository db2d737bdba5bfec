//! Taking regions out of use, and finding out who still holds them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use super::Locked;
use super::ledger::Phase;
use super::region::{Gate, RegionId};
use super::slot::Slot;

impl<T> Locked<'_, T> {
    /// Keeps a region, and its number, until `unpin`.
    pub(crate) fn pin(&mut self, id: RegionId) {
        if self.entry(id).holders == 0 && self.phase(id) == Phase::Live {
            self.dequeue(id);
        }
        self.entry(id).holders += 1;
    }

    pub(crate) fn unpin(&mut self, id: RegionId) {
        self.entry(id).holders -= 1;
        match (self.entry(id).holders, self.phase(id)) {
            (0, Phase::Live) => self.enqueue(id),
            (0, _) => self.doom(id),
            _ => {}
        }
    }

    /// Counts a slot as a holder of the region that it points at.
    pub(super) fn bill(&mut self, slot: &Slot, id: RegionId) {
        self.pin(id);
        self.forgive(slot);
        slot.set_debt(Some(id));
    }

    pub(super) fn forgive(&mut self, slot: &Slot) {
        if let Some(id) = slot.debt() {
            slot.set_debt(None);
            self.unpin(id);
        }
    }

    /// Ends the debt of one of this cache's slots, if it has let go of that region.
    pub(crate) fn settle(&mut self, slot: &Slot) {
        if slot
            .debt()
            .is_some_and(|id| !ptr::eq(slot.region(), self.region(id)))
        {
            self.forgive(slot);
        }
    }

    pub(crate) fn settle_all(&mut self) {
        self.cache.cold.unsettled.swap(false, Relaxed);
        // Pairs with the fence between a hit's clearing of its slot and its raising of the flag.
        self.cache.heavy_fence();
        self.each_slot(Self::settle);
    }

    fn each_slot(&mut self, mut visit: impl FnMut(&mut Self, &Slot)) {
        let lanes = mem::take(&mut self.lanes);
        for slot in lanes.iter().flat_map(|record| &record.slots) {
            visit(self, slot);
        }
        self.lanes = lanes;
    }

    /// Stops new leases from getting a region. Says whether they could before.
    pub(crate) fn retire(&mut self, id: RegionId) -> bool {
        let was = self.phase(id);
        match was {
            Phase::Live => {
                self.pin(id);
                self.region(id).set_gate(Gate::CLOSED);
                self.unscanned.push(id);
            }
            Phase::Filling => self.wake_waiters(),
            Phase::Retired | Phase::Vacant => return false,
        }
        self.entry(id).phase = Phase::Retired;
        if mem::take(&mut self.entry(id).promised) {
            self.cache.promised.fetch_sub(1, Relaxed);
        }
        was == Phase::Live
    }

    /// Retires a region because its memory has changed.
    pub(crate) fn retire_changed(&mut self, id: RegionId) {
        self.invalidations += u64::from(self.retire(id));
    }

    /// Retires the regions that overlap `range` and are `affected`, and remembers what changed.
    pub(crate) fn invalidate(&mut self, range: &Range<usize>, affected: impl Fn(&T) -> bool) {
        if range.is_empty() {
            return;
        }
        for id in self.overlapping(range, None) {
            if self.payload(id).is_some_and(&affected) {
                self.retire_changed(id);
                let changes = self.changes.entry(id).or_default();
                if !changes
                    .iter()
                    .any(|old| old.start <= range.start && range.end <= old.end)
                {
                    changes.push(range.clone());
                }
            }
        }
    }

    /// Whether an `invalidate` has named any of these bytes of a held region.
    pub(crate) fn was_invalidated(&self, id: RegionId, bytes: &Range<usize>) -> bool {
        let mut changes = self.changes.get(&id).into_iter().flatten();
        changes.any(|change| change.start < bytes.end && bytes.start < change.end)
    }

    pub(super) fn overlapping(
        &self,
        range: &Range<usize>,
        except: Option<RegionId>,
    ) -> Vec<RegionId> {
        let mut found = Vec::new();
        self.cache.index.overlapping(&self.tables, range, |region| {
            found.extend(Some(region.id()).filter(|&id| Some(id) != except));
        });
        found
    }

    /// Retires every region, or every one that is not pre-registered.
    pub(crate) fn flush(&mut self, promised_too: bool) {
        for id in 0..self.id_bound() {
            if promised_too || self.phase(id) == Phase::Live && !self.is_promised(id) {
                self.retire(id);
            }
        }
    }

    /// Dooms the retired regions that nobody holds; the others go at their last release.
    pub(super) fn scan_retired(&mut self) {
        if self.unscanned.is_empty() {
            return;
        }
        let mut retired = mem::take(&mut self.unscanned);
        self.bill_holders(&retired);
        retired.drain(..).for_each(|id| self.unpin(id));
        self.unscanned = retired;
    }

    /// Makes `holders` complete for regions that are pinned, and whose gates are closed.
    pub(super) fn bill_holders(&mut self, regions: &[RegionId]) {
        regions.iter().for_each(|&id| self.entry(id).sought = true);
        if self.has_other_threads() {
            self.cache.heavy_fence();
        }
        let mut billed = false;
        self.each_slot(|locked, slot| {
            // SAFETY: a slot of this cache points at one of its regions, or at nothing.
            let Some(id) = unsafe { slot.region().as_ref() }.map(|region| region.id()) else {
                return;
            };
            let entry = locked.entries.get(id as usize);
            if entry.is_some_and(|entry| entry.sought) && slot.debt() != Some(id) {
                locked.bill(slot, id);
                billed = true;
            }
        });
        if billed {
            // A release that missed its new debt is visible after this.
            self.cache.heavy_fence();
            self.each_slot(Self::settle);
        }
        regions.iter().for_each(|&id| self.entry(id).sought = false);
    }
}
