//! The parts of a domain that its leases need, and so may outlast its handles.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::counters::Counters;
use super::huge_pages;
use super::limits::Limits;
use super::listeners::Listeners;
use super::mr::{KeyGuard, Mr};
use super::nics::Nics;
use super::record::{Locked, Record};
use super::registry::Registry;
use super::split_huge_pages::SplitHugePages;
use crate::cache::{Cache, HazardPool, Owner, RegionId};
use crate::callback::assert_no_lock_held;
use crate::hmem::cacheable;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::membarrier;
use crate::watch::{Change, ChangeKind, Memory, Validators, Watched};
use crate::{Error, ErrorKind, Result, Watch};

/// Keeps alive whatever begins with a [`Store`].
pub(crate) type SharedStore = dyn AsRef<Store> + Send + Sync;

/// Each store, until it is closed and its last lease is released.
pub(super) static STORES: Registry<SharedStore> = Registry::new();
static HAZARDS: PerProcess<HazardPool> = PerProcess::new();

#[repr(C)]
pub(crate) struct Store {
    // First, so that a C handle is the address of what a hit reads, and so that it is dropped
    // ahead of the status words that its regions point at.
    cache: Cache<Record>,
    validators: Validators,
    nics: Nics,
    listeners: Listeners,
    limits: Limits,
    split_huge_pages: SplitHugePages,
    counters: Counters,
    generation: Generation,
}

impl Store {
    pub(crate) fn new(validators: Validators, limits: Limits) -> Result<Self> {
        huge_pages::prepare();
        cacheable::prepare();
        Error::unless_headroom()?;
        let cache = Cache::new(
            limits.read(STORES.len() + 1, false, u64::MAX),
            !membarrier::enable(),
            HAZARDS.get(),
        );
        Ok(Self {
            cache: cache.map_err(Error::out_of_resources)?,
            validators,
            nics: Nics::default(),
            listeners: Listeners::default(),
            split_huge_pages: SplitHugePages::new(limits.is_default()),
            limits,
            counters: Counters::default(),
            generation: Generation::now(),
        })
    }

    /// Lets leases outlast `owner`, whose first field is its store. Do it before the first lease.
    pub(crate) fn keep_alive(owner: Arc<SharedStore>) {
        assert!(ptr::addr_eq(Arc::as_ptr(&owner), (*owner).as_ref()));
        STORES.insert(owner);
        // Each domain's thread then gives up the newcomer's share of the locked memory.
        for other in STORES
            .iter()
            .filter(|other| (**other).as_ref().limits.has_memlock())
        {
            (*other).as_ref().validators.queue().doorbell().ring();
        }
    }

    #[inline]
    pub(crate) fn validators(&self) -> &Validators {
        &self.validators
    }

    pub(crate) fn nics(&self) -> &Nics {
        &self.nics
    }

    pub(crate) fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(super) fn split_huge_pages(&self) -> &SplitHugePages {
        &self.split_huge_pages
    }

    /// Reads the limits again if it is time, with a new region of this many bytes or none.
    pub(crate) fn refresh_limits(&self, bytes: u64) {
        if self.limits.is_due(bytes, || STORES.len().max(1)) {
            self.read_limits();
        }
    }

    pub(crate) fn read_limits(&self) {
        let limits = self.limits.read(
            STORES.len().max(1),
            self.nics.any_is_io_uring(),
            self.nics.fewest_keys(),
        );
        self.change(|cache| cache.change_limits(limits));
    }

