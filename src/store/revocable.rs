//! What the clones of a revocable lease share.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::nic::verbs::{Pd, Window};
use crate::sys::heap::try_box;
use crate::{Access, Error, Result};

/// `L` is a lease.
pub(super) struct Revocable<L> {
    window: Option<(Arc<Pd>, Window)>,
    /// Keeps the MR: the one beneath the window, or with no window the one whose keys are used.
    pin: L,
    access: Access,
    clones: AtomicUsize,
}

impl<L> Revocable<L> {
    /// Gives the address of a new one, which has one clone.
    pub(super) fn create(
        pin: L,
        window: Option<(Arc<Pd>, Window)>,
        access: Access,
    ) -> Result<usize> {
        let boxed = try_box(Self {
            window,
            pin,
            access,
            clones: AtomicUsize::new(1),
        });
        let boxed = boxed.map_err(|_| Error::out_of_memory())?;
        Ok(Box::into_raw(boxed).expose_provenance())
    }

    /// # Safety
    /// `addr` came from [`Self::create`], and one of its clones lasts for `'a`.
    pub(super) unsafe fn at<'a>(addr: usize) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(addr) }
    }

    pub(super) fn add_clone(&self) {
        self.clones.fetch_add(1, Relaxed);
    }

    /// Gives it to the last clone, which ends the remote key by dropping it.
    ///
    /// # Safety
    /// As for [`Self::at`], and that clone is not used again.
    pub(super) unsafe fn remove_clone(addr: usize) -> Option<Box<Self>> {
        // SAFETY: the caller's promise, and only the last clone takes the box.
        unsafe {
            let is_last = Self::at(addr).clones.fetch_sub(1, AcqRel) == 1;
            is_last.then(|| Box::from_raw(ptr::with_exposed_provenance_mut(addr)))
        }
    }

    pub(super) fn pin(&self) -> &L {
        &self.pin
    }

    pub(super) fn access(&self) -> Access {
        self.access
    }

    pub(super) fn window_key(&self) -> Option<u64> {
        self.window.as_ref().map(|(_, window)| window.rkey())
    }
}

impl<L> Drop for Revocable<L> {
    fn drop(&mut self) {
        if let Some((pd, window)) = self.window.take() {
            pd.windows().unbind(window);
        }
    }
}
