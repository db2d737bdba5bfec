//! A completion queue, and the contexts by which requests are known in it.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use super::domain::FabricDomain;
use super::ffi::*;
use super::library::Libfabric;
use super::object::{Fid, check, failure, operation};
use crate::Result;

/// A provider may use `room` while the request is out.
#[derive(Default)]
#[repr(C)]
struct Context {
    room: fi_context2,
    id: u64,
}

/// One for each value of the low byte of an id. Where the provider needs none, an id stands for its own.
struct Contexts(Box<[UnsafeCell<Context>]>);

// SAFETY: each context belongs to one request at a time.
unsafe impl Send for Contexts {}
// SAFETY: as above.
unsafe impl Sync for Contexts {}

/// Endpoints share one only where [`can_be_shared`](Self::can_be_shared).
pub(crate) struct Completions {
    pub(super) cq: Fid<fid_cq>,
    fd: Option<RawFd>,
    contexts: Contexts,
    pub(super) domain: Arc<FabricDomain>,
}

impl Completions {
    /// Closing an endpoint spoils its queue on `ofi_rxm`, and in mid-read on the `tcp` of before 1.18,
    /// which then frees that request twice.
    pub(crate) fn can_be_shared(domain: &FabricDomain) -> bool {
        domain.info().is_connected() && Libfabric::loaded().api >= 1 << 16 | 18
    }

    pub(crate) fn new(domain: &Arc<FabricDomain>) -> Result<Arc<Self>> {
        let (parent, info) = (domain.domain.as_ptr(), domain.info());
        let needs_contexts = info.get().mode & (FI_CONTEXT | FI_CONTEXT2) != 0;
        let open = |wait_obj| {
            let mut attr = fi_cq_attr {
                size: if Self::can_be_shared(domain) {
                    8192
                } else {
                    256
                },
                format: FI_CQ_FORMAT_MSG,
                wait_obj,
                ..Default::default()
            };
            // SAFETY: the queue's field is dropped before the domain's.
            unsafe {
                Fid::<fid_cq>::open("open a completion queue", |out| {
                    operation!(
                        (*parent).ops,
                        cq_open(parent, &mut attr, out, ptr::null_mut())
                    )
                })
            }
        };
        let (fd, cq) = match open(FI_WAIT_FD) {
            Ok(cq) => (cq.wait_fd(), cq),
            Err(_) => (None, open(FI_WAIT_NONE)?),
        };
        Ok(Arc::new(Self {
            cq,
            fd,
            contexts: Contexts(
                (0..=u8::MAX)
                    .filter(|_| needs_contexts)
                    .map(|_| UnsafeCell::default())
                    .collect(),
            ),
            domain: Arc::clone(domain),
        }))
    }

    /// # Safety
    /// No request is out whose id has the same low byte, if the queue is an unconnected endpoint's.
    pub(super) unsafe fn context_of(&self, id: u64) -> *mut c_void {
        let Some(context) = self.contexts.0.get(usize::from(id as u8)) else {
            return ptr::without_provenance_mut(id as usize);
        };
        // SAFETY: the caller's promise.
        unsafe { (*context.get()).id = id };
        context.get().cast()
    }

    /// `None` if the provider can only be polled.
    pub(crate) fn fd(&self) -> Option<RawFd> {
        self.fd
    }

    pub(crate) fn may_sleep(&self) -> bool {
        self.fd.is_none() || self.domain.may_sleep_on(&self.cq)
    }

    /// Drives the provider, and passes on some completions, each as its id and the bytes received.
    /// Says whether that left none.
    pub(crate) fn poll(&self, mut take: impl FnMut(u64, Result<usize>)) -> Result<bool> {
        /// Later releases have a longer entry.
        #[derive(Default)]
        #[repr(C)]
        struct WithRoom(fi_cq_err_entry, [u64; 4]);
        const BATCH: usize = 64;
        let (cq, mut room) = (self.cq.as_ptr(), [fi_cq_msg_entry::default(); BATCH]);
        let mut take = |context: *mut c_void, outcome| match !self.contexts.0.is_empty() {
            // An error that a peer has caused belongs to no request.
            _ if context.is_null() => {}
            // SAFETY: it is one of this queue's.
            true => take(unsafe { (*context.cast::<Context>()).id }, outcome),
            false => take(context.addr() as u64, outcome),
        };
        // SAFETY: the queue is live, and its format is that of `room`.
        match unsafe { operation!((*cq).ops, read(cq, room.as_mut_ptr().cast(), BATCH)) } {
            empty if empty == -libc::EAGAIN as isize => return Ok(true),
            failed if failed == -(FI_EAVAIL as isize) => {
                let mut entry = WithRoom::default();
                // SAFETY: as above.
                if unsafe { operation!((*cq).ops, readerr(cq, (&raw mut entry).cast(), 0)) } > 0 {
                    take(
                        entry.0.op_context,
                        Err(failure(entry.0.err.abs(), "complete a request")),
                    );
                }
            }
            count => {
                for entry in &room[..check(count, "poll for completions")?] {
                    take(entry.op_context, Ok(entry.len));
                }
            }
        }
        Ok(false)
    }
}
