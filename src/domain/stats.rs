//! Counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Domain, Inner, Nic};
use crate::Result;
use crate::spelling::{self, Counter};

/// Those that the cache does not keep itself.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Counters {
    pub(super) misses: AtomicU64,
    pub(super) uncached: AtomicU64,
    pub(super) registrations: AtomicU64,
    pub(super) kernel_registrations: AtomicU64,
    pub(super) regions: AtomicU64,
    pub(super) pinned_bytes: AtomicU64,
    pub(super) registered_bytes: AtomicU64,
}

macro_rules! stats {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A domain's counters at one moment.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Stats {
            /// Each counter with its name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }
    };
}

stats! {
    /// Leases that needed no registration.
    hits,
    /// Leases that needed one.
    misses,
    /// Misses whose keys were not kept: exact leases, and memory that cannot be watched.
    uncached,
    /// Idle regions dropped to stay under a limit.
    evictions,
    /// Regions dropped because their memory changed.
    invalidations,
    /// Registrations made, on all NICs.
    registrations,
    /// Those of them that the module made.
    kernel_registrations,
    /// Regions that exist now, idle or held.
    regions,
    /// Their bytes.
    pinned_bytes,
    /// Their bytes once for each NIC, which is how the kernel counts `RLIMIT_MEMLOCK`.
    registered_bytes,
    /// Leases that are out, pre-registered pieces included.
    leases,
    /// The limit on `pinned_bytes`.
    max_bytes,
    /// The limit on `regions`.
    max_regions,
}

impl Inner {
    pub(super) fn stats(&self) -> Stats {
        let counters = &self.counters;
        let cache = self.cache.lock();
        Stats {
            hits: cache.hits(),
            misses: counters.misses.load(Relaxed),
            uncached: counters.uncached.load(Relaxed),
            evictions: cache.evictions(),
            invalidations: cache.invalidations(),
            registrations: counters.registrations.load(Relaxed),
            kernel_registrations: counters.kernel_registrations.load(Relaxed),
            regions: counters.regions.load(Relaxed),
            pinned_bytes: counters.pinned_bytes.load(Relaxed),
            registered_bytes: counters.registered_bytes.load(Relaxed),
            leases: cache.leases() as u64,
            max_bytes: cache.limits().bytes.min(cache.limits().charged),
            max_regions: cache.limits().regions,
        }
    }
}

impl Domain {
    /// Reads the counters, and changes nothing. In a forked child all are zero.
    pub fn stats(&self) -> Stats {
        if self.inner.is_inherited() {
            Stats::default()
        } else {
            self.inner.stats()
        }
    }

    /// One counter by name: a field of [`Stats`], or such as `nic0.registrations`.
    pub(crate) fn stat(&self, name: &str) -> Result<u64> {
        self.inner.check_usable()?;
        match spelling::counter(name, self.stats().iter(), "registrations")? {
            Counter::Total(value) => Ok(value),
            Counter::Of(nic) => self.registrations(Nic::new(nic)),
        }
    }
}
