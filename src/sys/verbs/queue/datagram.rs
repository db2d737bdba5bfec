//! Unreliable datagrams.

use std::ops::Deref;
use std::sync::Arc;

use pinfold::{Error, Result};

use super::super::created;
use super::super::ffi::*;
use super::super::{Owned, RawPd};
use super::pair::Pair;
use super::{Address, CompletionQueue, Operation, Port, QueueOptions, Refused, Work};

/// Datagrams with another queue key are dropped. Keys with the top bit set need privilege.
const QUEUE_KEY: u32 = 0x7069_6e66;

/// A queue pair that sends to any peer. A datagram that finds no receive posted is lost.
pub(crate) struct UdQueue(Pair);

/// The route to one peer's [`UdQueue`].
pub(crate) struct AddressHandle {
    ah: Owned<ibv_ah>,
    pd: Arc<RawPd>,
    number: u32,
}

impl Deref for UdQueue {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.0
    }
}

impl UdQueue {
    /// The bytes at the start of every receive buffer that come before the payload.
    pub(crate) const HEADER: usize = 40;

    /// Makes a pair that is ready for use. The two completion queues may be one.
    pub(crate) fn new(
        port: &Port,
        sends: &Arc<CompletionQueue>,
        receives: &Arc<CompletionQueue>,
        options: &QueueOptions,
    ) -> Result<Self> {
        let pair = Pair::new(IBV_QPT_UD, port, [sends, receives], options)?;
        let attr = ibv_qp_attr {
            qkey: QUEUE_KEY,
            ..Default::default()
        };
        pair.enter(
            IBV_QPS_INIT,
            attr,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        )?;
        pair.enter(IBV_QPS_RTR, attr, 0)?;
        pair.enter(IBV_QPS_RTS, attr, IBV_QP_SQ_PSN)?;
        Ok(Self(pair))
    }

    /// What peers pass to `route_to`.
    pub(crate) fn address(&self) -> Address {
        self.port.address(self.number(), 0)
    }

    pub(crate) fn route_to(&self, peer: &Address) -> Result<AddressHandle> {
        let (pd, mut attr) = (Arc::clone(&self.port.pd), self.port.route_to(peer)?);
        // SAFETY: the protection domain is live, and its field is dropped after the new handle's.
        let ah = unsafe {
            let ah = created((pd.verbs().ibv_create_ah)(pd.as_ptr(), &mut attr));
            Owned::new(
                ah.map_err(|error| self.unreachable(error))?,
                pd.verbs().ibv_destroy_ah,
            )
        };
        let number = peer.number;
        Ok(AddressHandle { ah, pd, number })
    }

    /// Posts a batch of sends to one peer.
    ///
    /// # Safety
    /// As for [`RcQueue::post`](super::RcQueue::post), and `to` lives until they complete.
    pub(crate) unsafe fn post(&self, to: &AddressHandle, batch: &[Work]) -> Result<(), Refused> {
        let all_sends = batch
            .iter()
            .all(|work| matches!(work.operation, Operation::Send));
        if !all_sends || !Arc::ptr_eq(&to.pd, &self.port.pd) {
            let error = Error::invalid("a datagram is a send, on a route of its own NIC");
            return Err(Refused { posted: 0, error });
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.post_with(batch, |request| {
                request.wr.ud.ah = to.ah.as_ptr();
                request.wr.ud.remote_qpn = to.number;
                request.wr.ud.remote_qkey = QUEUE_KEY;
            })
        }
    }
}
