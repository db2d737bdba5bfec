//! The hits that need no lock.

use super::lease::Lease;
use super::state::Store;
use super::threads::free_hazard;
use crate::cache::{Owner, Query};

#[inline(always)]
pub(crate) fn hit(store: &Store, query: Query) -> Option<Lease> {
    Some(Lease::cached(query.nic, store.cache().lookup().hit(query)?))
}

#[inline(always)]
pub(crate) fn search(store: &Store, query: Query) -> Option<Lease> {
    let lookup = store.cache().lookup();
    let found = lookup.search(query, store);
    if lookup.has_stray_references() && !store.is_inherited() {
        store.validators().queue().doorbell().ring();
    }
    Some(Lease::cached(query.nic, found?))
}

/// All that can be done after [`hit`] without waiting.
#[inline(never)]
pub(crate) fn try_harder(store: &Store, query: Query) -> Option<Lease> {
    search(store, query).or_else(|| {
        // This thread may lack a hazard, or a change from before the region may wait in the queue.
        store.check_usable().ok()?;
        let mut cache = store.cache().try_lock()?;
        free_hazard(store, &mut cache).ok()?;
        store.apply_changes(&mut cache);
        if cache.has_work_left() {
            store.validators().queue().doorbell().ring();
        }
        drop(cache);
        search(store, query)
    })
}
