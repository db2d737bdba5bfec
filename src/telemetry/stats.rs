//! Counters.

use std::sync::atomic::Ordering::Relaxed;

use crate::store::{Locked, Store};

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
    /// Pre-registered regions, slots and segments whose memory was unmapped or replaced. One that is
    /// in pieces counts for each.
    stale_regions,
}

impl Stats {
    pub(crate) fn of(store: &Store, mut cache: Locked<'_>) -> Self {
        Self {
            leases: cache.leases() as u64,
            ..Self::without_leases(store, cache)
        }
    }

    /// Counting leases reads each of them. The rest takes the same time however many there are.
    pub(crate) fn without_leases(store: &Store, cache: Locked<'_>) -> Self {
        let counters = store.counters();
        Self {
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
            leases: 0,
            max_bytes: cache.limits().bytes.min(cache.limits().charged),
            max_regions: cache.limits().regions,
            stale_regions: counters.stale_regions.load(Relaxed),
        }
    }
}
