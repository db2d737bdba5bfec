//! The methods of pointers that ask a driver: finding an allocation, and sharing or exporting it.

use super::classify::{LoaderUse, locate, walk_chunks};
use super::info::{AllocationInfo, DmaBuf, Flags};
use super::ipc::IpcHandle;
use super::kind::Kind;
use super::pointer::{BasePtr, DevicePtr, Span};
use crate::{Error, ErrorKind, Result};

impl<'a> DevicePtr<'a> {
    /// Types memory that something else allocated, such as a tensor's. Host memory, a peer's
    /// mapping, and a range that runs past its allocation are refused.
    ///
    /// # Safety
    /// While the result lives, the allocation is not freed and no Rust reference covers any of it.
    pub unsafe fn from_raw(addr: usize, len: usize) -> Result<Self> {
        let (kind, first) = own_allocation(addr)?;
        walk_chunks(kind, first, addr, len, |_| ())?;
        Ok(Self::new(Span {
            addr,
            len,
            ..Span::of(kind, &first)
        }))
    }

    /// The base of the allocation that holds the first byte, and that byte's offset in it.
    pub fn base(&self) -> Result<(BasePtr<'a>, usize)> {
        self.refuse_empty()?;
        let (kind, allocation) = own_allocation(self.addr())?;
        let offset = self.addr() - allocation.base;
        Ok((BasePtr::new(kind, &allocation), offset))
    }

    /// Its base's IPC handle, carrying this range's offset and length. The peer's process is given
    /// access to the whole allocation.
    pub fn share(&self) -> Result<IpcHandle> {
        let (base, offset) = self.base()?;
        IpcHandle::new(base, offset, self.len())
    }

    /// Exports the range. System memory gives its memfd, which maps like a dma-buf but is not one.
    pub fn export(&self) -> Result<DmaBuf> {
        self.refuse_empty()?;
        self.0.kind.backend().export(*self)
    }

    /// An empty slice at an allocation's end has its neighbour's address.
    fn refuse_empty(&self) -> Result<()> {
        match self.is_empty() {
            true => Err(Error::invalid("an empty range belongs to no allocation")),
            false => Ok(()),
        }
    }
}

impl BasePtr<'_> {
    /// A handle by which other processes on this machine open the allocation.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        IpcHandle::new(*self, 0, self.ptr().len())
    }
}

fn own_allocation(addr: usize) -> Result<(Kind, AllocationInfo)> {
    let on_host = |kind, flags: Flags| kind != Kind::System && flags.contains(Flags::HOST_PINNED);
    match locate(addr, LoaderUse::Always)? {
        Some((_, info)) if info.flags.contains(Flags::PEER) => Err(Error::new(
            ErrorKind::InvalidInput,
            libc::EPERM,
            format!("{addr:#x} is in a mapping opened from a peer"),
        )
        .remedy("only the process that owns memory can free, export or share it")),
        Some((kind, info)) if !on_host(kind, info.flags) => Ok((kind, info)),
        _ => Err(Error::new(
            ErrorKind::BadMemory,
            libc::EFAULT,
            format!("{addr:#x} is in no device's allocation: it is host memory, or was freed"),
        )
        .remedy("to share or export host memory, allocate it from the system kind")),
    }
}
