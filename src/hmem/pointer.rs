//! The four kinds of pointer. Each carries a length, and borrows what keeps it valid.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use super::info::AllocationInfo;
use super::kind::{Device, Kind};
use crate::{Error, Result};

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
    /// The same bytes as host memory, if they are [`Kind::System`].
    pub fn as_host(&self) -> Option<HostPtr<'a>> {
        (self.0.kind == Kind::System).then(|| HostPtr::new(self.0))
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
}

/// One side of a copy, as a [`Backend`](super::Backend) sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Place<'a> {
    /// Host memory. As the source of a copy it may be read-only.
    Host(HostPtr<'a>),
    /// The process's own memory of the back end's kind.
    Device(DevicePtr<'a>),
    /// A peer's memory of the back end's kind.
    Peer(PeerPtr<'a>),
}

impl Place<'_> {
    /// The address of the first byte.
    pub fn addr(&self) -> usize {
        self.span().addr
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.span().len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn span(&self) -> Span {
        match self {
            Self::Host(host) => host.0,
            Self::Device(device) => device.0,
            Self::Peer(peer) => peer.0,
        }
    }

    /// The same variant over `span`, but `Host` for system memory, whoever allocated it.
    pub(super) fn with(&self, span: Span) -> Self {
        match self {
            Self::Device(_) if span.kind != Kind::System => Self::Device(DevicePtr::new(span)),
            Self::Peer(_) if span.kind != Kind::System => Self::Peer(PeerPtr::new(span)),
            _ => Self::Host(HostPtr::new(span)),
        }
    }
}
