//! Allocating, classifying, copying, exporting and leasing memory.

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::with_exposed_provenance_mut as pointer;

use super::{HANDLES, Registered, mapping_over, raw_driver};
use crate::capi::boundary::{call, null, output};
use crate::capi::domain::pinfold_domain;
use crate::capi::lease::{lend, pinfold_lease};
use crate::capi::sized::{Growable, write_sized};
use crate::hmem::{self, BasePtr, DevicePtr, Flags, HostPtr, Kind, Place};
use crate::{Access, Error, Nic, Result};

/// What is special about some memory.
#[repr(C)]
pub enum pinfold_memory_flags {
    /// The driver moves it between host and device, so it cannot be pinned.
    PINFOLD_MEMORY_MANAGED = 1,
    /// Host memory that a device's driver allocated or was told of.
    PINFOLD_MEMORY_HOST_PINNED = 2,
    /// Opened from a peer's IPC handle.
    PINFOLD_MEMORY_PEER = 4,
    /// It may be one chunk of a virtual range that goes on in the next allocation.
    PINFOLD_MEMORY_CHUNK = 8,
}

const _: () = {
    use pinfold_memory_flags::*;
    assert!(PINFOLD_MEMORY_MANAGED as u32 == Flags::MANAGED.bits());
    assert!(PINFOLD_MEMORY_HOST_PINNED as u32 == Flags::HOST_PINNED.bits());
    assert!(PINFOLD_MEMORY_PEER as u32 == Flags::PEER.bits());
    assert!(PINFOLD_MEMORY_CHUNK as u32 == Flags::CHUNK.bits());
};

/// What an address points at.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_address_info {
    /// sizeof this struct.
    pub size: usize,
    /// The start of its allocation, or null if no driver tells.
    pub base: *mut c_void,
    /// The allocation's length, or 0.
    pub len: usize,
    /// A `PINFOLD_KIND_*`.
    pub kind: u32,
    /// The device of that kind.
    pub device: u32,
    /// A mask of `PINFOLD_MEMORY_*`.
    pub flags: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_address_info {}

/// The caller's own allocation that starts at `addr`.
///
/// # Safety
/// It is not freed during `'a`.
pub(super) unsafe fn base_at<'a>(addr: usize, remedy: &str) -> Result<BasePtr<'a>> {
    // SAFETY: the caller's promise.
    match unsafe { DevicePtr::from_raw(addr, 1) }?.base()? {
        (base, 0) => Ok(base),
        (_, offset) => {
            let cause = format!("{addr:#x} is not a base, but {offset} bytes into an allocation");
            Err(Error::invalid(cause).remedy(remedy))
        }
    }
}

/// Gives `work` a range of any memory, with its type found and its bounds checked.
///
/// # Safety
/// If no driver knows the range, it is host memory that `work` may use.
unsafe fn with_place(
    addr: *const c_void,
    len: usize,
    name: &str,
    work: impl FnOnce(Place<'_>) -> Result<()>,
) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    if addr.is_null() {
        return Err(null(name));
    }
    let start = addr.expose_provenance();
    let found = hmem::classify_for_transfer(start)?;
    if found.flags.contains(Flags::PEER) {
        let mapping = mapping_over(start, len)?;
        let offset = start - mapping.ptr().addr();
        work(Place::Peer(mapping.ptr().slice(offset..offset + len)?))
    } else if found.allocation.is_none() || found.flags.contains(Flags::HOST_PINNED) {
        // SAFETY: the caller's promise.
        work(Place::Host(unsafe {
            HostPtr::from_raw(pointer(start), len)
        }))
    } else {
        // SAFETY: the caller does not free what it is copying.
        work(Place::Device(unsafe { DevicePtr::from_raw(start, len) }?))
    }
}

/// Allocates on a device. System memory from here can be shared and exported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_alloc(
    kind: u32,
    device: u32,
    len: usize,
    base: *mut *mut c_void,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let base = unsafe { output(base, "base") }?;
        let allocation = raw_driver(kind)?.allocate(device, len)?;
        let addr = allocation.ptr().addr();
        // One that is still listed here was freed behind our back, and must not be freed again.
        std::mem::forget(HANDLES.lock().allocations.insert(addr, allocation));
        base.write(pointer(addr));
        Ok(())
    })
}

