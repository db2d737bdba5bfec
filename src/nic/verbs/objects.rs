//! Verbs objects that destroy themselves.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};

use super::Pd;
use crate::sys::fork::Generation;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{created, status};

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
        // SAFETY: the promise made to `new`.
        if let Err(error) = status(unsafe { (self.destroy)(self.as_ptr()) }) {
            log::debug!("cannot destroy {}: {error}", std::any::type_name::<T>());
        }
    }
}

impl Owned<ibv_qp> {
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.as_ptr()).qp_num }
    }
}

impl Pd {
    /// # Safety
    /// The queue must be dropped before `self`.
    pub(crate) unsafe fn create_cq(&self, depth: u32) -> io::Result<Owned<ibv_cq>> {
        let (verbs, depth) = (self.verbs(), c_int::try_from(depth).unwrap_or(c_int::MAX));
        // SAFETY: the context is open, and the new queue is ours.
        unsafe {
            let cq =
                (verbs.ibv_create_cq)(self.context(), depth, ptr::null_mut(), ptr::null_mut(), 0);
            Ok(Owned::new(created(cq)?, verbs.ibv_destroy_cq))
        }
    }

    /// Makes a queue pair, and leaves in `sizes` what the device granted.
    ///
    /// # Safety
    /// Both completion queues are this device's. The pair must be dropped before them and `self`.
    pub(crate) unsafe fn create_qp(
        &self,
        transport: ibv_qp_type,
        [sends, receives]: [&Owned<ibv_cq>; 2],
        sizes: &mut ibv_qp_cap,
    ) -> io::Result<Owned<ibv_qp>> {
        let mut attr = ibv_qp_init_attr {
            send_cq: sends.as_ptr(),
            recv_cq: receives.as_ptr(),
            cap: *sizes,
            qp_type: transport,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        let qp = created(unsafe { (self.verbs().ibv_create_qp)(self.as_ptr(), &mut attr) })?;
        *sizes = attr.cap;
        // SAFETY: the new pair is ours.
        Ok(unsafe { Owned::new(qp, self.verbs().ibv_destroy_qp) })
    }

    /// Moves a queue pair of this device to `attr.qp_state`, setting the fields in `mask`.
    pub(crate) fn modify_qp(
        &self,
        qp: &Owned<ibv_qp>,
        mut attr: ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> io::Result<()> {
        let mask = (mask | IBV_QP_STATE) as c_int;
        // SAFETY: the pair is live.
        status(unsafe { (self.verbs().ibv_modify_qp)(qp.as_ptr(), &mut attr, mask) })
    }
}
