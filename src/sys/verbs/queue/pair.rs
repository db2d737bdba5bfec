//! What connected and datagram queue pairs have in common.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr};

use pinfold::{Error, ErrorKind, Result};

use super::super::Owned;
use super::super::errno_of;
use super::super::ffi::*;
use super::super::inline;
use super::{CompletionQueue, Local, Operation, Port, Refused, Work};

/// Requests chained under one doorbell.
const CHAIN: usize = 32;

/// What to ask of a queue pair. The sizes are cut to what the NIC offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueOptions {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_inline: u32,
    /// Roughly how long a connection retries before a silent peer fails its requests. A send that
    /// finds no receive posted is retried for ever.
    pub timeout: Duration,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            send_depth: 128,
            receive_depth: 128,
            max_inline: 64,
            timeout: Duration::from_secs(8),
        }
    }
}

pub(crate) struct Pair {
    qp: Owned<ibv_qp>,
    _completions: [Arc<CompletionQueue>; 2],
    pub(super) port: Port,
    sizes: ibv_qp_cap,
    max_message: usize,
}

impl Pair {
    pub(super) fn new(
        transport: ibv_qp_type,
        port: &Port,
        completions: [&Arc<CompletionQueue>; 2],
        options: &QueueOptions,
    ) -> Result<Self> {
        let pd = &port.pd;
        if completions.iter().any(|cq| cq.pd.context() != pd.context()) {
            return Err(Error::invalid("a completion queue belongs to another NIC"));
        }
        let deepest = u32::try_from(pd.limits().max_qp_wr).unwrap_or(0).max(1);
        let mut sizes = ibv_qp_cap {
            max_send_wr: options.send_depth.clamp(1, deepest),
            max_recv_wr: options.receive_depth.clamp(1, deepest),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: options.max_inline,
        };
        let qp = loop {
            // SAFETY: the queues are this device's, and their fields are dropped after the pair's.
            match unsafe { pd.create_qp(transport, completions.map(|cq| &cq.cq), &mut sizes) } {
                Ok(qp) => break qp,
                Err(error)
                    if errno_of(&error) == libc::EOPNOTSUPP && sizes.max_inline_data == 0 =>
                {
                    return Err(pd.lacks_connections("has no queue pairs of the kind needed"));
                }
                // No query tells the inline limit.
                Err(_) if sizes.max_inline_data > 0 => sizes.max_inline_data /= 2,
                Err(error) => {
                    let cause = format!("cannot make a queue pair on {}", pd.name());
                    return Err(Error::system(error, cause)
                        .remedy("use fewer or shallower queues, or raise `ulimit -l`"));
                }
            }
        };
        // A NIC may grant more, but the completion queues were sized for what was asked.
        sizes.max_send_wr = sizes.max_send_wr.min(options.send_depth.max(1));
        Ok(Self {
            qp,
            _completions: completions.map(Arc::clone),
            port: port.clone(),
            sizes,
            max_message: match transport {
                IBV_QPT_UD => port.mtu(),
                _ => port.max_message(),
            },
        })
    }

    /// The number that its completions carry.
    pub(crate) fn number(&self) -> u32 {
        self.qp.number()
    }

    /// How many requests may be outstanding.
    #[cfg(test)]
    pub(crate) fn send_depth(&self) -> u32 {
        self.sizes.max_send_wr
    }

    /// The longest [`Work::inline`] request; it may be 0.
    pub(crate) fn max_inline(&self) -> usize {
        self.sizes.max_inline_data as usize
    }

    /// The longest request.
    pub(crate) fn max_message(&self) -> usize {
        self.max_message
    }

    /// Stops the pair for good: every outstanding request completes, with an error.
    #[allow(dead_code, reason = "the command uses it")]
    pub(crate) fn abort(&self) -> Result<()> {
        self.enter(IBV_QPS_ERR, ibv_qp_attr::default(), 0)
    }

    pub(super) fn enter(
        &self,
        qp_state: ibv_qp_state,
        attr: ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let (pd, port_num) = (&self.port.pd, self.port.number);
        let attr = ibv_qp_attr {
            qp_state,
            port_num,
            pkey_index: self.port.pkey_index,
            ..attr
        };
        pd.modify_qp(&self.qp, attr, mask)
            .map_err(|error| match qp_state {
                IBV_QPS_RTR => self.unreachable(error),
                _ => Error::system(
                    error,
                    format!("cannot set up a queue pair on {}", pd.name()),
                ),
            })
    }