/// Frees what `pinfold_hmem_alloc` gave; null does nothing. A peer's mapping gives -EPERM, host or
/// freed memory -EFAULT, and an interior pointer or another allocator's memory -EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_free(base: *mut c_void) -> c_int {
    call(|| {
        if base.is_null() {
            return Ok(());
        }
        // SAFETY: the result is only compared.
        let found = unsafe { base_at(base.addr(), "free the base") }?;
        let allocation = HANDLES.lock().allocations.remove(&base.addr());
        match allocation {
            Some(allocation) if allocation.base().same_as(&found) => allocation.free(),
            other => {
                std::mem::forget(other);
                Err(
                    Error::invalid(format!("{base:p} is not from pinfold_hmem_alloc"))
                        .remedy("free it with what allocated it"),
                )
            }
        }
    })
}

/// Says what an address points at, and gives the base and size of its allocation. It initialises
/// no driver, and takes an address that none knows for host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_classify(
    addr: *const c_void,
    info: *mut pinfold_address_info,
) -> c_int {
    call(|| {
        let found = hmem::classify(addr.addr())?;
        let allocation = found.allocation.unwrap_or_default();
        let found = pinfold_address_info {
            size: 0,
            base: pointer(allocation.start),
            len: allocation.len(),
            kind: found.kind.to_raw(),
            device: found.device,
            flags: found.flags.bits().into(),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &found) }
    })
}

/// Copies between any two of host memory, device memory and a peer's mapping, and waits until the
/// bytes have arrived. They must not overlap. A range past its allocation gives -EFAULT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_copy(
    to: *mut c_void,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        with_place(to, len, "to", |to| {
            with_place(from, len, "from", |from| hmem::copy(to, from))
        })
    })
}

/// Sets every byte of any memory, and waits until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_memset(to: *mut c_void, byte: c_int, len: usize) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { with_place(to, len, "to", |to| hmem::fill(to, byte as u8)) })
}

/// Tells a kind's driver of host memory, so that copies with it are direct. Keep it mapped until
/// `pinfold_hmem_host_unregister`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_host_register(
    kind: u32,
    addr: *mut c_void,
    len: usize,
) -> c_int {
    call(|| {
        let (driver, found) = (raw_driver(kind)?, hmem::classify(addr.addr())?);
        if addr.is_null() {
            return Err(null("addr"));
        }
        if found.kind != Kind::System && !found.flags.contains(Flags::HOST_PINNED) {
            let cause = format!("{addr:p} is {} memory, not the host's", found.kind);
            return Err(Error::invalid(cause));
        }
        let key = (driver.kind(), addr.addr());
        if HANDLES.lock().registrations.contains_key(&key) {
            let cause = format!("{addr:p} is registered already");
            return Err(Error::new(crate::ErrorKind::Busy, libc::EBUSY, cause));
        }
        // SAFETY: the header's contract.
        let registration = unsafe { driver.register_host(HostPtr::from_raw(addr.cast(), len)) }?;
        let _raced = HANDLES
            .lock()
            .registrations
            .insert(key, Registered(registration));
        Ok(())
    })
}

/// Undoes `pinfold_hmem_host_register`, given the same address.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_hmem_host_unregister(kind: u32, addr: *mut c_void) -> c_int {
    call(|| {
        let kind = Kind::from_raw(kind)?;
        let registration = HANDLES.lock().registrations.remove(&(kind, addr.addr()));
        let unknown = || Error::invalid(format!("no {kind} registration starts at {addr:p}"));
        registration.map(drop).ok_or_else(unknown)
    })
}

/// Exports a range of the caller's own allocation as a dma-buf, and gives the offset of `addr` in
/// it. The caller closes `fd`. A peer's mapping gives -EPERM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_export(
    addr: *const c_void,
    len: usize,
    fd: *mut c_int,
    offset: *mut u64,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (fd, offset, range) = unsafe {
            (
                output(fd, "fd")?,
                output(offset, "offset")?,
                DevicePtr::from_raw(addr.addr(), len)?,
            )
        };
        let dmabuf = range.export()?;
        fd.write(dmabuf.fd.into_raw_fd());
        offset.write(dmabuf.offset);
        Ok(())
    })
}

/// As `pinfold_acquire`, when the caller knows the kind of memory. A miss asks that kind's driver
/// first, and gives -EINVAL if the hint is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_acquire_kind(
    domain: *mut pinfold_domain,
    nic: u32,
    kind: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        lend(domain, lease, |domain| {
            let (kind, access) = (Kind::from_raw(kind)?, Access::from_bits_retain(access));
            domain.acquire_kind(Nic::new(nic), kind, addr.cast(), len, access)
        })
    }
}
