//! Asking a region's guard whether its keys still reach the pages that are mapped.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::Inner;
use super::lease::Hold;
use super::plan::Ask;
use super::record::{Backing, Guard, Record};
use crate::cache::{Phase, RegionId};
use crate::sys::module::{DEAD, Module};
use crate::sys::page::whole_pages;
use crate::watch::Watcher;
use crate::{Error, Result};

/// How often a comparison of pages is repeated while the mapping keeps changing.
const COMPARISONS: usize = 16;

fn pages_agree(module: &Module, id: RegionId, bytes: &Range<usize>) -> bool {
    let mut answers = (0..COMPARISONS).map(|_| module.check(id, bytes, true));
    answers.find(|answer| *answer != Err(Errno::EAGAIN)) == Some(Ok(()))
}

fn device_is_current(record: &Record) -> bool {
    matches!(record.backing(), Some(Backing::Device(device)) if device.is_current())
}

impl Inner {
    /// Has the module pin and watch a new region, if that is its guard. False if it cannot.
    pub(super) fn pin(&self, hold: Hold<'_>, ask: &Ask) -> Result<bool> {
        let (Guard::Module, Some(module)) = (hold.payload().guard, self.watcher.module()) else {
            return Ok(true);
        };
        let Some(word) = module.status().get(hold.id() as usize) else {
            return Ok(false);
        };
        let pages = whole_pages(&hold.range());
        let pinned = self.with_room(pages.len(), || {
            let pinned = module.pin(hold.id(), &pages, ask.writes());
            pinned.map_err(|errno| Error::system(errno, "the module cannot pin it"))
        });
        match pinned {
            Ok(()) => {
                // SAFETY: the module's table is unmapped after the cache is dropped.
                unsafe { hold.set_status(word) };
                Ok(true)
            }
            Err(error) if error.errno() == libc::ENOMEM => Err(error),
            // Memory that is sound may still be within a NIC's reach.
            Err(_) => super::explain::fault_in_mappings(ask).map_or(Ok(false), Err),
        }
    }

    /// The module's word for a region; zero for one that it does not guard.
    pub(super) fn status(&self, id: RegionId, record: &Record) -> u32 {
        let module = self
            .watcher
            .module()
            .filter(|_| record.guard == Guard::Module);
        let word = module.and_then(|module| module.status().get(id as usize));
        word.map_or(0, |word| word.load(Relaxed))
    }

    pub(super) fn has_status(&self, id: RegionId, record: &Record) -> bool {
        self.status(id, record) != 0
    }

    pub(super) fn needs_probe(&self, guard: Guard) -> bool {
        guard == Guard::Device || guard == Guard::Uffd && self.settings.uffd_probe
    }

    /// The question that a hit asks of a region that needs a probe. It does not wait.
    #[inline]
    pub(super) fn passes_probe(&self, hold: Hold<'_>) -> bool {
        match (hold.payload().guard, &self.watcher) {
            (Guard::Uffd, Watcher::Uffd(uffd)) => uffd.is_watched_now(&whole_pages(&hold.leased())),
            _ => device_is_current(hold.payload()),
        }
    }

    /// Whether the guard lets the region serve `bytes`. Changes in the inbox are not counted.
    pub(super) fn is_true(&self, hold: Hold<'_>, bytes: &Range<usize>) -> bool {
        let record = hold.payload();
        match (record.guard, &self.watcher) {
            (Guard::Module, Watcher::Module(module)) => match self.status(hold.id(), record) {
                0 => true,
                // Comparing all of it clears the word.
                word => {
                    word & DEAD == 0 && pages_agree(module, hold.id(), &whole_pages(&hold.range()))
                }
            },
            (Guard::Uffd, Watcher::Uffd(uffd)) => uffd.is_watched(&whole_pages(bytes)),
            (Guard::Device, _) => device_is_current(record),
            _ => true,
        }
    }

    /// Whether a region that was live can still serve `bytes`. If not, it is retired.
    pub(super) fn is_still_live(&self, hold: Hold<'_>, bytes: &Range<usize>) -> bool {
        let id = hold.id();
        let is_true = self.is_true(hold, bytes);
        self.change(|cache| {
            if !is_true {
                cache.retire_changed(id);
            }
            cache.phase(id) == Phase::Live
        })
    }

    /// Whether `bytes` are still what was registered, whatever became of the rest of the region.
    pub(super) fn is_unchanged(&self, hold: Hold<'_>, bytes: &Range<usize>) -> bool {
        let (id, record) = (hold.id(), hold.payload());
        let guard_agrees = match (record.guard, &self.watcher) {
            (Guard::Module, Watcher::Module(module)) => {
                !self.has_status(id, record) || pages_agree(module, id, bytes)
            }
            _ => self.is_true(hold, bytes),
        };
        guard_agrees && self.change(|cache| !cache.was_invalidated(id, bytes))
    }
}
