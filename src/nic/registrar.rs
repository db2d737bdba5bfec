//! The trait behind every kind of NIC.

use std::os::fd::BorrowedFd;

use super::Access;
use crate::Result;
use crate::hmem::Kind;

/// One NIC's keys for a range. They address memory by its virtual address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Keys {
    /// The key for this process's own work requests.
    pub lkey: u64,
    /// The key to hand to peers.
    pub rkey: u64,
}

/// What a [`Registrar`] made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration {
    /// The keys that leases hand out.
    pub keys: Keys,
    /// The registrar's own handle, such as a `struct ibv_mr *`.
    pub cookie: usize,
}

impl Registration {
    /// Pairs keys with the registrar's handle for them.
    pub fn new(keys: Keys, cookie: usize) -> Self {
        Self { keys, cookie }
    }
}

/// Where the bytes of a [`Request`] lie in a dma-buf.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DmaBufRange<'a> {
    /// The buffer. It may be closed once `register` returns.
    pub fd: BorrowedFd<'a>,
    /// The offset in it of the request's first byte.
    pub offset: u64,
}

/// A range to register.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The address by which the keys must reach the first byte.
    pub addr: usize,
    /// Its length in bytes, never zero.
    pub len: usize,
    /// The rights to grant, and no others.
    pub access: Access,
    /// The kind of memory.
    pub kind: Kind,
    /// The dma-buf behind the memory, if it has one.
    pub dmabuf: Option<DmaBufRange<'a>>,
}

impl Request<'_> {
    /// A request for host memory.
    pub(crate) fn host(addr: usize, len: usize, access: Access) -> Self {
        Self {
            addr,
            len,
            access,
            kind: Kind::System,
            dmabuf: None,
        }
    }
}

/// Anything that registers memory.
///
/// Methods run on any thread, several at once, with none of pinfold's locks held.
pub trait Registrar: Send + Sync {
    /// Pins and registers a range, or refuses memory that cannot be pinned.
    ///
    /// On `ENOMEM`, `ENOSPC` or `EAGAIN` the domain evicts idle regions and asks again.
    ///
    /// # Safety
    /// The caller must be entitled to expose the range with the rights asked for, until it
    /// deregisters it.
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration>;

    /// Undoes a registration.
    ///
    /// # Safety
    /// `registration` came from this registrar, and is deregistered only once.
    unsafe fn deregister(&self, registration: Registration);

    /// The longest range that one registration can cover.
    fn max_len(&self) -> usize {
        usize::MAX
    }
}
