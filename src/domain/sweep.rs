//! Finding cached device memory that has been freed. No notifier sees that, so drivers are asked.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use super::Inner;
use super::record::Backing;
use crate::cache::RegionId;
use crate::hmem::cacheable::DeviceRange;
use crate::sys::sync::lock;
use crate::watch::Inbox;

/// A miss checks this many regions of device memory, in turn, so that its cost is bounded.
const SWEPT_PER_MISS: usize = 64;

/// The cached regions of device memory.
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

    pub(super) fn is_empty(&self) -> bool {
        !self.any.load(SeqCst)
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
    #[inline]
    pub(super) fn sweep_some_devices(&self) {
        if self.devices.any.load(Relaxed) {
            self.sweep_devices(SWEPT_PER_MISS);
        }
    }

    pub(super) fn sweep_devices(&self, most: usize) {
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
