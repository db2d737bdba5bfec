//! The four kinds of pointer. Each carries a length, and borrows what keeps it valid.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use super::classify::{locate, walk_chunks};
use super::{AllocationInfo, Device, DmaBuf, Flags, IpcHandle, Kind};
use crate::{Error, ErrorKind, Result};

/// Some bytes, and whose they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub kind: Kind,
    pub device: u32,
    pub addr: usize,
    pub len: usize,
}

impl Span {
    pub(super) fn host(addr: usize, len: usize) -> Self {
        Self {
            kind: Kind::System,
            device: 0,
            addr,
            len,
        }
    }

    pub(super) fn of(kind: Kind, allocation: &AllocationInfo) -> Self {
        Self {
            kind,
            device: allocation.device,
            addr: allocation.base,
            len: allocation.len,
        }
    }

    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let cause = format!("{start}..{end} is not within {} bytes", self.len);
            return Err(Error::invalid(cause));
        }
        Ok(Self {
            addr: self.addr + start,
            len: end - start,
            ..self
        })
    }
}

macro_rules! pointer {
    ($(#[$doc:meta])* $name:ident borrows $target:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name<'a>(pub(super) Span, PhantomData<&'a $target>);

        impl $name<'_> {
            pub(super) fn new(span: Span) -> Self {
                Self(span, PhantomData)
            }

            /// The address of the first byte.
            pub fn addr(&self) -> usize {
                self.0.addr
            }

            /// The length in bytes.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether the length is zero.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// The device that reaches the memory by this address.
            pub fn device(&self) -> Device {
                Device { kind: self.0.kind, index: self.0.device }
            }

            /// A part of it.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.0.slice(range).map(Self::new)
            }
        }
    };
}

pointer! {
    /// Writable host memory. Make one from `&mut [u8]`.
    HostPtr borrows Cell<u8>
}
pointer! {
    /// Any part of this process's own allocations of some kind.
    DevicePtr borrows ()
}
pointer! {
    /// Any part of a [`PeerMapping`](super::PeerMapping).
    PeerPtr borrows ()
}

impl HostPtr<'_> {
    /// Takes the caller's word for host memory.
    ///
    /// # Safety
    /// While the result lives, the bytes are writable and no Rust reference covers them.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self::new(Span::host(start.expose_provenance(), len))
    }
}

impl<'a> From<&'a mut [u8]> for HostPtr<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the result takes over the only borrow.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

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

    /// The same bytes as host memory, if they are [`Kind::System`].
    pub fn as_host(&self) -> Option<HostPtr<'a>> {
        (self.0.kind == Kind::System).then(|| HostPtr::new(self.0))
    }

    /// An empty slice at an allocation's end has its neighbour's address.
    fn refuse_empty(&self) -> Result<()> {
        match self.is_empty() {
            true => Err(Error::invalid("an empty range belongs to no allocation")),
            false => Ok(()),
        }
    }
}

/// The start of one of this process's own allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BasePtr<'a> {
    whole: DevicePtr<'a>,
    pub(super) id: u64,
}

impl<'a> BasePtr<'a> {
    pub(super) fn new(kind: Kind, allocation: &AllocationInfo) -> Self {
        Self {
            whole: DevicePtr::new(Span::of(kind, allocation)),
            id: allocation.id,
        }
    }

    /// Whether the two are one allocation, however its length was rounded.
    pub(crate) fn same_as(&self, other: &BasePtr<'_>) -> bool {
        (self.whole.addr(), self.id) == (other.whole.addr(), other.id)
    }

    /// The whole allocation, which gives its address and size.
    pub fn ptr(&self) -> DevicePtr<'a> {
        self.whole
    }

    /// A handle by which other processes on this machine open the allocation.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        IpcHandle::new(*self, 0, self.whole.len())
    }
}

fn own_allocation(addr: usize) -> Result<(Kind, AllocationInfo)> {
    let on_host = |kind, flags: Flags| kind != Kind::System && flags.contains(Flags::HOST_PINNED);
    match locate(addr)? {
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
