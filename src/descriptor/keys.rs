//! A region's keys for all its NICs, and finding the one for some bytes.

use crate::{Access, Error, ErrorKind, Preregistered, Result};

/// All that a peer needs to reach a pre-registered region through any of its NICs.
///
/// The owner gets it from [`Preregistered::descriptor`], packs it with [`to_bytes`](Self::to_bytes)
/// and sends that by any means. It holds remote keys, so give it only to peers that may use them.
///
/// ```
/// use pinfold::{Descriptor, DescriptorTable};
///
/// fn second_page(received: &[u8], agreed_key: u64, nic: u32) -> pinfold::Result<(u64, u64)> {
///     let mut peer = DescriptorTable::new();
///     peer.insert(Descriptor::from_bytes(received)?)?;
///     let target = peer.resolve(agreed_key, nic, 4096, 4096)?;
///     Ok((target.addr, target.rkey))
/// }
/// assert!(second_page(b"something else", 7, 0).is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub(super) key: u64,
    pub(super) addr: u64,
    pub(super) size: u64,
    pub(super) access: Access,
    /// In rising order of NIC.
    pub(super) nics: Vec<NicKeys>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NicKeys {
    pub(super) nic: u32,
    /// Each starts where the one before it ends, and the last ends with the region.
    pub(super) pieces: Vec<Piece>,
}

/// The part of a region that one remote key reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    /// The offset of its end in the region.
    pub(super) end: u64,
    pub(super) rkey: u64,
}

/// What a work request needs to reach a peer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteAddress {
    /// The remote address.
    pub addr: u64,
    /// The remote key, for the NIC that was asked for and no other.
    pub rkey: u64,
    /// How many bytes from `addr` on this key reaches: at least as many as were asked for.
    pub reach: u64,
}

impl Preregistered {
    /// What peers need to reach this region. Its keys work until the region is dropped.
    ///
    /// # Errors
    /// `EPERM` in a forked child; `ESTALE` if the watch has seen its memory unmapped or replaced.
    pub fn descriptor(&self) -> Result<Descriptor> {
        Error::unless_headroom()?;
        let range = self.range();
        let nics = self.nics().iter().map(|&nic| NicKeys {
            nic: nic.index(),
            pieces: (self.pieces(nic))
                .map(|(bytes, keys)| Piece {
                    end: (bytes.end - range.start) as u64,
                    rkey: keys.rkey,
                })
                .collect(),
        });
        let descriptor = Descriptor {
            key: self.key(),
            addr: range.start as u64,
            size: range.len() as u64,
            access: self.access() & Access::all(),
            nics: nics.collect(),
        };
        // Afterwards, since pieces are missing only where this fails.
        self.check_watch().map(|()| descriptor)
    }
}

impl Descriptor {
    /// The key that the region's owner chose.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The region's address in its owner.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The region's length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The rights that its keys carry.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The NICs that it has keys for, by their numbers in the owner's domain.
    pub fn nics(&self) -> impl ExactSizeIterator<Item = u32> {
        self.nics.iter().map(|keys| keys.nic)
    }

    /// Finds `len` bytes at `offset` in the region, through the owner's NIC number `nic`.
    ///
    /// A region beyond a NIC's largest registration has several keys. To cut a transfer to fit
    /// them, ask for one byte and read [`RemoteAddress::reach`].
    ///
    /// # Errors
    /// `ENODEV` if the region is not registered with that NIC, `ERANGE` if the bytes are not all
    /// in the region, and `EMSGSIZE` if no one key reaches them all.
    pub fn resolve(&self, nic: u32, offset: u64, len: u64) -> Result<RemoteAddress> {
        let Self { key, size, .. } = *self;
        let Some(NicKeys { pieces, .. }) = self.nics.iter().find(|keys| keys.nic == nic) else {
            let cause = format!("region {key:#x} has no key for NIC {nic}");
            return Err(
                Error::new(ErrorKind::InvalidInput, libc::ENODEV, cause).remedy(format!(
                    "it has keys for NICs {:?}",
                    self.nics().collect::<Vec<_>>()
                )),
            );
        };
        let bytes = || format!("{len} bytes at offset {offset} of region {key:#x}");
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let cause = format!("{} are out of bounds", bytes());
            return Err(Error::new(ErrorKind::InvalidInput, libc::ERANGE, cause)
                .remedy(format!("it has {size} bytes")));
        }
        // No bytes at the very end belong to the last piece, and an empty region has none.
        let piece = pieces.get(pieces.partition_point(|piece| piece.end <= offset));
        let Piece { end, rkey } = *piece
            .or(pieces.last())
            .unwrap_or(&Piece { end: 0, rkey: 0 });
        if len > end - offset {
            let cause = format!("{} need more than one key", bytes());
            return Err(Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause)
                .remedy(format!("split the transfer at offset {end}")));
        }
        Ok(RemoteAddress {
            addr: self.addr + offset,
            rkey,
            reach: end - offset,
        })
    }

    /// Whether each NIC's pieces cover the region in order, as `resolve` assumes.
    pub(super) fn is_consistent(&self) -> bool {
        let covers_region = |keys: &NicKeys| {
            let ends = keys.pieces.iter().map(|piece| piece.end);
            ends.clone().next_back().unwrap_or(0) == self.size
                && std::iter::once(0).chain(ends).is_sorted_by(|a, b| a < b)
        };
        self.addr.checked_add(self.size).is_some()
            && self.nics.is_sorted_by(|a, b| a.nic < b.nic)
            && self.nics.iter().all(covers_region)
    }
}
