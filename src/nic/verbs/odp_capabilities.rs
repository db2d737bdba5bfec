//! What a NIC can page on demand.

use std::fmt;

use crate::sys::verbs::ffi::*;

bitflags::bitflags! {
    /// Operations during which a NIC can take a page fault.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct OdpOperations: u32 {
        /// Sends.
        const SEND = IBV_ODP_SUPPORT_SEND;
        /// Receives.
        const RECEIVE = IBV_ODP_SUPPORT_RECV;
        /// RDMA writes.
        const WRITE = IBV_ODP_SUPPORT_WRITE;
        /// RDMA reads.
        const READ = IBV_ODP_SUPPORT_READ;
        /// Remote atomics.
        const ATOMIC = IBV_ODP_SUPPORT_ATOMIC;
        /// Receives from a shared receive queue.
        const SHARED_RECEIVE = IBV_ODP_SUPPORT_SRQ_RECV;
    }
}

/// A kind of queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connections (RC).
    #[default]
    Reliable,
    /// Unreliable connections (UC).
    Unreliable,
    /// Unreliable datagrams (UD).
    Datagram,
    /// Extended reliable connections (XRC).
    ExtendedReliable,
}

impl fmt::Display for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Reliable => "reliable connections",
            Self::Unreliable => "unreliable connections",
            Self::Datagram => "datagrams",
            Self::ExtendedReliable => "extended reliable connections",
        })
    }
}

/// What a NIC can page on demand. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OdpCapabilities {
    /// It can register a range on demand.
    pub ranges: bool,
    /// It can register the whole address space at once.
    pub whole_address_space: bool,
    /// By transport.
    pub(super) operations: [OdpOperations; 4],
}

impl OdpCapabilities {
    /// The operations that may use on-demand memory on a transport.
    pub fn operations(&self, transport: Transport) -> OdpOperations {
        self.operations[transport as usize]
    }
}
