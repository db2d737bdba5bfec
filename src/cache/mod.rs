//! The address index, the hit path, merging and eviction.
//!
//! The cache makes no system call of its own, so that it can be model-checked. It has two faces:
//! the lock-free one in [`hit`], and [`Locked`] for all that changes it.
//!
//! A lease is a *slot* that points at a region. The two sides meet as in Dekker's algorithm:
//!
//! | to      | first            | fence | then                  |
//! |---------|------------------|-------|-----------------------|
//! | hit     | mark the slot    | light | read the region's gate |
//! | retire  | close the gate   | heavy | scan the slots        |
//! | release | clear the slot   | light | read the slot's debt  |
//! | wait    | give it the debt | heavy | read the slot again   |
//!
//! Regions and tables keep their type until the cache is dropped, so a hit may follow any pointer
//! that it finds, and checks the region afterwards.

mod clock;
mod hit;
mod index;
mod lane;
mod ledger;
mod life;
mod locked;
mod merge;
mod region;
mod retire;
mod slot;
mod threads;
mod usage;

use std::io;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) use self::hit::{Hold, Payload, Wanted};
pub(crate) use self::ledger::Phase;
pub(crate) use self::life::{Doomed, Opening, Shape};
pub(crate) use self::locked::Locked;
pub(crate) use self::region::{MAX_NICS, RegionId};
pub(crate) use self::slot::{Slot, SlotPool};
pub(crate) use self::usage::Usage;
use crate::sys::platform::{self, AtomicBool, AtomicUsize, Condvar, Mutex};

/// A cache of regions, each with a `T` that its holders may read.
#[repr(C, align(128))]
pub(crate) struct Cache<T> {
    threads: threads::Threads,
    index: index::Index,
    /// Heavy fences are denied, so both sides use real ones.
    fenced: bool,
    /// How many regions the caller holds pre-registered.
    promised: AtomicUsize,
    cold: Cold<T>,
}

/// What misses write, on other cache lines than what hits read.
#[repr(align(128))]
struct Cold<T> {
    ledger: Mutex<ledger::Ledger<T>>,
    progress: Condvar,
    /// The thread that holds the lock.
    locker: AtomicUsize,
    /// A hit that backed off left a debt behind.
    unsettled: AtomicBool,
    pool: &'static SlotPool,
    /// What a new slot remembers.
    nowhere: Box<region::Region>,
}

impl<T> Cache<T> {
    pub(crate) fn new(limits: Usage, fenced: bool, pool: &'static SlotPool) -> io::Result<Self> {
        let (index, tables) = index::Index::new()?;
        Ok(Self {
            threads: threads::Threads::new()?,
            index,
            fenced,
            promised: AtomicUsize::new(0),
            cold: Cold {
                ledger: Mutex::new(ledger::Ledger::new(limits, tables)),
                progress: Condvar::new(),
                locker: AtomicUsize::new(0),
                unsettled: AtomicBool::new(false),
                pool,
                nowhere: region::Region::nowhere(),
            },
        })
    }

    pub(crate) fn lock(&self) -> Locked<'_, T> {
        let ledger = self.cold.ledger.lock();
        Locked::new(self, ledger.unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn try_lock(&self) -> Option<Locked<'_, T>> {
        Some(Locked::new(self, self.cold.ledger.try_lock().ok()?))
    }

    /// True when an allocator hook has called back in from under the lock.
    pub(crate) fn is_locked_by_this_thread(&self) -> bool {
        self.cold.locker.load(Relaxed) == platform::thread_pointer()
    }

    /// Whether someone must call [`Locked::settle_all`].
    pub(crate) fn is_unsettled(&self) -> bool {
        self.cold.unsettled.load(Relaxed)
    }

    fn heavy_fence(&self) {
        if self.fenced {
            platform::fence(SeqCst);
        } else {
            platform::heavy_fence();
        }
    }
}

impl<T> Drop for Cache<T> {
    fn drop(&mut self) {
        let slots = self.lock().take_slots();
        self.cold.pool.give_back(slots);
    }
}
