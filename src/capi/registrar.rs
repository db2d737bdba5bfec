//! A NIC made of the caller's callbacks.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr;

use super::boundary::{Context, call, output};
use super::domain::{borrow, pinfold_domain};
use super::lease::pinfold_keys;
use super::sized::{Growable, read_sized};
use crate::{Error, ErrorKind, Keys, Registrar, Registration, Request, Result};

/// A range to register, with all that is known of it.
#[repr(C)]
pub struct pinfold_request {
    /// sizeof this struct in the library.
    pub size: usize,
    /// The address by which the keys must reach the first byte.
    pub addr: *mut c_void,
    /// Its length, never zero.
    pub len: usize,
    /// Where the first byte lies in the dma-buf.
    pub dmabuf_offset: u64,
    /// The dma-buf behind the memory, or -1. The library owns it, and may close it after the call.
    pub dmabuf_fd: c_int,
    /// The rights to grant.
    pub access: u32,
    /// The kind of memory: a `PINFOLD_KIND_*`.
    pub kind: u32,
}

/// How to register with a NIC of the caller's own. The callbacks may allocate and free, and run on
/// any thread, several at once. They give 0 or a negative errno; on -ENOMEM, -ENOSPC or -EAGAIN the
/// domain evicts and asks again. They must refuse memory that they cannot pin.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_registrar_ops {
    /// sizeof this struct, so that it can grow.
    pub size: usize,
    /// Registers a range, and gives its keys and a cookie.
    pub reg: Option<
        unsafe extern "C" fn(
            ctx: *mut c_void,
            addr: *mut c_void,
            len: usize,
            access: u32,
            keys: *mut pinfold_keys,
            cookie: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Undoes a registration.
    pub dereg: Option<unsafe extern "C" fn(ctx: *mut c_void, cookie: *mut c_void)>,
    /// Optional, and then called in place of `reg`: it is also told the memory's kind and dma-buf.
    pub reg_request: Option<
        unsafe extern "C" fn(
            ctx: *mut c_void,
            request: *const pinfold_request,
            keys: *mut pinfold_keys,
            cookie: *mut *mut c_void,
        ) -> c_int,
    >,
    /// The longest range that one registration can cover, or 0 for no limit.
    pub max_len: usize,
}

// SAFETY: it starts with its size, and holds only numbers and optional functions.
unsafe impl Growable for pinfold_registrar_ops {
    const FIRST_SIZE: usize = offset_of!(Self, reg_request);
}

struct Callbacks {
    ops: pinfold_registrar_ops,
    context: Context,
}

impl Registrar for Callbacks {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        let (mut keys, mut cookie) = (pinfold_keys::default(), ptr::null_mut());
        let (ctx, addr, access) = (
            self.context.get(),
            request.addr as *mut c_void,
            request.access.bits(),
        );
        let status = match (self.ops.reg_request, self.ops.reg) {
            (Some(register), _) => {
                let request = pinfold_request {
                    size: size_of::<pinfold_request>(),
                    addr,
                    len: request.len,
                    dmabuf_offset: request.dmabuf.map_or(0, |dmabuf| dmabuf.offset),
                    dmabuf_fd: request.dmabuf.map_or(-1, |dmabuf| dmabuf.fd.as_raw_fd()),
                    access,
                    kind: request.kind.to_raw(),
                };
                // SAFETY: the header's contract.
                unsafe { register(ctx, &request, &mut keys, &mut cookie) }
            }
            // SAFETY: the header's contract.
            (None, Some(register)) if request.dmabuf.is_none() => unsafe {
                register(ctx, addr, request.len, access, &mut keys, &mut cookie)
            },
            _ => {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    libc::EOPNOTSUPP,
                    "`reg` cannot be told of a dma-buf",
                )
                .remedy("give the registrar a `reg_request` callback"));
            }
        };
        if status != 0 {
            return Err(Error::new(
                ErrorKind::System,
                status.saturating_abs(),
                "the registrar's callback refused it",
            ));
        }
        Ok(Registration::new(
            Keys {
                lkey: keys.lkey,
                rkey: keys.rkey,
            },
            cookie as usize,
        ))
    }

    unsafe fn deregister(&self, registration: Registration) {
        if let Some(deregister) = self.ops.dereg {
            // SAFETY: the header's contract.
            unsafe { deregister(self.context.get(), registration.cookie as *mut c_void) }
        }
    }

    fn max_len(&self) -> usize {
        if self.ops.max_len == 0 {
            usize::MAX
        } else {
            self.ops.max_len
        }
    }
}

/// Adds a NIC made of callbacks. `ops` is copied; the caller keeps `ctx` until the domain is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_registrar(
    domain: *mut pinfold_domain,
    ops: *const pinfold_registrar_ops,
    ctx: *mut c_void,
    nic: *mut u32,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (domain, ops, nic) = unsafe {
            (
                borrow(domain)?,
                read_sized(ops, "ops")?,
                output(nic, "nic")?,
            )
        };
        if ops.dereg.is_none() || ops.reg.is_none() && ops.reg_request.is_none() {
            return Err(Error::invalid("the registrar lacks a callback")
                .remedy("set `dereg`, and `reg` or `reg_request`"));
        }
        nic.write(
            domain
                .add_registrar(Callbacks {
                    ops,
                    context: Context::new(ctx),
                })?
                .index(),
        );
        Ok(())
    })
}
