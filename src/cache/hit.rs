//! The hit path: no lock, no allocation, and no write outside the thread's own lane and slot.

use std::marker::PhantomData;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Cache;
use super::lane::Lane;
use super::region::{Gate, Region, RegionId};
use super::slot::Slot;
use crate::Keys;
use crate::sys::platform::{AtomicU32, fence};

/// What a caller asks for. Any values are allowed; wrong ones find nothing.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) nic: u32,
    pub(crate) addr: usize,
    pub(crate) len: usize,
    pub(crate) rights: u32,
}

/// A view of the region that a slot keeps alive.
pub(crate) struct Hold<'a, T> {
    slot: &'static Slot,
    region: &'a Region,
    payload: PhantomData<&'a T>,
}

impl<T> Clone for Hold<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Hold<'_, T> {}

impl<'a, T> Hold<'a, T> {
    /// None in a forked child.
    ///
    /// # Safety
    /// A `Cache<T>` gave out this slot, and for `'a` it is not cleared nor the cache dropped.
    #[inline]
    pub(crate) unsafe fn of(slot: &'static Slot) -> Option<Self> {
        // SAFETY: the cache, which owns the region, is alive.
        let region = unsafe { slot.region().as_ref() }?;
        Some(Self::new(slot, region))
    }

    fn new(slot: &'static Slot, region: &'a Region) -> Self {
        Self {
            slot,
            region,
            payload: PhantomData,
        }
    }

    pub(crate) fn slot(self) -> &'static Slot {
        self.slot
    }

    pub(crate) fn id(self) -> RegionId {
        self.region.id()
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.region.range()
    }

    pub(crate) fn rights(self) -> u32 {
        self.region.rights()
    }

    /// The bytes that the lease was taken for.
    pub(crate) fn leased(self) -> Range<usize> {
        let addr = self.slot.addr.load(Relaxed);
        addr..addr + self.slot.len.load(Relaxed)
    }

    pub(crate) fn payload(self) -> &'a T {
        // SAFETY: the payload is a `T`, and is freed only when no slot holds the region.
        unsafe { &*self.region.payload.load(Relaxed).cast() }
    }

    /// Whether new leases can get the region, provided that it passes its probe if it has one.
    pub(crate) fn is_open(self) -> bool {
        !self.region.is_in_doubt() && self.region.gate() != Gate::CLOSED
    }

    pub(crate) fn is_probed(self) -> bool {
        self.region.gate().is_probed()
    }

    /// Makes hits back off while `word` is not zero. Only for a region that is being filled.
    ///
    /// # Safety
    /// The word must last as long as the cache.
    pub(crate) unsafe fn set_status(self, word: &AtomicU32) {
        // SAFETY: the caller's promise.
        unsafe { self.region.set_status(word) }
    }
}

impl<T> Cache<T> {
    /// The common hit, in a straight line. If it fails, [`Self::search`] may still succeed.
    #[inline(always)]
    pub(crate) fn hit(&self, wanted: Wanted) -> Option<(Keys, &'static Slot)> {
        let lane = self.threads.quick_lane()?;
        let slot = lane.free_slot(1)?;
        let region = if slot.addr.load(Relaxed) == wanted.addr {
            // SAFETY: the slot is from a lane of this cache.
            unsafe { slot.last() }
        } else {
            let region = self.index.hint(wanted.addr, lane.level.load(Relaxed))?;
            slot.remember(wanted.addr, region);
            region
        };
        slot.mark(region);
        if !region.is_in_doubt()
            && region.gate().is_plain_for(wanted.nic)
            && region.covers(wanted.addr, wanted.len, wanted.rights)
        {
            slot.len.store(wanted.len, Relaxed);
            lane.count_hit(region.id());
            return Some((region.keys(), slot));
        }
        std::hint::cold_path();
        if slot.clear() {
            self.cold.unsettled.store(true, Relaxed);
        }
        None
    }

    /// Every other hit: any level, any NIC, regions that need a probe, and real fences.
    ///
    /// `keys_of` gives a region's keys for a NIC other than its first. `probe` says whether the
    /// region is still true.
    #[inline]
    pub(crate) fn search(
        &self,
        wanted: Wanted,
        keys_of: impl Fn(&T) -> Option<Keys>,
        probe: impl Fn(Hold<'_, T>) -> bool,
    ) -> Option<(Keys, &'static Slot)> {
        let lane = self.threads.lane()?;
        let slot = lane.any_free_slot()?;
        let attempt = |may_probe: bool, region: &Region| {
            let Wanted {
                addr, len, rights, ..
            } = wanted;
            if !region.covers(addr, len, rights) {
                return ControlFlow::Continue(());
            }
            slot.mark(region);
            if self.fenced {
                fence(SeqCst);
            }
            slot.remember(addr, region);
            slot.len.store(len, Relaxed);
            let hold = Hold::new(slot, region);
            if let Some(keys) = self.admit(hold, wanted, may_probe, &keys_of, &probe) {
                lane.count_hit(region.id());
                return ControlFlow::Break((keys, slot));
            }
            if slot.clear() && slot.must_settle() {
                self.cold.unsettled.store(true, Relaxed);
            }
            ControlFlow::Continue(())
        };
        // Pre-registered memory must hit with no system call, even if another region holds it too.
        let promised = self.promised.load(Relaxed) != 0;
        let mut passes = [false, true].into_iter().skip(usize::from(!promised));
        passes.find_map(|may_probe| {
            self.each_candidate(lane, wanted, |region| attempt(may_probe, region))
        })
    }

    #[inline]
    fn admit(
        &self,
        hold: Hold<'_, T>,
        wanted: Wanted,
        may_probe: bool,
        keys_of: impl Fn(&T) -> Option<Keys>,
        probe: impl Fn(Hold<'_, T>) -> bool,
    ) -> Option<Keys> {
        let region = hold.region;
        let gate = (!region.is_in_doubt()).then(|| region.gate())?;
        if gate == Gate::CLOSED || !region.covers(wanted.addr, wanted.len, wanted.rights) {
            return None;
        }
        let keys = if gate.nic() == wanted.nic {
            region.keys()
        } else {
            keys_of(hold.payload())?
        };
        // An event that the probe no longer sees in flight has reached the status word or the gate.
        (!gate.is_probed() || may_probe && probe(hold) && hold.is_open()).then_some(keys)
    }

    #[inline]
    fn each_candidate<B>(
        &self,
        lane: &Lane,
        wanted: Wanted,
        mut attempt: impl FnMut(&Region) -> ControlFlow<B>,
    ) -> Option<B> {
        let levels = || self.index.levels_for(wanted.len);
        let hinted = levels().find_map(|level| {
            let found = attempt(self.index.hint(wanted.addr, level)?).break_value()?;
            lane.level.store(level, Relaxed);
            Some(found)
        });
        hinted.or_else(|| {
            levels().find_map(|level| {
                self.index
                    .near(wanted.addr, level, &mut attempt)
                    .break_value()
            })
        })
    }

    /// Counts a hit that was found under the lock.
    pub(crate) fn count_hit(&self, region: RegionId) {
        if let Some(lane) = self.threads.lane() {
            lane.count_hit(region);
        }
    }
}
