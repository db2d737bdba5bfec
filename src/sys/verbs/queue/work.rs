//! Work requests.

use pinfold::Error;

use super::super::ffi::*;

/// Bytes of this process. With no length, the address and the key are not looked at.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Local {
    pub addr: usize,
    pub len: usize,
    pub lkey: u64,
}

/// Where bytes lie in a peer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remote {
    pub addr: u64,
    pub rkey: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    /// Into the peer's next receive.
    Send,
    Write(Remote),
    Read(Remote),
}

/// One request for a send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    /// Comes back in its completion.
    pub id: u64,
    pub operation: Operation,
    pub local: Local,
    /// Whether success makes a completion. An unsignalled request keeps its place in the queue
    /// until a later one's completion is polled.
    pub signalled: bool,
    /// Copy the bytes while posting, so that no key is needed. Only for sends and writes of host
    /// memory, up to the queue's `max_inline`.
    pub inline: bool,
    /// Whether a send wakes a peer that sleeps until a solicited event.
    pub solicited: bool,
    /// A value for the peer's completion. With it, a write uses up one of the peer's receives.
    pub immediate: Option<u32>,
}

/// A batch that was posted only in part.
#[derive(Debug)]
pub(crate) struct Refused {
    /// How many of its first requests are in the queue, and will run.
    #[allow(dead_code, reason = "the tests read it")]
    pub posted: usize,
    /// `EAGAIN` if the queue is full.
    pub error: Error,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl Local {
    /// The length must have been checked. To some NICs an entry of length 0 means 2 GiB, so
    /// the second value is the length of the list to pass.
    pub(super) fn entry(self) -> (ibv_sge, i32) {
        let entry = ibv_sge {
            addr: self.addr as u64,
            length: self.len as u32,
            lkey: self.lkey as u32,
        };
        (entry, (self.len > 0).into())
    }
}

impl Work {
    /// A signalled request that is not inline.
    pub(crate) fn new(id: u64, operation: Operation, local: Local) -> Self {
        Self {
            id,
            operation,
            local,
            signalled: true,
            inline: false,
            solicited: false,
            immediate: None,
        }
    }

    /// The verbs form, with its pointers still to be linked.
    pub(super) fn request(&self) -> (ibv_send_wr, ibv_sge) {
        let (entry, num_sge) = self.local.entry();
        let flag = |on, flag| if on { flag } else { 0 };
        let mut request = ibv_send_wr {
            wr_id: self.id,
            num_sge,
            opcode: match (self.operation, self.immediate) {
                (Operation::Send, None) => IBV_WR_SEND,
                (Operation::Send, Some(_)) => IBV_WR_SEND_WITH_IMM,
                (Operation::Write(_), None) => IBV_WR_RDMA_WRITE,
                (Operation::Write(_), Some(_)) => IBV_WR_RDMA_WRITE_WITH_IMM,
                (Operation::Read(_), _) => IBV_WR_RDMA_READ,
            },
            send_flags: flag(self.signalled, IBV_SEND_SIGNALED)
                | flag(self.inline, IBV_SEND_INLINE)
                | flag(self.solicited, IBV_SEND_SOLICITED),
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = self.immediate.unwrap_or(0).to_be();
        if let Operation::Write(remote) | Operation::Read(remote) = self.operation {
            request.wr.rdma.remote_addr = remote.addr;
            request.wr.rdma.rkey = remote.rkey as u32;
        }
        (request, entry)
    }
}
