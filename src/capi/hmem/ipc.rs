//! Sharing memory between processes on one machine.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;

use super::memory::base_at;
use super::{HANDLES, driver, raw_driver};
use crate::Error;
use crate::capi::boundary::{call, input, output};
use crate::capi::sized::{Growable, write_sized};
use crate::hmem::{self, DevicePtr, IpcHandle};

/// Names a range of one allocation to other processes on this machine. It has this one size for
/// every kind, holds no pointer, and needs no closing.
#[repr(C)]
pub struct pinfold_ipc_handle {
    /// The library's.
    pub bytes: [u8; 216],
}

/// The counters of the process's cache of opened IPC handles.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_ipc_counters {
    /// sizeof this struct.
    pub size: usize,
    /// Opens that found the allocation mapped.
    pub hits: u64,
    /// Opens that asked the driver.
    pub misses: u64,
    /// Allocations now mapped, in use or idle.
    pub mappings: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_ipc_counters {}

/// Sets `enabled` to 1 if a kind's memory can be shared with other processes here, else to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ipc_enabled(kind: u32, enabled: *mut c_int) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        unsafe { output(enabled, "enabled") }?.write(raw_driver(kind)?.ipc_enabled().into());
        Ok(())
    })
}

/// Makes a handle for a whole allocation. An interior pointer gives -EINVAL, a peer's mapping
/// -EPERM, and host memory that is not from `pinfold_hmem_alloc` -EFAULT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ipc_get(
    base: *const c_void,
    handle: *mut pinfold_ipc_handle,
) -> c_int {
    call(|| {
        let remedy = "use pinfold_ipc_share, which carries the offset";
        // SAFETY: the header's contract.
        let (handle, base) = unsafe { (output(handle, "handle")?, base_at(base.addr(), remedy)?) };
        let bytes = base.ipc_handle()?.to_bytes();
        handle.write(pinfold_ipc_handle { bytes });
        Ok(())
    })
}

/// Makes a handle that carries the offset and length of any range of one allocation. The peer's
/// process is given access to the whole allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ipc_share(
    addr: *const c_void,
    len: usize,
    handle: *mut pinfold_ipc_handle,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (handle, range) = unsafe {
            (
                output(handle, "handle")?,
                DevicePtr::from_raw(addr.addr(), len)?,
            )
        };
        let bytes = range.share()?.to_bytes();
        handle.write(pinfold_ipc_handle { bytes });
        Ok(())
    })
}

/// Maps the range that a peer shared, for one of this process's devices of the handle's kind.
/// Mappings are cached, and a later allocation at the same address is never taken for an earlier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ipc_open(
    handle: *const pinfold_ipc_handle,
    device: u32,
    addr: *mut *mut c_void,
    len: *mut usize,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (handle, addr, len) = unsafe {
            (
                IpcHandle::from_bytes(&input(handle, "handle")?.bytes)?,
                output(addr, "addr")?,
                output(len, "len")?,
            )
        };
        let mapping = Arc::new(driver(handle.kind())?.open_ipc(device, &handle)?);
        let start = mapping.ptr().addr();
        addr.write(pointer(start));
        len.write(mapping.ptr().len());
        let mut handles = HANDLES.lock();
        let open = handles.mappings.entry(start).or_default();
        open.push(mapping);
        // A close names only the address, so the longest range must be the last to go.
        open.sort_by_key(|mapping| std::cmp::Reverse(mapping.ptr().len()));
        Ok(())
    })
}

/// Undoes one `pinfold_ipc_open`, given the address that it gave.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_ipc_close(addr: *mut c_void) -> c_int {
    call(|| {
        let mut handles = HANDLES.lock();
        let mut open = handles.mappings.remove(&addr.addr()).unwrap_or_default();
        let closed = open.pop();
        if !open.is_empty() {
            handles.mappings.insert(addr.addr(), open);
        }
        drop(handles);
        closed.map(drop).ok_or_else(|| {
            Error::invalid(format!("no open mapping starts at {addr:p}"))
                .remedy("pass what pinfold_ipc_open gave, once for each open")
        })
    })
}

/// Bounds the peers' allocations that stay mapped after their last close: by default 256, and
/// 16 GiB. Zero turns the cache off.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_ipc_set_limits(max_idle: usize, max_idle_bytes: u64) -> c_int {
    call(|| {
        hmem::set_ipc_limits(max_idle, max_idle_bytes);
        Ok(())
    })
}

/// Unmaps every cached mapping that is not open, so that what its owner freed can return.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_ipc_close_idle() -> c_int {
    call(|| {
        hmem::close_idle_mappings();
        Ok(())
    })
}

/// Reads the counters of the cache of opened IPC handles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ipc_stats(counters: *mut pinfold_ipc_counters) -> c_int {
    call(|| {
        let hmem::IpcStats {
            hits,
            misses,
            mappings,
        } = hmem::ipc_stats();
        let found = pinfold_ipc_counters {
            size: 0,
            hits,
            misses,
            mappings,
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(counters, "counters", &found) }
    })
}
