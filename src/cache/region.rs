//! The one cache line of a region that a hit reads.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Keys;
use crate::sys::platform::{AtomicI8, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Blank, fence};

/// A region's number. Numbers are dense, and reused.
pub(crate) type RegionId = u32;

/// NIC numbers must fit in a gate.
pub(crate) const MAX_NICS: usize = 64;

/// Who may hit a region. The values that a NIC's number can equal are those of the fastest path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Gate(i8);

impl Gate {
    pub(super) const CLOSED: Self = Self(-1);

    /// Open, with the keys of `nic`. If `probed`, each hit must first ask whether it is still true.
    pub(super) fn open(nic: u32, probed: bool) -> Self {
        Self(nic as i8 | if probed { i8::MIN } else { 0 })
    }

    #[inline(always)]
    pub(super) fn is_plain_for(self, nic: u32) -> bool {
        i64::from(self.0) == i64::from(nic)
    }

    pub(super) fn is_probed(self) -> bool {
        self.0 < 0
    }

    pub(super) fn nic(self) -> u32 {
        (self.0 & i8::MAX) as u32
    }
}

/// Fields change only under the cache's lock, or by the thread that fills the region, and only
/// while the gate is closed. `next` and the gate itself are the exceptions.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Region {
    lkey: AtomicU64,
    rkey: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
    /// A word that is not zero while the region is in doubt.
    status: AtomicPtr<AtomicU32>,
    pub(super) payload: AtomicPtr<()>,
    pub(super) next: AtomicPtr<Region>,
    id: AtomicU32,
    gate: AtomicI8,
    /// The rights that it lacks. Sign extension adds every unknown flag.
    denied: AtomicI8,
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Region {}

impl Region {
    /// A region that is in no index, and that nothing hits.
    pub(super) fn nowhere() -> Box<Self> {
        let region = Box::<Self>::default();
        region.reset(RegionId::MAX, &(0..0), 0);
        // SAFETY: the word is the region's own.
        unsafe { region.set_status(&region.id) };
        region
    }

    pub(super) fn reset(&self, id: RegionId, range: &Range<usize>, rights: u32) {
        self.gate.store(Gate::CLOSED.0, Relaxed);
        self.id.store(id, Relaxed);
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.denied.store(!(rights as i8), Relaxed);
    }

    /// # Safety
    /// The word must last as long as the cache.
    pub(super) unsafe fn set_status(&self, word: &AtomicU32) {
        self.status
            .store(std::ptr::from_ref(word).cast_mut(), Release);
    }

    pub(super) fn set_keys(&self, keys: Keys) {
        self.lkey.store(keys.lkey, Relaxed);
        self.rkey.store(keys.rkey, Relaxed);
    }

    pub(super) fn set_gate(&self, gate: Gate) {
        self.gate.store(gate.0, Release);
    }

    #[inline(always)]
    pub(super) fn gate(&self) -> Gate {
        Gate(self.gate.load(Acquire))
    }

    /// Ask this before the gate: whoever clears a status word closes the gates first.
    #[inline(always)]
    pub(super) fn is_in_doubt(&self) -> bool {
        // SAFETY: the pointer is set before a region can be found, to a word that outlives it.
        let word = unsafe { &*self.status.load(Acquire) }.load(Relaxed);
        // The word may be in read-only memory, where only relaxed loads are defined.
        fence(Acquire);
        word != 0
    }

    /// Never true of an empty range.
    #[inline(always)]
    pub(super) fn covers(&self, addr: usize, len: usize, rights: u32) -> bool {
        let end = addr.wrapping_add(len);
        addr < end
            && self.start.load(Relaxed) <= addr
            && end <= self.end.load(Relaxed)
            && i32::from(self.denied.load(Relaxed)) as u32 & rights == 0
    }

    #[inline(always)]
    pub(super) fn keys(&self) -> Keys {
        Keys {
            lkey: self.lkey.load(Relaxed),
            rkey: self.rkey.load(Relaxed),
        }
    }

    #[inline(always)]
    pub(super) fn id(&self) -> RegionId {
        self.id.load(Relaxed)
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    pub(super) fn rights(&self) -> u32 {
        !self.denied.load(Relaxed) as u32
    }
}