    pub(super) fn unreachable(&self, error: io::Error) -> Error {
        let (name, index) = (self.port.pd.name(), self.port.gid_index);
        let cause = format!("{name} has no route to its peer from GID index {index}");
        Error::new(ErrorKind::Peer, errno_of(&error), cause)
            .remedy("pair NICs that share a network, or choose another GID index")
    }

    /// Offers a buffer for the next message that arrives.
    ///
    /// # Safety
    /// The NIC may write the bytes until the request completes or the pair is dropped.
    pub(crate) unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        let len = local.len.min(self.port.max_message());
        let (mut entry, num_sge) = Local { len, ..local }.entry();
        let mut request = ibv_recv_wr {
            wr_id: id,
            next: ptr::null_mut(),
            sg_list: &mut entry,
            num_sge,
        };
        // SAFETY: the pair is live; the rest is the caller's promise.
        unsafe { inline::post_recv(self.qp.get(), &mut request) }
            .map_err(|error| self.refusal(error))
    }

    /// Posts the binding of a type 1 window, and gives the key that it has once that completes.
    ///
    /// # Safety
    /// The window and the MR, which libibverbs made, are of this pair's protection domain, and last
    /// until then. No other thread is using the window. Peers may use the rights that it gets.
    pub(crate) unsafe fn post_bind(
        &self,
        window: &Owned<ibv_mw>,
        bind_info: ibv_mw_bind_info,
    ) -> Result<u64> {
        let mut request = ibv_mw_bind {
            wr_id: 0,
            send_flags: IBV_SEND_SIGNALED,
            bind_info,
        };
        // SAFETY: the caller's promise.
        unsafe {
            inline::bind_mw(self.qp.get(), window.get(), &mut request)
                .map_err(|error| self.refusal(error))?;
            Ok((*window.as_ptr()).rkey.into())
        }
    }

    /// Posts a batch in order. `direct` fills in what is special to the transport.
    ///
    /// # Safety
    /// As for [`RcQueue::post`](super::RcQueue::post).
    pub(super) unsafe fn post_with(
        &self,
        batch: &[Work],
        direct: impl Fn(&mut ibv_send_wr),
    ) -> Result<(), Refused> {
        for work in batch {
            self.validate(work)
                .map_err(|error| Refused { posted: 0, error })?;
        }
        let mut room = MaybeUninit::<[(ibv_send_wr, ibv_sge); CHAIN]>::uninit();
        let requests = room.as_mut_ptr().cast::<(ibv_send_wr, ibv_sge)>();
        for (done, chain) in (0..).step_by(CHAIN).zip(batch.chunks(CHAIN)) {
            let mut first = ptr::null_mut();
            for (at, work) in chain.iter().enumerate().rev() {
                let (mut request, entry) = work.request();
                direct(&mut request);
                // SAFETY: a chain is no longer than `room`.
                unsafe {
                    let cell = requests.add(at);
                    (request.next, request.sg_list) = (first, &raw mut (*cell).1);
                    cell.write((request, entry));
                    first = &raw mut (*cell).0;
                }
            }
            let mut refused = first;
            // SAFETY: the pair is live and the chain is whole; the rest is the caller's promise.
            unsafe { inline::post_send(self.qp.get(), first, &mut refused) }.map_err(|error| {
                // A driver that names no request failed at its doorbell, with all of them queued.
                let distance = refused.addr().wrapping_sub(first.addr());
                Refused {
                    posted: done
                        + (distance / size_of::<(ibv_send_wr, ibv_sge)>()).min(chain.len()),
                    error: self.refusal(error),
                }
            })?;
        }
        Ok(())
    }

    fn validate(&self, work: &Work) -> Result<()> {
        let limit = match (work.inline, work.operation) {
            (true, Operation::Read(_)) => return Err(Error::invalid("a read cannot be inline")),
            (true, _) => self.max_inline(),
            (false, _) => self.max_message,
        };
        if work.local.len <= limit {
            return Ok(());
        }
        let (len, name) = (work.local.len, self.port.pd.name());
        let cause = format!("a request of {len} bytes is past the {limit} that {name} allows it");
        Err(Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause).remedy("split it"))
    }

    fn refusal(&self, error: io::Error) -> Error {
        let name = self.port.pd.name();
        match errno_of(&error) {
            libc::ENOMEM => Error::new(
                ErrorKind::Busy,
                libc::EAGAIN,
                format!("a queue of {name} is full"),
            )
            .remedy("wait for earlier requests to complete"),
            _ => Error::system(error, format!("cannot post a request on {name}")),
        }
    }
}
