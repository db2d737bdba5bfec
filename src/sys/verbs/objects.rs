//! Verbs objects that destroy themselves.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::super::fork::Generation;
use super::ffi::ibv_qp;

/// A verbs object and its destructor. Its owner keeps what it was made from alive for longer.
pub(crate) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the device file, and would destroy its parent's object.
    generation: Generation,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` is live, nothing else destroys it, and `destroy` is its destructor.
    pub(crate) unsafe fn new(
        object: NonNull<T>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Self {
        Self {
            object,
            destroy,
            generation: Generation::now(),
        }
    }

    pub(crate) fn get(&self) -> NonNull<T> {
        self.object
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return;
        }
        // A failure is not logged, since queues are dropped under locks.
        // SAFETY: the promise made to `new`.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

impl Owned<ibv_qp> {
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.as_ptr()).qp_num }
    }
}