    pub(crate) fn is_deregistering(&self) -> bool {
        let dying = self.cache.lock().dying();
        dying > 0 || self.nics.iter().any(|nic| nic.is_leaving())
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// Fails in a forked child, and once it is closed.
    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::inherited("domain"));
        }
        if self.cache.is_closed() {
            return Err(
                Error::new(ErrorKind::InvalidInput, libc::EBADF, "the domain is closed")
                    .remedy("open another"),
            );
        }
        Ok(())
    }

    /// Retires the regions, and marks the watched ranges, that a change concerns.
    pub(crate) fn apply(&self, cache: &mut Locked<'_>, Change { range, kind }: &Change) {
        self.validators.ranges().invalidate(range);
        // A hook warns of calls that may yet fail, which must not cost pre-registered memory its hits.
        let is_warning = *kind == ChangeKind::Unwatched && self.validators.watch() == Watch::Hooks;
        cache.invalidate(range, |record| {
            if is_warning && record.promise.stands() {
                return None;
            }
            let has_changed = record.validator.is_changed_by(*kind);
            // A change of any kind may name too much, so it counts only where no watch would know.
            let is_witnessed = *kind != ChangeKind::Any;
            if has_changed == Some(true) && (is_witnessed || !self.is_watched(record)) {
                self.break_promise(record, is_witnessed);
            }
            has_changed
        });
        if *kind != ChangeKind::Unwatched {
            self.split_huge_pages.note_ends(cache, range);
        }
    }

    fn is_watched(&self, Record { validator, .. }: &Record) -> bool {
        !matches!(self.validators.memory(validator), Memory::Host)
            || validator.is_changed_by(ChangeKind::Uffd).is_some()
    }

    /// Under the lock, notes that a region's memory is gone, if it is pre-registered.
    pub(super) fn break_promise(&self, record: &Record, is_witnessed: bool) {
        if record.promise.stands() {
            record.promise.set_broken(is_witnessed);
            self.counters.stale_regions.fetch_add(1, Relaxed);
            self.counters.has_unreported.store(true, SeqCst);
        }
    }

    pub(super) fn deregister(&self, mr: &Mr, range: &Range<usize>) {
        if mr.guard != KeyGuard::Never
            && let Ok(nic) = self.nics.get(mr.nic)
            && let Some(pd) = nic.pd()
        {
            let is_exact = mr.guard == KeyGuard::Always;
            (pd.published_keys()).note_end(range, mr.registration.keys.rkey, is_exact);
        }
        self.nics.deregister(mr);
        self.counters
            .registered_bytes
            .fetch_sub(range.len() as u64, Relaxed);
    }
}

impl Owner for Store {
    type Payload = Record;

    #[inline(always)]
    fn cache(&self) -> &Cache<Record> {
        &self.cache
    }

    /// Unlocking may run callbacks, so no other lock may be held either.
    #[track_caller]
    fn lock(&self) -> Locked<'_> {
        assert_no_lock_held();
        self.update(self.cache.lock())
    }

    #[inline]
    fn apply_changes(&self, cache: &mut Locked<'_>) {
        let queue = self.validators.queue();
        if !queue.is_empty() {
            queue.drain(|change| self.apply(cache, &change));
        }
    }

    fn destroy(&self, id: RegionId, range: Range<usize>, record: &Record) {
        self.counters
            .last_destroyed_bytes
            .store(range.len() as u64, Relaxed);
        for (mr, bytes) in record.mrs.take_all(&range) {
            self.listeners.announce(&mr, &bytes);
            self.deregister(&mr, &bytes);
        }
        self.validators.release(Watched {
            id,
            range: range.clone(),
            validator: &record.validator,
        });
        if let Some(shift) = record.huge_page_shift() {
            huge_pages::release(&range, shift);
        }
        if record.mrs.first().is_some() {
            self.counters.regions.fetch_sub(1, Relaxed);
            self.counters
                .pinned_bytes
                .fetch_sub(range.len() as u64, Relaxed);
        }
        membarrier::report_failure();
    }

    /// The caller keeps the store alive.
    fn finish(&self) {
        if let Some(module) = self.validators.module() {
            // A forked child may keep the file open, and with it the caller's protection domains.
            let _ = module.close();
        }
        STORES.remove(self.address());
    }
}
