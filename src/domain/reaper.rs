//! The domain's own thread, which unpins what has been unmapped or freed while nobody calls.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Inner;
use super::board::{ASK, Board};
use super::inner::Locked;
use super::record::Backing;
use crate::cache::{Phase, RegionId};
use crate::hmem::cacheable::DeviceRange;
use crate::sys::module::{CHANGED, DEAD, Module};
use crate::sys::page::whole_pages;
use crate::sys::sync::lock;
use crate::watch::Inbox;

/// The pause after each round, in which events gather so that they share a heavy fence.
const REST: Duration = Duration::from_millis(10);
/// A miss checks this many regions of device memory, in turn, so that its cost is bounded.
const SWEPT_PER_MISS: usize = 64;

/// The cached regions of device memory. No notifier sees them freed, so they are swept.
#[derive(Default)]
pub(super) struct Devices {
    regions: Mutex<BTreeMap<RegionId, Arc<DeviceRange>>>,
    any: AtomicBool,
    next: AtomicU32,
}

impl Devices {
    pub(super) fn remember(&self, id: RegionId, device: Arc<DeviceRange>, inbox: &Inbox) {
        let mut regions = lock(&self.regions);
        regions.insert(id, device);
        if !self.any.swap(true, SeqCst) {
            // The reaper sleeps with no time limit while there are none.
            inbox.ring();
        }
    }

    pub(super) fn forget(&self, id: RegionId) {
        let mut regions = lock(&self.regions);
        regions.remove(&id);
        self.any.store(!regions.is_empty(), SeqCst);
    }

    fn take_turns(&self, most: usize) -> Vec<(RegionId, Arc<DeviceRange>)> {
        let (regions, next) = (lock(&self.regions), self.next.load(Relaxed));
        let in_turn = regions
            .range(next..)
            .chain(regions.range(..next))
            .take(most);
        let taken: Vec<_> = in_turn
            .map(|(&id, device)| (id, Arc::clone(device)))
            .collect();
        self.next
            .store(taken.last().map_or(0, |(id, _)| id + 1), Relaxed);
        taken
    }
}

impl Inner {
    pub(super) fn reap_until_closed(&self, mut board: Option<Board>) {
        let mut swept = Instant::now();
        let interval = self.settings.sweep_interval;
        while !self.closed.load(SeqCst) {
            let sources = [
                Some(self.inbox.bell()),
                self.watcher.module().map(AsFd::as_fd),
            ];
            let mut sources: Vec<_> = sources
                .into_iter()
                .flatten()
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            let timeout = match self.devices.any.load(SeqCst) {
                true => interval
                    .saturating_sub(swept.elapsed())
                    .try_into()
                    .unwrap_or(PollTimeout::MAX),
                false => PollTimeout::NONE,
            };
            let _ = poll(&mut sources, timeout);
            let asked = self.inbox.answer().contains(&ASK);
            self.reap();
            if let (true, Some(board)) = (asked, &mut board) {
                board.post(self);
            }
            if swept.elapsed() >= interval {
                swept = Instant::now();
                self.sweep_devices(usize::MAX);
            }
            if !self.closed.load(SeqCst) {
                thread::park_timeout(REST);
            }
        }
    }

    /// Destroys the idle regions that are known to have changed.
    pub(super) fn reap(&self) {
        match self.watcher.module() {
            Some(module) => self.reap_module(module),
            None => self.unlock(self.lock()),
        }
    }

    fn reap_module(&self, module: &Module) {
        let _ = module.acknowledge();
        let bound = self.cache.lock().id_bound();
        let flagged = (0..bound)
            .zip(module.status())
            .filter(|(_, word)| word.load(Relaxed) & (CHANGED | DEAD) != 0);
        let flagged: Vec<_> = flagged.map(|(id, _)| id).collect();
        let mut suspects = Vec::new();
        self.change(|cache| {
            for id in flagged {
                match self.status_if_cached(cache, id) {
                    word if word & DEAD != 0 => cache.retire_changed(id),
                    // A page that is merely absent fails the check, and must not end a promise.
                    word if word & CHANGED != 0 && !cache.is_promised(id) => {
                        suspects.push((id, cache.range(id)))
                    }
                    _ => {}
                }
            }
        });
        // If a number is reused meanwhile, the worst is that a suspect region is retired.
        suspects.retain(|(id, range)| module.check(*id, &whole_pages(range), false).is_err());
        self.change(|cache| {
            for (id, _) in suspects {
                if self.status_if_cached(cache, id) != 0 && !cache.is_promised(id) {
                    cache.retire_changed(id);
                }
            }
        });
    }

    fn status_if_cached(&self, cache: &Locked<'_>, id: RegionId) -> u32 {
        let record = cache
            .payload(id)
            .filter(|_| cache.phase(id) != Phase::Retired);
        record.map_or(0, |record| self.status(id, record))
    }

    #[inline]
    pub(super) fn sweep_some_devices(&self) {
        if self.devices.any.load(Relaxed) {
            self.sweep_devices(SWEPT_PER_MISS);
        }
    }

    fn sweep_devices(&self, most: usize) {
        let mut freed = self.devices.take_turns(most);
        freed.retain(|(_, device)| !device.is_current());
        if freed.is_empty() {
            return;
        }
        self.change(|cache| {
            for (id, device) in &freed {
                let backing = cache.payload(*id).and_then(|record| record.backing());
                if matches!(backing, Some(Backing::Device(current)) if Arc::ptr_eq(current, device))
                {
                    cache.retire_changed(*id);
                }
            }
        });
    }
}
