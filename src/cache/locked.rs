//! A cache, its lock, and waiting under that for another thread's work.

use std::io;
use std::ops::Deref;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::hazard::HazardPool;
use super::hit::Lookup;
use super::holders::Holders;
use super::region::RegionId;
use super::regions::Regions;
use super::threads::Threads;
use super::usage::Usage;
use crate::sys::platform::{AtomicBool, Condvar, HeldLock, Mutex, MutexGuard};

/// A cache of regions, each with a `T` that its leases may read.
#[repr(C, align(128))]
pub(crate) struct Cache<T> {
    lookup: Lookup<T>,
    parts: Mutex<Parts<T>>,
    progress: Condvar,
    closed: AtomicBool,
}

/// What the lock guards. Each part keeps its own invariants; the files that build on [`Locked`]
/// take the steps that need several.
pub(super) struct Parts<T> {
    pub(super) regions: Regions<T>,
    pub(super) holders: Holders,
    pub(super) threads: Threads,
    /// Regions that have just been retired. Each has a reference until a scan has found its leases.
    pub(super) unscanned: Vec<RegionId>,
    /// Room for the number of every region, for the call that holds the lock.
    pub(super) scratch: Vec<RegionId>,
    pub(super) evictions: u64,
    pub(super) invalidations: u64,
    waiters: usize,
}

impl<T> Cache<T> {
    pub(crate) fn new(limits: Usage, fenced: bool, pool: &'static HazardPool) -> io::Result<Self> {
        let (lookup, tables) = Lookup::new(fenced)?;
        let parts = Parts {
            regions: Regions::new(limits, tables),
            holders: Holders::new(pool),
            threads: Threads::default(),
            unscanned: Vec::new(),
            scratch: Vec::new(),
            evictions: 0,
            invalidations: 0,
            waiters: 0,
        };
        Ok(Self {
            lookup,
            parts: Mutex::new(parts),
            progress: Condvar::new(),
            closed: AtomicBool::new(false),
        })
    }

    #[inline(always)]
    pub(crate) fn lookup(&self) -> &Lookup<T> {
        &self.lookup
    }

    pub(crate) fn lock(&self) -> Locked<'_, T> {
        let held = HeldLock::new();
        let parts = self.parts.lock().unwrap_or_else(PoisonError::into_inner);
        Locked {
            cache: self,
            parts,
            held,
        }
    }

    pub(crate) fn try_lock(&self) -> Option<Locked<'_, T>> {
        let held = HeldLock::new();
        Some(Locked {
            cache: self,
            parts: self.parts.try_lock().ok()?,
            held,
        })
    }

    /// From here on, a caller that finds this under the lock must make no region.
    pub(crate) fn set_closed(&self) {
        self.closed.store(true, SeqCst);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

/// A cache, locked. It has no way to a registrar or any other callback: see [`Owner`](super::Owner).
pub(crate) struct Locked<'a, T> {
    cache: &'a Cache<T>,
    parts: MutexGuard<'a, Parts<T>>,
    held: HeldLock,
}

impl<T> Deref for Locked<'_, T> {
    type Target = Regions<T>;

    fn deref(&self) -> &Regions<T> {
        &self.parts.regions
    }
}

impl<'a, T> Locked<'a, T> {
    pub(super) fn split(&mut self) -> (&'a Lookup<T>, &mut Parts<T>) {
        (&self.cache.lookup, &mut self.parts)
    }

    pub(super) fn lookup(&self) -> &'a Lookup<T> {
        &self.cache.lookup
    }

    pub(super) fn parts(&self) -> &Parts<T> {
        &self.parts
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.parts.evictions
    }

    pub(crate) fn invalidations(&self) -> u64 {
        self.parts.invalidations
    }

    pub(crate) fn hits(&self) -> u64 {
        self.parts.threads.hits()
    }

    /// Unlocks until a registration has ended or a region has been destroyed, or the time is up.
    pub(crate) fn wait(mut self, longest: Duration) -> Self {
        self.parts.waiters += 1;
        let Self { cache, parts, held } = self;
        let woken = cache.progress.wait_timeout(parts, longest);
        let mut parts = woken.unwrap_or_else(PoisonError::into_inner).0;
        parts.waiters -= 1;
        Self { cache, parts, held }
    }

    pub(crate) fn wake_waiters(&self) {
        if self.parts.waiters > 0 {
            self.cache.progress.notify_all();
        }
    }
}
