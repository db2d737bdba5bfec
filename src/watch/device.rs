//! The cached regions of device memory. No notifier sees it freed, so they are checked in turn.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::check::{Check, Verdict};
use crate::cache::RegionId;
use crate::hmem::cacheable::DeviceRange;
use crate::sys::sync::lock;
use crate::sys::thread::NoCancel;

pub(super) fn check(device: &DeviceRange, check: &Check) -> Verdict {
    let _no_cancel = NoCancel::new();
    Verdict::valid_if(matches!(check, Check::Reported) || device.is_current())
}

#[derive(Default)]
pub(super) struct DeviceRegions {
    /// The regions, and the number at which the next sweep starts.
    turns: Mutex<(BTreeSet<RegionId>, RegionId)>,
    len: AtomicUsize,
}

impl DeviceRegions {
    /// Says whether it is the only one.
    pub(super) fn insert(&self, id: RegionId) -> bool {
        lock(&self.turns).0.insert(id) && self.len.fetch_add(1, SeqCst) == 0
    }

    pub(super) fn remove(&self, id: RegionId) {
        if lock(&self.turns).0.remove(&id) {
            self.len.fetch_sub(1, SeqCst);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    /// The next regions in turn, each at most once.
    pub(super) fn take_turns(&self, most: usize) -> impl Iterator<Item = RegionId> {
        (0..most.min(self.len())).map_while(|_| {
            let (regions, next) = &mut *lock(&self.turns);
            let id = *regions.range(*next..).next().or(regions.first())?;
            *next = id + 1;
            Some(id)
        })
    }
}
