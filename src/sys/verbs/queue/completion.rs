//! Completion queues.

use std::ffi::CStr;
use std::sync::Arc;

use pinfold::{Error, ErrorKind, Result};

use super::super::ffi::*;
use super::super::inline;
use super::super::{Owned, RawPd};
use super::channel::CompletionChannel;

/// The end of one signalled or failed request.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Completion(ibv_wc);

impl Completion {
    /// The request's id: all that a failed completion tells about it, besides its queue.
    pub(crate) fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair.
    #[cfg(test)]
    pub(crate) fn queue(&self) -> u32 {
        self.0.qp_num
    }

    /// The bytes received. For a datagram, [`UdQueue::HEADER`](super::UdQueue::HEADER) of them
    /// are not payload.
    pub(crate) fn received(&self) -> usize {
        self.0.byte_len as usize
    }

    /// The number of the queue pair that sent a datagram.
    #[cfg(test)]
    pub(crate) fn source(&self) -> u32 {
        self.0.src_qp
    }

    /// The sender's [`Work::immediate`](super::Work::immediate).
    #[cfg(test)]
    pub(crate) fn immediate(&self) -> Option<u32> {
        // SAFETY: both members of the union are 32-bit integers.
        let value = unsafe { self.0.__bindgen_anon_1.imm_data };
        (self.0.wc_flags & IBV_WC_WITH_IMM != 0).then_some(u32::from_be(value))
    }
}

/// Where the requests of one NIC's queue pairs end.
pub(crate) struct CompletionQueue {
    pub(super) cq: Owned<ibv_cq>,
    _channel: Option<Arc<CompletionChannel>>,
    pub(super) pd: Arc<RawPd>,
}

impl CompletionQueue {
    /// `depth` must cover every request that can be outstanding: all complete if a pair fails.
    pub(crate) fn new(pd: &Arc<RawPd>, depth: u32) -> Result<Arc<Self>> {
        Self::create(pd, depth, None)
    }

    /// As [`new`](Self::new), for a queue that can [make an event](Self::request_event).
    pub(crate) fn on_channel(channel: &Arc<CompletionChannel>, depth: u32) -> Result<Arc<Self>> {
        Self::create(&channel.pd, depth, Some(Arc::clone(channel)))
    }

    fn create(
        pd: &Arc<RawPd>,
        depth: u32,
        channel: Option<Arc<CompletionChannel>>,
    ) -> Result<Arc<Self>> {
        let raw = (channel.as_ref()).map_or(std::ptr::null_mut(), |events| events.channel.as_ptr());
        // SAFETY: the queue's field is dropped before the channel's and the protection domain's.
        let cq = unsafe { pd.create_cq(depth.max(1), raw) }.map_err(|error| {
            let (name, limit) = (pd.name(), pd.limits().max_cqe);
            Error::system(
                error,
                format!("cannot make a completion queue of {depth} on {name}"),
            )
            .remedy(format!(
                "it allows {limit} entries, which may count against `ulimit -l`"
            ))
        })?;
        let pd = Arc::clone(pd);
        Ok(Arc::new(Self {
            cq,
            _channel: channel,
            pd,
        }))
    }

    /// Has the next completion make an event. With `solicited_only`, that is the next failure, or
    /// the next receive whose sender asked for it.
    pub(crate) fn request_event(&self, solicited_only: bool) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { inline::request_event(self.cq.get(), solicited_only) }
            .map_err(|error| Error::system(error, format!("cannot wait on {}", self.pd.name())))
    }

    /// Takes the completions that are ready, without waiting. Pass each to [`check`](Self::check).
    pub(crate) fn poll<'a>(&self, room: &'a mut [Completion]) -> Result<&'a [Completion]> {
        // SAFETY: the queue is live, and a `Completion` is an `ibv_wc`.
        let count = unsafe {
            let raw = std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), room.len());
            inline::poll_cq(self.cq.get(), raw)
        };
        match count {
            Ok(count) => Ok(&room[..count]),
            Err(error) => Err(Error::system(
                error,
                format!("cannot poll {}", self.pd.name()),
            )),
        }
    }

    /// Whether the request succeeded. `EACCES`: a key was refused. `ETIMEDOUT`: the peer is silent.
    /// `ECANCELED`: it was flushed, since its pair had failed or was aborted.
    pub(crate) fn check(&self, completion: &Completion) -> Result<()> {
        let (kind, errno, remedy) = match completion.0.status {
            IBV_WC_SUCCESS => return Ok(()),
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR | IBV_WC_REM_ACCESS_ERR => (
                ErrorKind::BadMemory,
                libc::EACCES,
                "the key must be this NIC's, still held, and cover the range with these rights",
            ),
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => (
                ErrorKind::Peer,
                libc::ETIMEDOUT,
                "check that the peer is running, and that this NIC can reach it",
            ),
            IBV_WC_WR_FLUSH_ERR => (
                ErrorKind::Peer,
                libc::ECANCELED,
                "the connection had failed or was closed",
            ),
            _ => (
                ErrorKind::System,
                libc::EIO,
                "see the kernel's log on both sides",
            ),
        };
        // SAFETY: it returns a static string for any status.
        let status =
            unsafe { CStr::from_ptr((self.pd.verbs().ibv_wc_status_str)(completion.0.status)) };
        let cause = format!("a transfer on {} failed with {status:?}", self.pd.name());
        Err(Error::new(kind, errno, cause).remedy(remedy))
    }
}
