//! What a cache needs of whoever registers its regions, and the steps that cross its lock.
//!
//! A region dies under the lock, and is handed to [`Owner::destroy`] only by [`Owner::unlock`],
//! which consumes the guard. So no deregistration can run under the lock.

use std::ops::{Deref, Range};
use std::ptr;
use std::time::Duration;

use super::hazard::Hazard;
use super::locked::{Cache, Locked};
use super::region::RegionId;

/// How long a waiter sleeps before it looks again of its own accord.
pub(crate) const RECHECK: Duration = Duration::from_millis(100);

pub(crate) trait Owner: Sized {
    type Payload;

    fn cache(&self) -> &Cache<Self::Payload>;

    /// Applies the changes that a watch has reported.
    fn apply_changes(&self, cache: &mut Locked<'_, Self::Payload>);

    /// Deregisters a region that no lease has.
    fn destroy(&self, id: RegionId, range: Range<usize>, payload: &Self::Payload);

    /// The cache is closed and its last region is gone. It may be called more than once.
    fn finish(&self);

    /// What its hazards lead back to.
    fn address(&self) -> *const () {
        ptr::from_ref(self).cast()
    }

    /// Locks the cache, and brings it up to date. End with [`Self::unlock`].
    fn lock(&self) -> Locked<'_, Self::Payload> {
        self.update(self.cache().lock())
    }

    /// Unlocks until another thread has made progress, then is as [`Self::lock`].
    fn wait<'a>(&self, cache: Locked<'a, Self::Payload>) -> Locked<'a, Self::Payload> {
        self.update(cache.wait(RECHECK))
    }

    #[inline(always)]
    fn update<'a>(&self, mut cache: Locked<'a, Self::Payload>) -> Locked<'a, Self::Payload> {
        self.apply_changes(&mut cache);
        if cache.lookup().has_stray_references() {
            cache.drop_stray_references();
            cache.trim();
        }
        cache
    }

    /// Unlocks, and destroys the regions that nobody needs any more.
    #[inline]
    fn unlock(&self, cache: Locked<'_, Self::Payload>) {
        if cache.has_work_left() {
            destroy_garbage(self, cache);
        }
    }

    fn change<R>(&self, change: impl FnOnce(&mut Locked<'_, Self::Payload>) -> R) -> R {
        let mut cache = self.lock();
        let result = change(&mut cache);
        self.unlock(cache);
        result
    }

    /// Ends a lease under the lock, so that if it was its region's last, this thread deregisters.
    fn release_now(&self, hazard: &Hazard) {
        self.change(|cache| {
            let _ = hazard.clear();
            cache.uncount_if_released(hazard);
            cache.trim();
            // Others may be waiting for a registration that has failed.
            cache.wake_waiters();
        });
    }

    /// Destroys what no lease has, in a cache that is closed. If `waits`, no other thread is still
    /// destroying when it returns.
    fn drain(&self, waits: bool) {
        self.change(|cache| {
            cache.retire_where(|_, _| true);
            // A release that has cleared its hazard may not have reached the lock yet.
            cache.drop_released_references();
        });
        let mut cache = self.cache().lock();
        while cache.dying() > 0 && waits {
            if cache.has_work_left() {
                self.unlock(cache);
                cache = self.cache().lock();
            } else {
                cache = cache.wait(RECHECK);
            }
        }
        finish_if_empty(self, cache);
    }
}

/// The rest of a release whose [`Hazard::clear`] was true.
///
/// With the hazard clear its owner may be gone, so `find` looks that address up among the owners
/// that are alive, and keeps it so.
pub(crate) fn finish_release<O: Owner, R: Deref<Target = O>>(
    hazard: &Hazard,
    find: impl FnOnce(*const ()) -> Option<R>,
) {
    if hazard.still_has_reference()
        && let Some(owner) = find(hazard.owner())
    {
        owner.change(|cache| {
            // The hazard may be from a closed cache whose owner had this one's address.
            if hazard.owner() == owner.address() {
                cache.uncount_if_released(hazard);
                cache.trim();
            }
        });
    }
}

fn destroy_garbage<O: Owner>(owner: &O, mut cache: Locked<'_, O::Payload>) {
    cache.scan_retired();
    // SAFETY: the owner, and so its cache, outlasts this call.
    let garbage = unsafe { cache.split().1.regions.take_garbage() };
    drop(cache);
    if garbage.is_empty() {
        return;
    }
    let destroyed = garbage.destroy(|id, range, payload| owner.destroy(id, range, payload));
    let mut cache = owner.cache().lock();
    destroyed.for_each(|id| cache.split().1.regions.recycle(id));
    cache.wake_waiters();
    finish_if_empty(owner, cache);
}

fn finish_if_empty<O: Owner>(owner: &O, cache: Locked<'_, O::Payload>) {
    let is_finished = owner.cache().is_closed() && cache.ids().is_empty();
    drop(cache);
    if is_finished {
        owner.finish();
    }
}
