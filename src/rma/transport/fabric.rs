//! What libfabric's connected and unconnected endpoints have in common.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use super::interface::Queue;
use crate::rma::errors::garbled;
use crate::rma::queue::{Local, Operation, Work};
use crate::sys::fabric::{Endpoint, Info};
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Result};

/// An endpoint that serves one connection, since closing it is the only way to take memory back
/// from a peer that has fallen silent.
pub(super) struct FabricQueue {
    pub(super) endpoint: Endpoint,
    /// Where messages go, and where reads and writes do.
    pub(super) routes: [u64; 2],
    max_message: usize,
    is_connected: bool,
}

impl FabricQueue {
    pub(super) fn new(endpoint: Endpoint, info: &Info) -> Self {
        Self {
            endpoint,
            routes: [0; 2],
            max_message: info.max_message(),
            is_connected: info.is_connected(),
        }
    }
}

impl Queue for FabricQueue {
    unsafe fn post(&self, batch: &mut [Work]) -> Result<usize> {
        for (count, work) in batch.iter().enumerate() {
            let route = self.routes[usize::from(!matches!(work.operation, Operation::Send))];
            // SAFETY: the caller's promise.
            if !unsafe { self.endpoint.post(work, route) }? {
                return Ok(count);
            }
        }
        Ok(batch.len())
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.endpoint.post_receive(id, local) }
    }

    fn max_message(&self) -> usize {
        self.max_message
    }

    fn needs_read_back(&self) -> bool {
        self.is_connected
    }
}

/// Tells this machine from others. A rail reads it as it opens, since later there may be no file to spare.
pub(super) static BOOT: LazyLock<u32> = LazyLock::new(|| {
    crc32fast::hash(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
});

/// From where an address means anything.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Anywhere = 0,
    /// This machine's network namespace.
    Loopback = 1,
    Machine = 2,
}

impl Scope {
    /// The same for processes that are in it together.
    fn identity(self) -> u32 {
        let namespace = || fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        match self {
            Self::Anywhere => 0,
            Self::Loopback => *BOOT ^ namespace() as u32,
            Self::Machine => *BOOT,
        }
    }

    pub(super) fn wrap(self, address: &[u8]) -> Vec<u8> {
        Writer::default()
            .u32(self as u32)
            .u32(self.identity())
            .raw(address)
            .finish()
    }

    /// Refuses an address that would name something else here.
    pub(super) fn unwrap(bytes: &[u8]) -> Result<&[u8]> {
        let mut from = Reader::new(bytes, garbled);
        let (scope, cause, remedy) = match from.u32()? {
            0 => (Self::Anywhere, "", ""),
            1 => (
                Self::Loopback,
                "it listens only on the loopback of another machine or namespace",
                "there, set PINFOLD_LISTEN to an interface that this process can reach",
            ),
            2 => (
                Self::Machine,
                "shared memory does not reach its machine",
                "set PINFOLD_FABRIC to another provider",
            ),
            _ => return Err(garbled()),
        };
        match from.u32()? == scope.identity() {
            true => Ok(from.rest()),
            false => {
                Err(Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause).remedy(remedy))
            }
        }
    }
}
