//! Making memory regions on a protection domain.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use super::{Avoid, Pd};
use crate::error::errno_of;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Verbs, created, keys_of, status};
use crate::{Access, DmaBufRange, Registrar, Registration, Request, Result};

const _: () = {
    assert!(Access::LOCAL_WRITE.bits() == IBV_ACCESS_LOCAL_WRITE);
    assert!(Access::REMOTE_WRITE.bits() == IBV_ACCESS_REMOTE_WRITE);
    assert!(Access::REMOTE_READ.bits() == IBV_ACCESS_REMOTE_READ);
    assert!(Access::REMOTE_ATOMIC.bits() == IBV_ACCESS_REMOTE_ATOMIC);
};

impl Pd {
    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn reg_dmabuf_mr(
        &self,
        request: &Request<'_>,
        DmaBufRange { fd, offset }: DmaBufRange<'_>,
        flags: ibv_access_flags,
    ) -> Result<NonNull<ibv_mr>> {
        let register = self.verbs().ibv_reg_dmabuf_mr;
        let register = register.ok_or_else(|| Verbs::lacks("ibv_reg_dmabuf_mr"))?;
        let (iova, fd) = (request.addr as u64, fd.as_raw_fd());
        self.ordering()
            .register(flags, |flags| {
                // SAFETY: the protection domain is live; the rest is the caller's promise.
                created(unsafe {
                    register(self.as_ptr(), offset, request.len, iova, fd, flags as c_int)
                })
            })
            .map_err(|error| self.refusal("ibv_reg_dmabuf_mr", request, &error))
    }

    /// # Safety
    /// As for [`Registrar::register`].
    pub(crate) unsafe fn register_avoiding(
        &self,
        request: &Request<'_>,
        avoid: Avoid,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise, and the region is new.
        unsafe {
            let register = |flags| match request.dmabuf {
                Some(range) => self.reg_dmabuf_mr(request, range, flags),
                None => self
                    .reg_mr(request.addr, request.len, flags)
                    .map_err(|error| self.refusal("ibv_reg_mr", request, &error)),
            };
            let (bytes, flags) = (
                request.addr..request.addr + request.len,
                self.access_flags(request.access),
            );
            let mr = self
                .published_keys()
                .register(self, &bytes, flags, avoid, register)?;
            Ok(Registration::new(
                keys_of(mr),
                mr.as_ptr().expose_provenance(),
            ))
        }
    }

    /// No query tells, so ask with no file: only a driver that has the verb gets as far as EBADF.
    pub(crate) fn supports_dmabuf(&self) -> bool {
        self.verbs().ibv_reg_dmabuf_mr.is_some_and(|register| {
            let probe = |flags| {
                // SAFETY: the protection domain is live, and nothing is registered.
                created(unsafe { register(self.as_ptr(), 0, 1, 0, -1, flags as c_int) })
            };
            [0, IBV_ACCESS_RELAXED_ORDERING].into_iter().any(|flags| {
                let outcome = self.ordering().register(flags, probe);
                outcome.is_err_and(|error| errno_of(&error) == libc::EBADF)
            })
        })
    }
}

impl Registrar for Pd {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.register_avoiding(request, Avoid::Released) }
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
