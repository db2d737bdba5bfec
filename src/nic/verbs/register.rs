//! Making memory regions on a protection domain.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use super::Pd;
use crate::error::errno_of;
use crate::hmem::Kind;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Verbs, created, status};
use crate::{
    Access, DmaBufRange, Error, ErrorKind, Keys, Registrar, Registration, Request, Result,
};

const _: () = {
    assert!(Access::LOCAL_WRITE.bits() == IBV_ACCESS_LOCAL_WRITE);
    assert!(Access::REMOTE_WRITE.bits() == IBV_ACCESS_REMOTE_WRITE);
    assert!(Access::REMOTE_READ.bits() == IBV_ACCESS_REMOTE_READ);
    assert!(Access::REMOTE_ATOMIC.bits() == IBV_ACCESS_REMOTE_ATOMIC);
};

impl Pd {
    pub(super) fn access_flags(&self, access: Access) -> ibv_access_flags {
        let ordering = match self.relaxed_ordering() {
            true => IBV_ACCESS_RELAXED_ORDERING,
            false => 0,
        };
        (access.with_implied() & Access::all()).bits() | ordering
    }

    /// `ibv_reg_mr`, as the header's macro expands it.
    ///
    /// # Safety
    /// As for [`Registrar::register`].
    pub(super) unsafe fn reg_mr(
        &self,
        addr: usize,
        len: usize,
        flags: ibv_access_flags,
    ) -> io::Result<NonNull<ibv_mr>> {
        let start = ptr::with_exposed_provenance_mut::<c_void>(addr);
        // SAFETY: the protection domain is live; the rest is the caller's promise.
        created(unsafe {
            match self.verbs().ibv_reg_mr_iova2 {
                // Only this entry point drops optional flags that the kernel does not know.
                Some(register) if flags & IBV_ACCESS_RELAXED_ORDERING != 0 => {
                    register(self.as_ptr(), start, len, addr as u64, flags)
                }
                _ => (self.verbs().ibv_reg_mr)(self.as_ptr(), start, len, flags as c_int),
            }
        })
    }

    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn reg_dmabuf_mr(
        &self,
        request: &Request<'_>,
        DmaBufRange { fd, offset }: DmaBufRange<'_>,
    ) -> Result<NonNull<ibv_mr>> {
        let register = self.verbs().ibv_reg_dmabuf_mr;
        let register = register.ok_or_else(|| Verbs::lacks("ibv_reg_dmabuf_mr"))?;
        let (iova, flags) = (
            request.addr as u64,
            self.access_flags(request.access) as c_int,
        );
        // SAFETY: the protection domain is live; the rest is the caller's promise.
        created(unsafe {
            register(
                self.as_ptr(),
                offset,
                request.len,
                iova,
                fd.as_raw_fd(),
                flags,
            )
        })
        .map_err(|error| self.refusal("ibv_reg_dmabuf_mr", request, &error))
    }

    /// No query tells, so ask with no file: only a driver that has the verb gets as far as EBADF.
    pub(crate) fn supports_dmabuf(&self) -> bool {
        self.verbs().ibv_reg_dmabuf_mr.is_some_and(|register| {
            // SAFETY: the protection domain is live, and nothing is registered.
            let outcome = created(unsafe { register(self.as_ptr(), 0, 1, 0, -1, 0) });
            outcome.is_err_and(|error| errno_of(&error) == libc::EBADF)
        })
    }

    /// Explains why `verb` refused `request`.
    pub(super) fn refusal(&self, verb: &str, request: &Request<'_>, error: &io::Error) -> Error {
        let errno = errno_of(error);
        let (kind, remedy) = match errno {
            libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS if request.dmabuf.is_some() => {
                (
                    ErrorKind::Unavailable,
                    "this NIC's driver cannot register a dma-buf; copy through host memory",
                )
            }
            libc::EFAULT if request.kind != Kind::System => (
                ErrorKind::Unavailable,
                "load the GPU's peer-memory module, or copy through host memory",
            ),
            libc::EFAULT => (
                ErrorKind::BadMemory,
                "the whole range must be mapped, and writable if write access is asked for",
            ),
            libc::ENOMEM | libc::EPERM => (
                ErrorKind::Limit,
                "raise RLIMIT_MEMLOCK (`ulimit -l`), or hold fewer registrations",
            ),
            libc::ENOSPC | libc::EAGAIN | libc::EBUSY => (
                ErrorKind::Limit,
                "the NIC or the rdma cgroup is out of keys; hold fewer registrations",
            ),
            libc::EIO | libc::ENODEV => (
                ErrorKind::Unavailable,
                "the device failed or was removed; use another NIC",
            ),
            _ => (
                ErrorKind::System,
                "check that the NIC supports these rights and this kind of memory",
            ),
        };
        let (name, Request { addr, len, .. }) = (self.name(), request);
        let cause = format!("{verb} on {name} refused {len} bytes at {addr:#x}");
        Error::new(kind, errno, cause).remedy(remedy)
    }
}

/// # Safety
/// `mr` is live.
pub(super) unsafe fn keys_of(mr: NonNull<ibv_mr>) -> Keys {
    // SAFETY: the caller's promise.
    let mr = unsafe { mr.as_ref() };
    Keys {
        lkey: mr.lkey.into(),
        rkey: mr.rkey.into(),
    }
}

impl Registrar for Pd {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        // SAFETY: the caller's promise, and the region is new.
        unsafe {
            let mr = match request.dmabuf {
                Some(range) => self.reg_dmabuf_mr(request, range)?,
                None => self
                    .reg_mr(request.addr, request.len, self.access_flags(request.access))
                    .map_err(|error| self.refusal("ibv_reg_mr", request, &error))?,
            };
            Ok(Registration::new(
                keys_of(mr),
                mr.as_ptr().expose_provenance(),
            ))
        }
    }

    unsafe fn deregister(&self, registration: Registration) {
        let mr = ptr::with_exposed_provenance_mut(registration.cookie);
        // SAFETY: the cookie is a live region of this protection domain.
        match status(unsafe { (self.verbs().ibv_dereg_mr)(mr) }) {
            // A removed device has destroyed its regions already.
            Err(error) if errno_of(&error) != libc::EIO => {
                log::warn!("ibv_dereg_mr on {} failed: {error}", self.name());
            }
            _ => {}
        }
    }

    fn max_len(&self) -> usize {
        match usize::try_from(self.limits().max_mr_size) {
            Ok(0) | Err(_) => usize::MAX,
            Ok(limit) => limit,
        }
    }
}
