//! What a domain's handles share, and the discipline of its lock: no registrar runs under it.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::callback::Listeners;
use super::config::Resolved;
use super::dmabuf::DmaBufs;
use super::nics::Nics;
use super::record::{Guard, Record};
use super::stats::Counters;
use super::sweep::Devices;
use crate::cache::{self, Cache, Doomed, Slot};
use crate::sys::fork::Generation;
use crate::watch::{Inbox, Watcher};
use crate::{Error, ErrorKind, Result, Watch};

pub(super) type Locked<'a> = cache::Locked<'a, Record>;

/// How long a waiter sleeps before it looks again of its own accord.
pub(super) const RECHECK: Duration = Duration::from_millis(100);

#[repr(C)]
pub(crate) struct Inner {
    // First, so that a C handle is the address of what a hit reads.
    pub(super) cache: Cache<Record>,
    pub(super) watcher: Watcher,
    pub(super) inbox: Arc<Inbox>,
    pub(super) settings: Resolved,
    pub(super) passed_over: Vec<(Watch, Error)>,
    pub(super) generation: Generation,
    pub(super) closed: AtomicBool,
    pub(super) this: Weak<Self>,
    pub(super) nics: Nics,
    pub(super) listeners: Listeners,
    pub(super) counters: Counters,
    /// How many domains the process opened before this one.
    pub(super) number: u64,
    pub(super) owes_summary: AtomicBool,
    pub(super) handles: AtomicUsize,
    pub(super) reaper: Mutex<Option<JoinHandle<()>>>,
    pub(super) devices: Devices,
    pub(super) dmabufs: DmaBufs,
    /// The keys of pre-registered regions.
    pub(super) region_keys: Mutex<BTreeSet<u64>>,
}

impl Inner {
    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(super) fn check_usable(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(inherited("domain"));
        }
        if self.closed.load(Relaxed) {
            return Err(
                Error::new(ErrorKind::InvalidInput, libc::EBADF, "the domain is closed")
                    .remedy("open another"),
            );
        }
        Ok(())
    }

    /// Locks the cache, and applies every change that has been reported. End with `unlock`.
    pub(super) fn lock(&self) -> Locked<'_> {
        self.brought_up_to_date(self.cache.lock())
    }

    /// Unlocks until another thread has filled or destroyed a region, then is as `lock`.
    pub(super) fn wait<'a>(&self, cache: Locked<'a>) -> Locked<'a> {
        self.brought_up_to_date(cache.wait(RECHECK))
    }

    #[inline(always)]
    fn brought_up_to_date<'a>(&self, mut cache: Locked<'a>) -> Locked<'a> {
        if !self.inbox.is_quiet() {
            self.watcher.catch_up();
            self.apply_changes(&mut cache);
        }
        if self.cache.is_unsettled() {
            cache.settle_all();
            cache.trim();
        }
        cache
    }

    pub(super) fn apply_changes(&self, cache: &mut Locked<'_>) {
        self.inbox.drain(|change| {
            cache.invalidate(&change.range, |record| {
                !change.uffd_only || record.guard == Guard::Uffd
            });
        });
    }

    /// Unlocks, and destroys the regions that nobody needs any more.
    #[inline]
    pub(super) fn unlock(&self, cache: Locked<'_>) {
        if cache.has_garbage() {
            self.unlock_and_destroy(cache);
        }
    }

    fn unlock_and_destroy(&self, mut cache: Locked<'_>) {
        let doomed = cache.collect();
        drop(cache);
        if doomed.is_empty() {
            return;
        }
        doomed.iter().for_each(|region| self.destroy(region));
        let mut cache = self.cache.lock();
        cache.recycle(doomed.iter().map(|region| region.id));
        self.finish_if_empty(cache);
    }

    pub(super) fn change<R>(&self, change: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let mut cache = self.lock();
        let result = change(&mut cache);
        self.unlock(cache);
        result
    }

    /// Does what a released slot's debt was for.
    pub(super) fn settle(&self, slot: &Slot) {
        self.change(|cache| {
            // The slot may be from a closed domain that had this one's address.
            if std::ptr::eq(slot.owner().cast(), self) {
                cache.settle(slot);
                cache.trim();
            }
        });
    }

    fn destroy(
        &self,
        Doomed {
            id,
            range,
            payload: record,
        }: &Doomed<Record>,
    ) {
        record.each_grant(range, |grant, range| {
            self.listeners.announce(grant, range);
            self.revoke(grant, range);
        });
        match (record.guard, self.watcher.module()) {
            // It fails only for a region whose pin failed.
            (Guard::Module, Some(module)) => drop(module.unpin(*id)),
            (Guard::Device, _) => self.devices.forget(*id),
            (Guard::DmaBuf, _) => self.dmabufs.forget(*id, range, record),
            _ => {}
        }
        if record.first.get().is_some() {
            self.counters.regions.fetch_sub(1, Relaxed);
            self.counters
                .pinned_bytes
                .fetch_sub(range.len() as u64, Relaxed);
        }
    }
}

pub(super) fn inherited(what: &str) -> Error {
    Error::new(
        ErrorKind::Forked,
        libc::EPERM,
        format!("this {what} was inherited through fork"),
    )
    .remedy("open a new domain in the child")
}
