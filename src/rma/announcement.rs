//! What each rank tells all others at the start of a publish.

use super::errors::garbled;
use super::nic_set::NicSet;
use super::queue::Address;
use super::status::{SegmentInfo, Status};
use crate::Result;
use crate::wire::{Reader, Writer};

pub(super) struct Announcement {
    pub(super) nics: NicSet,
    pub(super) mtu: u64,
    /// By rank: whether the sender has no working connection to it.
    pub(super) unconnected: Vec<bool>,
    /// The datagram address of each of its NICs.
    pub(super) datagrams: Vec<Address>,
    pub(super) endpoints: Vec<Status<SegmentInfo>>,
}

impl Announcement {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.u64s([self.nics.bits(), self.mtu, self.endpoints.len() as u64])
            .prefixed(&Vec::from_iter(
                self.unconnected.iter().copied().map(u8::from),
            ))
            .prefixed(&pack_addresses(&self.datagrams));
        self.endpoints
            .iter()
            .for_each(|status| status.write(&mut out));
        out.finish()
    }

    /// `size` is the team's.
    pub(super) fn from_bytes(bytes: &[u8], size: u32) -> Result<Self> {
        let mut from = Reader::new(bytes, garbled);
        let ([nics, mtu, endpoints], unconnected) = (from.u64s()?, from.prefixed()?);
        let (nics, datagrams) = (
            NicSet::from_bits_retain(nics),
            unpack_addresses(from.prefixed()?)?,
        );
        if unconnected.len() != size as usize || datagrams.len() != nics.len() {
            return Err(garbled());
        }
        Ok(Self {
            nics,
            mtu,
            unconnected: unconnected.iter().map(|&flag| flag == 1).collect(),
            datagrams,
            endpoints: from.list(endpoints, Status::read)?,
        })
    }
}

pub(super) fn pack_addresses(addresses: &[Address]) -> Vec<u8> {
    addresses
        .iter()
        .flat_map(|address| address.to_bytes())
        .collect()
}

pub(super) fn unpack_addresses(bytes: &[u8]) -> Result<Vec<Address>> {
    bytes
        .chunks(Address::LEN)
        .map(Address::from_bytes)
        .collect()
}
