//! The counters that the cache does not keep itself.

use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(crate) misses: AtomicU64,
    pub(crate) uncached: AtomicU64,
    pub(crate) registrations: AtomicU64,
    pub(crate) kernel_registrations: AtomicU64,
    pub(crate) regions: AtomicU64,
    pub(crate) pinned_bytes: AtomicU64,
    pub(crate) registered_bytes: AtomicU64,
    pub(crate) stale_regions: AtomicU64,
    /// One of those has not been logged yet.
    pub(super) has_unreported: AtomicBool,
    /// The length of the region that was last begun to be deregistered.
    pub(crate) last_destroyed_bytes: AtomicU64,
}
