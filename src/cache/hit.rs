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

    #[inline(always)]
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

impl<T: Payload> Hold<'_, T> {
    /// The keys, if the marked region is open to this request.
    #[inline(always)]
    fn admit(self, wanted: Wanted, probe: impl Fn(Self) -> bool) -> Option<Keys> {
        let region = self.region;
        let gate = (!region.is_in_doubt()).then(|| region.gate())?;
        if !region.covers(wanted.addr, wanted.len, wanted.rights) {
            return None;
        }
        if gate.is_plain_for(wanted.nic) {
            return Some(region.keys());
        }
        std::hint::cold_path();
        // An event that the probe no longer sees in flight has reached the status word or the gate.
        if gate.is_probed() && !(gate != Gate::CLOSED && probe(self) && self.is_open()) {
            return None;
        }
        match gate.is_probed() && gate.nic() == wanted.nic {
            true => Some(region.keys()),
            false => self.payload().other_keys(wanted.nic),
        }
    }
}

/// What a hit needs to know of a region, beyond the cache's own record.
pub(crate) trait Payload {
    /// Its keys for a NIC other than its first.
    fn other_keys(&self, nic: u32) -> Option<Keys>;
}

type Hit = (Keys, &'static Slot);

impl<T: Payload> Cache<T> {
    /// The common hit, in a straight line. If it fails, [`Self::search`] may still succeed.
    #[inline(always)]
    pub(crate) fn hit(&self, wanted: Wanted) -> Option<Hit> {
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
        self.attempt(lane, slot, region, wanted, false, |_| false)
    }

    /// Every other hit: any level, regions that need a probe, and real fences.
    ///
    /// `probe` says whether a region is still true.
    #[inline(always)]
    pub(crate) fn search(
        &self,
        wanted: Wanted,
        probe: impl Fn(Hold<'_, T>) -> bool,
    ) -> Option<Hit> {
        let lane = self.threads.quick_lane().or_else(|| self.threads.lane())?;
        let slot = lane.any_free_slot()?;
        // Taken apart, and rebuilt below, so that only the last resort needs it in memory.
        let Wanted {
            nic,
            addr,
            len,
            rights,
        } = wanted;
        // Pre-registered memory must hit with no system call, even if another region holds it too.
        let any_promised = self.promised.load(Relaxed) != 0;
        for level in self.index.levels_for(len) {
            if let Some(region) = self.index.hint(addr, level)
                && region.covers(addr, len, rights)
            {
                lane.level.store(level, Relaxed);
                slot.remember(addr, region);
                let probe = |hold: Hold<'_, T>| !any_promised && probe(hold);
                match self.attempt(lane, slot, region, wanted, self.fenced, probe) {
                    None => break,
                    hit => return hit,
                }
            }
        }
        let wanted = Wanted {
            nic,
            addr,
            len,
            rights,
        };
        let unprobed = any_promised.then(|| self.search_chains(lane, slot, wanted, &|_| false));
        unprobed
            .flatten()
            .or_else(|| self.search_chains(lane, slot, wanted, &probe))
    }

    #[inline(never)]
    fn search_chains(
        &self,
        lane: &Lane,
        slot: &'static Slot,
        wanted: Wanted,
        probe: &dyn Fn(Hold<'_, T>) -> bool,
    ) -> Option<Hit> {
        let attempt = |region: &Region| {
            if !region.covers(wanted.addr, wanted.len, wanted.rights) {
                return ControlFlow::Continue(());
            }
            slot.remember(wanted.addr, region);
            let hit = self.attempt(lane, slot, region, wanted, self.fenced, probe);
            hit.map_or(ControlFlow::Continue(()), ControlFlow::Break)
        };
        let mut levels = self.index.levels_for(wanted.len);
        levels.find_map(|level| self.index.near(wanted.addr, level, attempt).break_value())
    }

    /// Marks a free slot with a region that may be anything, and keeps it so if the region serves.
    #[inline(always)]
    fn attempt(
        &self,
        lane: &Lane,
        slot: &'static Slot,
        region: &Region,
        wanted: Wanted,
        fenced: bool,
        probe: impl Fn(Hold<'_, T>) -> bool,
    ) -> Option<Hit> {
        slot.len.store(wanted.len, Relaxed);
        slot.mark(region);
        if fenced {
            fence(SeqCst);
        }
        if let Some(keys) = Hold::new(slot, region).admit(wanted, probe) {
            lane.count_hit(region.id());
            return Some((keys, slot));
        }
        std::hint::cold_path();
        if slot.clear() && (!fenced || slot.must_settle()) {
            self.cold.unsettled.store(true, Relaxed);
        }
        None
    }

    /// Counts a hit that was found under the lock.
    pub(crate) fn count_hit(&self, region: RegionId) {
        if let Some(lane) = self.threads.lane() {
            lane.count_hit(region);
        }
    }
}
