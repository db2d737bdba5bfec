//! Reliable connections.

use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use pinfold::Result;

use super::super::ffi::*;
use super::pair::Pair;
use super::{Address, CompletionQueue, Port, QueueOptions, Refused, Work};

/// One below the most: Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// As a count of retries on a receiver that is not ready.
const FOR_EVER: u8 = 7;

/// One end of a reliable connection. Dropping it stops its requests, with no completions.
pub(crate) struct RcQueue {
    pair: Pair,
    address: Address,
    timeout: Duration,
}

impl Deref for RcQueue {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pair
    }
}

impl RcQueue {
    /// Makes an end on which receives can be posted. The two completion queues may be one.
    pub(crate) fn new(
        port: &Port,
        sends: &Arc<CompletionQueue>,
        receives: &Arc<CompletionQueue>,
        options: &QueueOptions,
    ) -> Result<Self> {
        let pair = Pair::new(IBV_QPT_RC, port, [sends, receives], options)?;
        // The keys decide what a peer may do.
        let mut qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        if port.pd.limits().atomic_cap != IBV_ATOMIC_NONE {
            qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
        }
        let attr = ibv_qp_attr {
            qp_access_flags,
            ..Default::default()
        };
        pair.enter(
            IBV_QPS_INIT,
            attr,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        )?;
        // Random, so that late packets for an earlier pair of this number are dropped.
        let first_packet = RandomState::new().hash_one(pair.number()) as u32 & 0xff_ffff;
        Ok(Self {
            address: port.address(pair.number(), first_packet),
            pair,
            timeout: options.timeout,
        })
    }

    /// What the other end passes to `connect`.
    pub(crate) fn address(&self) -> Address {
        self.address
    }

    /// Connects, once. A request posted before the peer has done the same waits for a retry.
    pub(crate) fn connect(&self, peer: &Address) -> Result<()> {
        let own_reads = self.port.pd.limits().max_qp_init_rd_atom.clamp(0, 128) as u8;
        let attr = ibv_qp_attr {
            ah_attr: self.port.route_to(peer)?,
            path_mtu: self.address.mtu.min(peer.mtu).into(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: self.address.reads,
            min_rnr_timer: 12, // 0.64 ms
            sq_psn: self.address.first_packet,
            max_rd_atomic: own_reads.min(peer.reads),
            timeout: timeout_exponent(self.timeout),
            retry_cnt: RETRIES,
            rnr_retry: FOR_EVER,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.enter(IBV_QPS_RTR, attr, path | receiving)?;
        let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.enter(
            IBV_QPS_RTS,
            attr,
            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retrying,
        )
    }

    /// Posts a batch, which completes in order. After one request fails, all later ones do.
    ///
    /// # Safety
    /// The NIC may read the local bytes, or for a read write them, until the request or a later
    /// one completes or the pair is dropped. Inline bytes must be readable during the call.
    pub(crate) unsafe fn post(&self, batch: &[Work]) -> Result<(), Refused> {
        // SAFETY: the caller's promise.
        unsafe { self.post_with(batch, |_| {}) }
    }
}

/// Each try waits 4.096 µs × 2^exponent. Gives the longest wait at which all tries fit in `total`.
fn timeout_exponent(total: Duration) -> u8 {
    let units = total.as_nanos() / 4096 / u128::from(RETRIES + 1);
    // 0 would mean for ever, and below 8 (1 ms) a healthy peer is too slow.
    units.checked_ilog2().unwrap_or(0).clamp(8, 31) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_end_within_the_time_out() {
        assert_eq!(timeout_exponent(Duration::from_secs(7)), 17); // 7 × 0.54 s
        assert_eq!(timeout_exponent(Duration::from_secs(8)), 18); // 7 × 1.07 s
        assert_eq!(timeout_exponent(Duration::ZERO), 8);
        assert_eq!(timeout_exponent(Duration::MAX), 31);
    }
}
