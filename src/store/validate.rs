//! Putting a validator's verdict together with the changes that the cache has been told of.

use std::ops::Range;

use super::record::{Locked, Record, RegionRef, watched};
use super::state::Store;
use crate::cache::{Owner, Probe, RegionId, State};
use crate::sys::thread::NoCancel;
use crate::watch::{Check, Verdict, Watched};

impl Probe<Record> for &Store {
    #[inline]
    fn is_valid(self, region: RegionRef<'_>) -> bool {
        region.payload().skips_probe()
            || self
                .validators()
                .check(watched(region), &Check::Hit(region.leased()))
                == Verdict::Valid
    }

    #[inline(never)]
    fn is_unaffected(self, region: RegionRef<'_>) -> bool {
        self.validators().is_unaffected(watched(region))
    }
}

/// Under the lock, whether nothing has been reported against a cached region.
pub(super) fn is_quiet(store: &Store, cache: &Locked<'_>, id: RegionId) -> bool {
    let record = cache
        .payload(id)
        .filter(|_| cache.state(id) == State::Cached);
    record.is_some_and(|Record { validator, .. }| {
        store.validators().check(
            Watched {
                id,
                range: cache.range(id),
                validator,
            },
            &Check::Reported,
        ) == Verdict::Valid
    })
}

/// Whether a region that was cached can serve new leases on `bytes`. If it has changed, it is retired.
pub(super) fn check_cached(store: &Store, region: RegionRef<'_>, bytes: Range<usize>) -> Verdict {
    let check = Check::Reuse(bytes, region.payload().registration_time());
    let verdict = store.validators().check(watched(region), &check);
    store.change(|cache| {
        if verdict == Verdict::Changed {
            cache.retire_changed(region.id());
        }
        match cache.state(region.id()) {
            State::Cached => verdict,
            _ => Verdict::Changed,
        }
    })
}

/// Whether a lease's bytes are still what was registered, whatever became of the rest of its region.
pub(super) fn is_unchanged(store: &Store, region: RegionRef<'_>) -> bool {
    store
        .validators()
        .check(watched(region), &Check::Leased(region.leased()))
        == Verdict::Valid
        && store.change(|cache| !cache.has_changed(region.id(), &region.leased()))
}

/// Whether a lease's bytes are known to be what was registered.
pub(super) fn is_current(store: &Store, region: RegionRef<'_>) -> bool {
    region.would_hit(store)
        || region.payload().validator.is_cacheable() && {
            let _no_cancel = NoCancel::new();
            is_unchanged(store, region)
        }
}
