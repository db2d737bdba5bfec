//! Hazard pointers: a lease keeps its region alive by pointing one at it.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::{io, ptr};

use super::region::{Region, RegionId};
use crate::sys::platform::{
    AtomicPtr, AtomicU32, AtomicUsize, BLOCKS_PER_TABLE, Blank, HAZARDS_PER_BLOCK, Mutex, Table,
    fence, light_fence,
};

/// In `Hazard::reference`: a release needs a real fence. The other bits are a region's number plus one.
const FENCED: u32 = 1 << 31;

/// The record of one lease. Only the thread that has its block sets it; any thread may clear it.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Hazard {
    region: AtomicPtr<Region>,
    /// The bytes that were leased.
    pub(super) addr: AtomicUsize,
    pub(super) len: AtomicUsize,
    /// The region that `addr` was last looked for in, which spares a repeat the index.
    last: AtomicPtr<Region>,
    /// The region whose refcount includes this hazard, and so must hear of its release.
    /// Written only under the cache's lock.
    reference: AtomicU32,
    /// The lease's NIC, if `len` says so. Otherwise that is its region's first.
    nic: AtomicU32,
    /// The next hazard of its block, in a ring.
    next: AtomicPtr<Hazard>,
    /// The address of the cache's [`Owner`](super::Owner).
    owner: AtomicPtr<()>,
}

/// In `Hazard::len`: `nic` is set. Each hit writes `len` anyway, so the fastest pays nothing for it.
const HAS_NIC: usize = 1 << (usize::BITS - 1);

impl Hazard {
    pub(super) fn leased_len(&self) -> usize {
        self.len.load(Relaxed) & !HAS_NIC
    }

    #[inline(always)]
    pub(super) fn set_nic(&self, nic: u32) {
        self.nic.store(nic, Relaxed);
        self.len.store(self.len.load(Relaxed) | HAS_NIC, Release);
    }

    /// None stands for its region's first NIC.
    pub(super) fn nic(&self) -> Option<u32> {
        (self.len.load(Acquire) & HAS_NIC != 0).then(|| self.nic.load(Relaxed))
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
    pub(super) fn next(&self) -> &'static Hazard {
        // SAFETY: a block's hazards are in a ring, and blocks are never unmapped.
        unsafe { &*self.next.load(Relaxed) }
    }

    #[inline(always)]
    pub(super) fn remember(&self, addr: usize, region: &Region) {
        self.addr.store(addr, Relaxed);
        self.last.store(ptr::from_ref(region).cast_mut(), Relaxed);
    }

    /// # Safety
    /// The hazard belongs to a cache that lasts for `'a`.
    #[inline(always)]
    pub(super) unsafe fn last<'a>(&self) -> &'a Region {
        // SAFETY: from `Block::adopt` on, the pointer is always to a region of that cache.
        unsafe { ptr::NonNull::new_unchecked(self.last.load(Relaxed)).as_ref() }
    }

    #[inline(always)]
    pub(super) fn set(&self, region: &Region) {
        self.region.store(ptr::from_ref(region).cast_mut(), Release);
        light_fence();
    }

    /// Frees the hazard. If this is true, ask [`Self::still_has_reference`].
    #[inline(always)]
    #[must_use]
    pub(crate) fn clear(&self) -> bool {
        self.region.store(ptr::null_mut(), Release);
        light_fence();
        self.reference.load(Relaxed) != 0
    }

    /// Whether a hazard that was just cleared is in a refcount, which must now be lowered.
    pub(super) fn still_has_reference(&self) -> bool {
        fence(SeqCst);
        self.reference().is_some()
    }

    pub(super) fn reference(&self) -> Option<RegionId> {
        (self.reference.load(Relaxed) & !FENCED).checked_sub(1)
    }

    pub(super) fn set_reference(&self, region: Option<RegionId>) {
        let fenced = self.reference.load(Relaxed) & FENCED;
        self.reference
            .store(fenced | region.map_or(0, |id| id + 1), Relaxed);
    }
}

/// `Block::state`: no hazard has been set since the last scan.
pub(super) const SCANNED: u32 = 0;
/// Its thread is taking hazards from it.
pub(super) const CURRENT: u32 = 1;
/// Its thread has moved on, and the next scan is its last.
pub(super) const LEFT: u32 = 2;

/// The unit in which threads get hazards, and in which scans skip those that have not changed.
#[repr(C)]
pub(super) struct Block {
    pub(super) hazards: [Hazard; HAZARDS_PER_BLOCK],
    pub(super) state: AtomicU32,
    /// Its position among its cache's blocks.
    pub(super) number: AtomicU32,
    /// The next block in its thread's ring, or in the pool.
    pub(super) next: AtomicPtr<Block>,
    /// The next of the blocks that threads have entered since the last scan.
    pub(super) next_entered: AtomicPtr<Block>,
}

impl Default for Block {
    fn default() -> Self {
        Self {
            hazards: std::array::from_fn(|_| Hazard::default()),
            state: AtomicU32::default(),
            number: AtomicU32::default(),
            next: AtomicPtr::default(),
            next_entered: AtomicPtr::default(),
        }
    }
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Block {}

impl Block {
    pub(super) fn follow(link: *mut Self) -> Option<&'static Self> {
        // SAFETY: links hold only blocks, which are never unmapped.
        unsafe { link.as_ref() }
    }

    pub(super) fn as_link(&self) -> *mut Self {
        ptr::from_ref(self).cast_mut()
    }

    /// Readies a block from the pool for a cache, of which `placeholder` is a region.
    pub(super) fn adopt(&self, number: u32, owner: *const (), fenced: bool, placeholder: &Region) {
        self.number.store(number, Relaxed);
        self.state.store(SCANNED, Relaxed);
        for (hazard, next) in self.hazards.iter().zip(self.hazards.iter().cycle().skip(1)) {
            hazard.owner.store(owner.cast_mut(), Relaxed);
            hazard
                .reference
                .store(if fenced { FENCED } else { 0 }, Relaxed);
            hazard.next.store(ptr::from_ref(next).cast_mut(), Relaxed);
            hazard.remember(0, placeholder);
        }
    }
}

/// Blocks that no cache is using. They are never unmapped, because a release reads its hazard once
/// more after clearing it, by when another thread may have closed the domain.
#[derive(Default)]
pub(crate) struct HazardPool(Mutex<Spare>);

#[derive(Default)]
struct Spare {
    returned: Option<&'static Block>,
    untouched: &'static [Block],
}

impl HazardPool {
    pub(super) fn take(&self) -> io::Result<&'static Block> {
        let mut spare = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(block) = spare.returned {
            spare.returned = Block::follow(block.next.load(Relaxed));
            return Ok(block);
        }
        if spare.untouched.is_empty() {
            spare.untouched = Table::sparse(BLOCKS_PER_TABLE)?.leak();
        }
        let untouched = spare.untouched;
        spare.untouched = &untouched[1..];
        Ok(&untouched[0])
    }

    pub(super) fn give_back(&self, block: &'static Block) {
        for hazard in &block.hazards {
            hazard.owner.store(ptr::null_mut(), Relaxed);
        }
        let mut spare = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let next = spare.returned.replace(block);
        block
            .next
            .store(next.map_or(ptr::null_mut(), Block::as_link), Relaxed);
    }
}
