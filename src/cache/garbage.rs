//! Dead regions on their way from under the lock to being deregistered.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::region::{Region, RegionId};

/// A list of dead regions, linked through themselves so that freeing memory needs none.
pub(super) struct Garbage<'a, T> {
    first: Option<&'a Region>,
    payloads: PhantomData<Box<T>>,
}

impl<'a, T> Garbage<'a, T> {
    /// # Safety
    /// Each region from `first` on owns a boxed `T`, and is this list's alone until it is recycled.
    pub(super) unsafe fn new(first: Option<&'a Region>) -> Self {
        Self {
            first,
            payloads: PhantomData,
        }
    }

    fn regions(&self) -> impl Iterator<Item = &'a Region> + use<'a, T> {
        // SAFETY: the links are to regions of the same cache.
        std::iter::successors(self.first, |region| unsafe {
            region.next.load(Relaxed).as_ref()
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Hands each payload to `destroy`, and gives the numbers that can then be recycled.
    pub(super) fn destroy<F>(self, mut destroy: F) -> impl Iterator<Item = RegionId> + use<'a, T, F>
    where
        F: FnMut(RegionId, Range<usize>, &T),
    {
        for region in self.regions() {
            let payload = region.payload.load(Relaxed);
            region.payload.store(ptr::null_mut(), Relaxed);
            // SAFETY: the region owned the box, and no longer does.
            let payload = unsafe { Box::<T>::from_raw(payload.cast()) };
            destroy(region.id(), region.range(), &payload);
        }
        self.regions().map(Region::id)
    }
}
