//! A team's counters.

use crate::Nic;

/// What a team has moved. Bytes are counted as they complete.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TeamStats {
    /// Bytes that a NIC moved straight between the caller's memory and a segment.
    pub zero_copy_bytes: u64,
    /// Bytes of this rank's transfers that went through bounce buffers.
    pub bounced_bytes: u64,
    /// Bytes copied to and from this rank's own segments.
    pub local_bytes: u64,
    /// Bytes that this rank copied for its peers, to and from its unregistered segments.
    pub served_bytes: u64,
    /// Reads that made sure that a put was visible.
    pub read_backs: u64,
    /// Transfers that started, and ended in an error.
    pub failed_transfers: u64,
    /// Datagrams that were taken to be sent.
    pub datagrams_sent: u64,
    /// Datagrams that arrived, and were kept.
    pub datagrams_received: u64,
    /// Notices that their targets have acknowledged.
    pub notices_sent: u64,
    /// Notices that arrived.
    pub notices_received: u64,
    /// The connections that are open now, to peers and from them.
    pub connections: u64,
    zero_copy_by_nic: Vec<u64>,
}

impl TeamStats {
    /// One NIC's share of [`zero_copy_bytes`](field@Self::zero_copy_bytes).
    pub fn zero_copy_bytes_on(&self, nic: Nic) -> u64 {
        self.zero_copy_by_nic
            .get(nic.index() as usize)
            .copied()
            .unwrap_or(0)
    }

    /// Each field with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        [
            ("zero_copy_bytes", self.zero_copy_bytes),
            ("bounced_bytes", self.bounced_bytes),
            ("local_bytes", self.local_bytes),
            ("served_bytes", self.served_bytes),
            ("read_backs", self.read_backs),
            ("failed_transfers", self.failed_transfers),
            ("datagrams_sent", self.datagrams_sent),
            ("datagrams_received", self.datagrams_received),
            ("notices_sent", self.notices_sent),
            ("notices_received", self.notices_received),
            ("connections", self.connections),
        ]
        .into_iter()
    }

    pub(super) fn count_zero_copy(&mut self, nic: Nic, len: usize) {
        let (index, by_nic) = (nic.index() as usize, &mut self.zero_copy_by_nic);
        by_nic.resize(by_nic.len().max(index + 1), 0);
        by_nic[index] += len as u64;
        self.zero_copy_bytes += len as u64;
    }
}
