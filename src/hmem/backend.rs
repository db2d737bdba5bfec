//! The trait behind every kind of memory.

use std::os::fd::OwnedFd;

use super::{BasePtr, DevicePtr, HostPtr, PeerPtr, Place};
use crate::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// What is special about some memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Flags: u32 {
        /// The driver moves it between host and device, so it cannot be pinned.
        const MANAGED = 1;
        /// Host memory that a device's driver allocated or was told of.
        const HOST_PINNED = 2;
        /// Opened from a peer's IPC handle.
        const PEER = 4;
        /// It may be one chunk of a virtual range that goes on in the next allocation.
        const CHUNK = 8;
    }
}

/// What a [`Backend`] knows of one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocationInfo {
    /// The device that it belongs to.
    pub device: u32,
    /// Its first address.
    pub base: usize,
    /// Its length in bytes. Zero means that the driver does not tell, which only host-pinned and
    /// managed memory may say.
    pub len: usize,
    /// Differs from that of every earlier allocation or mapping at the same address.
    pub id: u64,
    /// What is special about it.
    pub flags: Flags,
}

impl AllocationInfo {
    /// Describes an allocation.
    pub fn new(device: u32, base: usize, len: usize, id: u64, flags: Flags) -> Self {
        Self {
            device,
            base,
            len,
            id,
            flags,
        }
    }

    pub(super) fn end(&self) -> usize {
        self.base.saturating_add(self.len)
    }
}

/// One device's name, place and memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Its PCI address, as in `0000:3b:00.0`.
    pub pci: Option<String>,
    /// Bytes of memory in all.
    pub capacity: u64,
    /// Bytes that no process uses, where the driver tells.
    pub free: Option<u64>,
}

/// Memory as a dma-buf. It keeps the memory from returning to the device until it is dropped.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The buffer.
    pub fd: OwnedFd,
    /// The offset in it of the first byte that was asked for.
    pub offset: u64,
}

impl DmaBuf {
    /// Pairs a buffer with an offset in it.
    pub fn new(fd: OwnedFd, offset: u64) -> Self {
        Self { fd, offset }
    }
}

/// A kind of memory. Implement it and call [`Kind::add`](super::Kind::add), and the whole of this
/// module and the cache work with your memory.
///
/// Methods run on any thread, several at once, and must leave the thread's current device as they
/// found it. All but `init` may be called without `init`, whenever `is_active` is true. Arguments
/// arrive checked: devices exist, ranges are not empty, and pointers are of this kind or the host's.
/// `open_ipc`, `ipc_is_live` and `close_ipc` run under a lock, and must not call this module.
///
/// # Safety
/// What `allocate`, `query` and `open_ipc` say must be true. `copy` and `fill` must touch only the
/// bytes that they are to write, and finish before they return.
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

    /// Exports a range, which may cross several [chunks](Flags::CHUNK), as one dma-buf.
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
