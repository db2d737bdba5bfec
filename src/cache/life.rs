//! A region's way from filling to live, and from doomed to vacant. [`super::retire`] lies between.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem, ptr};

use super::ledger::{Entry, Phase};
use super::region::{Gate, RegionId};
use super::slot::Slot;
use super::{Locked, Usage};
use crate::Keys;
use crate::sys::platform::{AtomicU32, REGIONS_PER_CHUNK, Table};

/// A region to be made.
pub(crate) struct Shape {
    pub(crate) range: Range<usize>,
    pub(crate) rights: u32,
    /// It is meant for later leases too.
    pub(crate) shared: bool,
    /// Its range is one of addresses, and so goes in the index.
    pub(crate) addressed: bool,
    /// Its first NIC counts it against `RLIMIT_MEMLOCK`.
    pub(crate) charged: bool,
}

/// How a filled region is to be hit.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub(crate) nic: u32,
    pub(crate) keys: Keys,
    /// Each hit must probe.
    pub(crate) probed: bool,
    /// It is pre-registered: only a change, or its owner, retires it.
    pub(crate) promised: bool,
}

/// A region that nobody holds any more. Destroy it outside the lock, then `recycle` its number.
pub(crate) struct Doomed<T> {
    pub(crate) id: RegionId,
    pub(crate) range: Range<usize>,
    pub(crate) payload: Box<T>,
}

impl<T> Locked<'_, T> {
    /// Makes this thread's free `slot` a lease on `bytes` of a live region.
    pub(crate) fn hold(&mut self, id: RegionId, slot: &'static Slot, bytes: &Range<usize>) {
        slot.mark(self.region(id));
        slot.remember(bytes.start, self.region(id));
        slot.len.store(bytes.len(), Relaxed);
    }

    /// Makes a region, held by this thread's free `slot`, that nothing hits before `open`.
    ///
    /// # Safety
    /// `status` must last as long as the cache.
    pub(crate) unsafe fn insert(
        &mut self,
        shape: &Shape,
        payload: Box<T>,
        status: &AtomicU32,
        slot: &'static Slot,
        bytes: &Range<usize>,
    ) -> io::Result<RegionId> {
        let index = &self.cache.index;
        index.reserve(&mut self.tables)?;
        let id = self.occupy(Entry {
            earlier: 0,
            later: 0,
            holders: 0,
            phase: if shape.shared {
                Phase::Filling
            } else {
                Phase::Retired
            },
            charges: 0,
            addressed: shape.addressed,
            promised: false,
            sought: false,
            recent: false,
            parked: Gate::CLOSED,
        })?;
        let region = self.region(id);
        region.reset(id, &shape.range, shape.rights);
        // SAFETY: the caller's promise.
        unsafe { region.set_status(status) };
        region.payload.store(Box::into_raw(payload).cast(), Relaxed);
        if shape.addressed {
            index.insert(&mut self.tables, region);
        }
        self.usage.regions += 1;
        self.usage.bytes += shape.range.len() as u64;
        if shape.charged {
            self.charge(id);
        }
        self.hold(id, slot, bytes);
        self.bill(slot, id);
        Ok(id)
    }

    fn occupy(&mut self, entry: Entry) -> io::Result<RegionId> {
        if let Some(id) = self.vacant.pop() {
            *self.entry(id) = entry;
            return Ok(id);
        }
        if self.entries.len() == self.chunks.len() * REGIONS_PER_CHUNK {
            // A small cache should not pay for a huge page.
            let make = if self.chunks.is_empty() {
                Table::sparse
            } else {
                Table::dense
            };
            self.chunks.push(make(REGIONS_PER_CHUNK)?);
        }
        self.entries.push(entry);
        Ok(self.id_bound() - 1)
    }

    /// Counts a region against `RLIMIT_MEMLOCK` once more.
    pub(crate) fn charge(&mut self, id: RegionId) {
        if let Some(charges) = self.entry(id).charges.checked_add(1) {
            self.entry(id).charges = charges;
            self.usage.charged += self.range(id).len() as u64;
        }
    }

    /// Lets new leases get the region that `slot` was filling, unless it was retired meanwhile.
    pub(crate) fn open(&mut self, id: RegionId, slot: &'static Slot, opening: Opening) -> bool {
        if self.phase(id) != Phase::Filling {
            return false;
        }
        self.entry(id).phase = Phase::Live;
        if self.entry(id).addressed {
            let region = self.region(id);
            region.set_keys(opening.keys);
            region.set_gate(Gate::open(opening.nic, opening.probed));
            self.cache.index.add_hints(region);
        }
        if opening.promised {
            self.entry(id).promised = true;
            self.cache.promised.fetch_add(1, Relaxed);
        } else if !self.is_over(Usage::default()) {
            // Over a limit the debt stays, so that the release evicts.
            self.forgive(slot);
        }
        self.wake_waiters();
        true
    }

    pub(super) fn doom(&mut self, id: RegionId) {
        let (region, index) = (self.region(id), &self.cache.index);
        if self.entry(id).addressed {
            index.remove(&mut self.tables, region);
        }
        if self.phase(id) == Phase::Filling {
            self.wake_waiters();
        }
        self.entry(id).phase = Phase::Vacant;
        self.changes.remove(&id);
        self.usage = self.usage.minus(self.weight(id));
        let payload = region.payload.load(Relaxed);
        region.payload.store(ptr::null_mut(), Relaxed);
        self.doomed.push(Doomed {
            id,
            range: region.range(),
            // SAFETY: `insert` made the pointer from a box, and it has just been taken out.
            payload: unsafe { Box::from_raw(payload.cast()) },
        });
    }

    /// Whether [`Self::collect`] has anything to do.
    pub(crate) fn has_garbage(&self) -> bool {
        !self.unscanned.is_empty() || !self.doomed.is_empty()
    }

    /// Takes the regions that are ready to be destroyed.
    pub(crate) fn collect(&mut self) -> Vec<Doomed<T>> {
        self.scan_retired();
        mem::take(&mut self.doomed)
    }

    pub(crate) fn recycle(&mut self, ids: impl Iterator<Item = RegionId>) {
        self.vacant.extend(ids);
        self.wake_waiters();
    }
}
