//! A slot: the record of one lease.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::{io, ptr};

use super::region::{Region, RegionId};
use crate::sys::platform::{
    AtomicPtr, AtomicU32, AtomicUsize, Blank, Mutex, SLOTS_PER_BLOCK, Table, fence, light_fence,
};

/// In `Slot::debt`: a release needs a real fence. The other bits are a region's number plus one.
const FENCED: u32 = 1 << 31;

/// Only its lane's thread marks a slot; any thread may clear it.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Slot {
    region: AtomicPtr<Region>,
    pub(super) addr: AtomicUsize,
    pub(super) len: AtomicUsize,
    /// The region that `addr` was last looked for in, which spares a repeat the index.
    last: AtomicPtr<Region>,
    /// The region that counts this slot as a holder, and must hear of its release.
    /// Written only under the cache's lock.
    debt: AtomicU32,
    /// The next slot in its lane's ring.
    pub(super) next: AtomicPtr<Slot>,
    /// The cache's owner.
    owner: AtomicPtr<()>,
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Slot {}

impl Slot {
    pub(super) fn adopt(&self, owner: *const (), fenced: bool) {
        self.owner.store(owner.cast_mut(), Relaxed);
        self.debt.store(if fenced { FENCED } else { 0 }, Relaxed);
    }

    /// Null in a forked child.
    pub(crate) fn owner(&self) -> *const () {
        self.owner.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn region(&self) -> *const Region {
        self.region.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.region().is_null()
    }

    #[inline(always)]
    pub(super) fn next(&self) -> &'static Slot {
        // SAFETY: a slot in a lane is in a ring, and slots are never unmapped.
        unsafe { &*self.next.load(Relaxed) }
    }

    #[inline(always)]
    pub(super) fn remember(&self, addr: usize, region: &Region) {
        self.addr.store(addr, Relaxed);
        self.last.store(ptr::from_ref(region).cast_mut(), Relaxed);
    }

    /// # Safety
    /// The slot is in a lane of a cache that lasts for `'a`.
    #[inline(always)]
    pub(super) unsafe fn last<'a>(&self) -> &'a Region {
        // SAFETY: a slot joins a lane remembering a region of that cache, and only ever does.
        unsafe { ptr::NonNull::new_unchecked(self.last.load(Relaxed)).as_ref() }
    }

    #[inline(always)]
    pub(super) fn mark(&self, region: &Region) {
        self.region.store(ptr::from_ref(region).cast_mut(), Release);
        light_fence();
    }

    /// Frees the slot. If this is true, ask [`Self::must_settle`].
    #[inline(always)]
    #[must_use]
    pub(crate) fn clear(&self) -> bool {
        self.region.store(ptr::null_mut(), Release);
        light_fence();
        self.debt.load(Relaxed) != 0
    }

    /// Whether a slot that was just cleared must be passed to `Locked::settle`.
    pub(crate) fn must_settle(&self) -> bool {
        fence(SeqCst);
        self.debt().is_some()
    }

    pub(super) fn debt(&self) -> Option<RegionId> {
        (self.debt.load(Relaxed) & !FENCED).checked_sub(1)
    }

    pub(super) fn set_debt(&self, region: Option<RegionId>) {
        let fenced = self.debt.load(Relaxed) & FENCED;
        self.debt
            .store(fenced | region.map_or(0, |id| id + 1), Relaxed);
    }
}

/// Slots that no cache is using. They are never unmapped, because a release reads its slot once
/// more after clearing it, by when another thread may have closed the domain.
#[derive(Default)]
pub(crate) struct SlotPool(Mutex<Vec<&'static Slot>>);

impl SlotPool {
    pub(super) fn take(&self, count: usize) -> io::Result<Vec<&'static Slot>> {
        let mut free = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if free.len() < count {
            let block = Table::<Slot>::sparse(count.max(SLOTS_PER_BLOCK))?;
            free.extend(block.leak().iter());
        }
        let rest = free.len() - count;
        Ok(free.split_off(rest))
    }

    pub(super) fn give_back(&self, slots: Vec<&'static Slot>) {
        for slot in &slots {
            slot.adopt(ptr::null(), false);
        }
        let mut free = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        free.extend(slots);
    }
}
