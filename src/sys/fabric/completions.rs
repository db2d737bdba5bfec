//! A completion queue, and the contexts by which requests are known in it.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Mutex};

use super::domain::FabricDomain;
use super::ffi::*;
use super::object::{Fid, check, failure, operation};
use crate::Result;
use crate::sys::sync::lock;

const DEPTH: usize = 8192;

/// A provider may use `room` while the request is out.
#[derive(Default)]
#[repr(C)]
struct Context {
    room: fi_context2,
    id: u64,
}

/// One for each value of the low byte of an id.
#[derive(Default)]
struct Table(Box<[UnsafeCell<Context>]>);

// SAFETY: each context belongs to one request at a time.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

/// One endpoint's contexts. Where the provider needs none, an id stands for its own.
pub(super) struct Contexts {
    table: Table,
    queue: Arc<Completions>,
}

impl Contexts {
    pub(super) fn new(queue: &Arc<Completions>) -> Self {
        let count = if queue.needs_contexts { 256 } else { 0 };
        Self {
            table: Table((0..count).map(|_| UnsafeCell::default()).collect()),
            queue: Arc::clone(queue),
        }
    }

    /// # Safety
    /// No request of the endpoint is out whose id has the same low byte.
    pub(super) unsafe fn of(&self, id: u64) -> *mut c_void {
        let Some(context) = self.table.0.get(usize::from(id as u8)) else {
            return ptr::without_provenance_mut(id as usize);
        };
        // SAFETY: the caller's promise.
        unsafe { (*context.get()).id = id };
        context.get().cast()
    }
}

impl Drop for Contexts {
    fn drop(&mut self) {
        if self.queue.needs_contexts && !self.queue.cq.is_inherited() {
            lock(&self.queue.orphans).push(std::mem::take(&mut self.table));
        }
    }
}

pub(crate) struct Completions {
    pub(super) cq: Fid<fid_cq>,
    fd: Option<RawFd>,
    needs_contexts: bool,
    /// The contexts of closed endpoints, which completions in the queue may still point at.
    orphans: Mutex<Vec<Table>>,
    pub(super) domain: Arc<FabricDomain>,
}

impl Completions {
    pub(crate) fn new(domain: &Arc<FabricDomain>) -> Result<Arc<Self>> {
        let parent = domain.domain.as_ptr();
        let open = |wait_obj| {
            let mut attr = fi_cq_attr {
                size: DEPTH,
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
            needs_contexts: domain.info().get().mode & (FI_CONTEXT | FI_CONTEXT2) != 0,
            orphans: Mutex::default(),
            domain: Arc::clone(domain),
        }))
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
        let orphans = self.needs_contexts.then(|| lock(&self.orphans).len());
        let (cq, mut room) = (self.cq.as_ptr(), [fi_cq_msg_entry::default(); BATCH]);
        let mut take = |context: *mut c_void, outcome| match self.needs_contexts {
            // An error that a peer has caused belongs to no request.
            _ if context.is_null() => {}
            // SAFETY: a table is kept until the queue has been empty since its endpoint was closed.
            true => take(unsafe { (*context.cast::<Context>()).id }, outcome),
            false => take(context.addr() as u64, outcome),
        };
        // SAFETY: the queue is live, and its format is that of `room`.
        match unsafe { operation!((*cq).ops, read(cq, room.as_mut_ptr().cast(), BATCH)) } {
            empty if empty == -libc::EAGAIN as isize => {
                orphans.inspect(|&count| drop(lock(&self.orphans).drain(..count)));
                return Ok(true);
            }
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
