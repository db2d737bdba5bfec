//! The trait behind every kind of memory.

use super::info::{AllocationInfo, DeviceInfo, DmaBuf};
use super::pointer::{BasePtr, DevicePtr, HostPtr, PeerPtr, Place};
use crate::{Error, ErrorKind, Result};

/// A kind of memory. Implement it and call [`Kind::add`](super::Kind::add), and the whole of this
/// module and the cache work with your memory.
///
/// Methods run on any thread, several at once, and must leave the thread's current device as they
/// found it. All but `init` may be called without `init`, whenever `is_active` is true. Arguments
/// arrive checked: devices exist, ranges are not empty, and pointers are of this kind or the host's.
/// They run with none of pinfold's locks held, and may call back in. A panic becomes an error.
///
/// # Safety
/// What `allocate`, `query`, `identity`, `export` and `open_ipc` say must be true. `copy` and `fill`
/// must write only to `to`, leave every byte of it initialised, and finish before they return.
/// Other threads and NICs may use either side meanwhile, so they must not reach it by references or
/// plain loads and stores. For bytes that the CPU reaches, call [`copy`](super::copy) and
/// [`fill`](super::fill) on a [`HostPtr`].
pub unsafe trait Backend: Send + Sync + 'static {
    /// A short name, the same in every process.
    fn name(&self) -> &'static str;

    /// Loads and initialises the driver, for the first [`Driver`](super::Driver).
    fn init(&self) -> Result<()> {
        Ok(())
    }

    /// Lets go of what `init` and later calls took, after the last [`Driver`](super::Driver).
    fn cleanup(&self) {}

    /// Whether the process may hold such memory. Every miss of the cache asks, so it must be
    /// quick, and must not initialise anything.
    fn is_active(&self) -> bool {
        true
    }

    /// How many devices there are.
    fn device_count(&self) -> Result<u32>;

    /// Describes one.
    fn device_info(&self, device: u32) -> Result<DeviceInfo>;

    /// Allocates, and returns the base address.
    fn allocate(&self, device: u32, len: usize) -> Result<usize>;

    /// Frees what `allocate` gave.
    ///
    /// # Safety
    /// Nothing uses the allocation afterwards.
    unsafe fn free(&self, base: BasePtr<'_>) -> Result<()>;

    /// The allocation that holds `addr`, or `None` if the address is not of this kind.
    fn query(&self, addr: usize) -> Result<Option<AllocationInfo>>;

    /// The [`id`](AllocationInfo::id) of the allocation that holds `addr`. Every hit of the cache
    /// asks, and so does a thread of the library's own.
    fn identity(&self, addr: usize) -> Option<u64> {
        Some(self.query(addr).ok()??.id)
    }

    /// Copies between two places of one length that do not overlap. At least one is on `device`.
    fn copy(&self, device: u32, to: Place<'_>, from: Place<'_>) -> Result<()>;

    /// Sets every byte of a place on `device`.
    fn fill(&self, device: u32, to: Place<'_>, byte: u8) -> Result<()>;

    /// Tells the driver of host memory, so that copies with it are direct.
    ///
    /// # Safety
    /// The memory stays mapped until `unregister_host`.
    unsafe fn register_host(&self, _memory: HostPtr<'_>) -> Result<()> {
        Ok(())
    }

    /// Undoes `register_host`.
    fn unregister_host(&self, _memory: HostPtr<'_>) -> Result<()> {
        Ok(())
    }

    /// Readies an allocation for a NIC's access.
    fn prepare(&self, _base: BasePtr<'_>) -> Result<()> {
        Ok(())
    }

    /// Exports a range, which may cross several [chunks](super::Flags::CHUNK), as one dma-buf.
    fn export(&self, _range: DevicePtr<'_>) -> Result<DmaBuf> {
        Err(lacks(self.name(), "dma-buf export"))
    }

    /// Makes the writes that a NIC has completed visible to the device.
    fn flush_writes(&self, _device: u32) -> Result<()> {
        Err(lacks(self.name(), "flush of a NIC's writes")
            .remedy("read one of the written bytes back through the same NIC, which orders them"))
    }

    /// The length of the driver's own IPC handle, at most 128, or `None` if IPC cannot work.
    fn ipc_handle_len(&self) -> Option<usize> {
        None
    }

    /// Writes the driver's handle for an allocation.
    fn ipc_handle(&self, _base: BasePtr<'_>, _handle: &mut [u8]) -> Result<()> {
        Err(lacks(self.name(), "IPC"))
    }

    /// Maps the `len` bytes of a peer's allocation for `device`, and returns their address.
    ///
    /// # Safety
    /// `ipc_handle` wrote `handle`, in another process on this machine.
    unsafe fn open_ipc(&self, _device: u32, _handle: &[u8], _len: usize) -> Result<usize> {
        Err(lacks(self.name(), "IPC"))
    }

    /// False if the handle's owner is known to have freed the allocation.
    fn ipc_is_live(&self, _handle: &[u8]) -> bool {
        true
    }

    /// Undoes `open_ipc`.
    ///
    /// # Safety
    /// Nothing uses the mapping afterwards.
    unsafe fn close_ipc(&self, _mapping: PeerPtr<'_>) -> Result<()> {
        Err(lacks(self.name(), "IPC"))
    }
}

pub(super) fn lacks(kind: &str, what: &str) -> Error {
    let cause = format!("{kind} memory has no {what}");
    Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
}

/// The error for an IPC handle whose memory cannot be found.
pub(super) fn gone() -> Error {
    let cause = "the IPC handle's memory was freed, or its owner has exited or is out of sight";
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("get a new handle, from a process on this machine and in this pid namespace")
}
