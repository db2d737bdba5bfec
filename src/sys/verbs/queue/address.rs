//! Where a queue pair is, in a form that can be sent to a peer.

use pinfold::{Error, Result};

use super::super::ffi::{IBV_MTU_256, IBV_MTU_4096};

/// All that a peer needs to reach a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(super) gid: [u8; 16],
    /// The queue pair's number, as [`Completion::source`](super::Completion::source) gives it.
    pub number: u32,
    pub(super) first_packet: u32,
    pub(super) lid: u16,
    /// An `ibv_mtu`.
    pub(super) mtu: u8,
    /// How many reads it can answer at once.
    pub(super) reads: u8,
    /// Whether packets for it need a global route header.
    pub(super) global: bool,
    pub(super) ethernet: bool,
}

const VERSION: u8 = 1;

impl Address {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub(crate) const LEN: usize = 32;

    /// The same bytes on hosts of either byte order.
    pub(crate) fn to_bytes(self) -> [u8; Self::LEN] {
        let flags = u8::from(self.global) | u8::from(self.ethernet) << 1;
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&[VERSION, flags, self.mtu, self.reads]);
        bytes[4..8].copy_from_slice(&self.number.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.first_packet.to_le_bytes());
        bytes[12..14].copy_from_slice(&self.lid.to_le_bytes());
        bytes[16..].copy_from_slice(&self.gid);
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parsed = <&[u8; Self::LEN]>::try_from(bytes).ok().map(|bytes| {
            let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
            Self {
                gid: std::array::from_fn(|i| bytes[16 + i]),
                number: word(4) & 0xff_ffff,
                first_packet: word(8) & 0xff_ffff,
                lid: word(12) as u16,
                mtu: bytes[2].clamp(IBV_MTU_256 as u8, IBV_MTU_4096 as u8),
                reads: bytes[3],
                global: bytes[1] & 1 != 0,
                ethernet: bytes[1] & 2 != 0,
            }
        });
        // A field that was out of range has been changed, and so encodes to other bytes.
        parsed
            .filter(|parsed| parsed.to_bytes() == bytes)
            .ok_or_else(|| {
                Error::invalid("the peer's queue pair address is damaged or of another version")
                    .remedy("run the same release of pinfold on every peer")
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_fixed_and_others_are_refused() {
        let address = Address {
            gid: [9; 16],
            number: 0x01_0203,
            first_packet: 0x04_0506,
            lid: 0x0708,
            mtu: 3,
            reads: 16,
            global: true,
            ethernet: true,
        };
        let bytes = address.to_bytes();
        assert_eq!(
            bytes[..16],
            [1, 3, 3, 16, 3, 2, 1, 0, 6, 5, 4, 0, 8, 7, 0, 0]
        );
        assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
        assert!(Address::from_bytes(&bytes[1..]).is_err());
        for at in [0, 1, 2, 7, 11, 14] {
            let mut damaged = bytes;
            damaged[at] = 0x80;
            assert!(Address::from_bytes(&damaged).is_err(), "byte {at}");
        }
    }
}
