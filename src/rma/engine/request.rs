//! The message that asks a segment's owner to copy, since no NIC can reach that segment.

use super::pool::CHUNK;
use crate::Result;
use crate::rma::errors::garbled;
use crate::rma::queue::Remote;
use crate::wire::{Reader, packed};

/// The room for one request.
pub(super) const MESSAGE_LEN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct CopyRequest {
    pub(super) segment: u64,
    pub(super) offset: u64,
    pub(super) len: usize,
    pub(super) is_put: bool,
    /// The sender's bounce buffer, which the owner reads or writes.
    pub(super) buffer: Remote,
}

impl CopyRequest {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        packed([
            self.segment,
            self.offset,
            self.len as u64,
            self.is_put.into(),
            self.buffer.addr,
            self.buffer.rkey,
        ])
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let [segment, offset, len, is_put, addr, rkey] = Reader::new(bytes, garbled).u64s()?;
        if len > CHUNK as u64 {
            return Err(garbled());
        }
        Ok(Self {
            segment,
            offset,
            len: len as usize,
            is_put: is_put != 0,
            buffer: Remote { addr, rkey },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_these_bytes() {
        let golden = [7u64, 0x1000, 0x20, 1, 0x7f00_0000_1000, 0xa1].map(u64::to_le_bytes);
        let request = CopyRequest::from_bytes(golden.as_flattened()).unwrap();
        let CopyRequest {
            segment,
            offset,
            len,
            is_put,
            buffer,
        } = request;
        assert_eq!((segment, offset, len, is_put), (7, 0x1000, 0x20, true));
        assert_eq!((buffer.addr, buffer.rkey), (0x7f00_0000_1000, 0xa1));
        assert_eq!(request.to_bytes(), golden.as_flattened());
    }
}
