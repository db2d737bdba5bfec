//! A descriptor as bytes. docs/nics.md gives the format.

use super::keys::{Descriptor, NicKeys, Piece};
use crate::wire::{Reader, Writer};
use crate::{Access, Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"PFKD";
const VERSION: u32 = 1;
const CHECKSUM: usize = size_of::<u32>();

fn refusal(errno: i32, why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        errno,
        format!("not a usable region descriptor: {why}"),
    )
    .remedy("pass exactly the bytes that the peer packed")
}

fn damaged(why: impl std::fmt::Display) -> Error {
    refusal(libc::EBADMSG, why)
}

fn cut_short() -> Error {
    damaged("it is cut short")
}

/// Reads a 32-bit count, and that many items.
fn list<'a, T>(
    reader: &mut Reader<'a>,
    item: impl FnMut(&mut Reader<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    let count = reader.u32()?;
    reader.list(count.into(), item)
}

impl Descriptor {
    /// Packs it for a peer. The bytes are the same on hosts of either byte order.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = Writer::default();
        body.u32(self.access.bits())
            .u64s([self.key, self.addr, self.size])
            .u32(self.nics.len() as u32);
        for NicKeys { nic, pieces } in &self.nics {
            body.u32(*nic).u32(pieces.len() as u32);
            for piece in pieces {
                body.u64s([piece.end, piece.rkey]);
            }
        }
        let total = MAGIC.len() + 2 * size_of::<u32>() + body.written().len() + CHECKSUM;
        let mut out = Writer::default();
        out.raw(&MAGIC)
            .u32(VERSION)
            .u32(total as u32)
            .raw(body.written());
        let checksum = crc32fast::hash(out.written());
        out.u32(checksum).finish()
    }

    /// Unpacks what a peer's [`to_bytes`](Self::to_bytes) made.
    ///
    /// # Errors
    /// `EBADMSG` for bytes that are foreign, cut short, padded or damaged; `EPROTONOSUPPORT` for
    /// a later version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Error::unless_headroom()?;
        let mut reader = Reader::new(bytes, cut_short);
        if reader.raw(MAGIC.len())? != MAGIC {
            return Err(damaged("it does not start with \"PFKD\""));
        }
        let version = reader.u32()?;
        if version != VERSION {
            let why = format!("it is of version {version}, and this library reads {VERSION}");
            return Err(refusal(libc::EPROTONOSUPPORT, why).remedy("update pinfold on this side"));
        }
        let total = reader.u32()?;
        if total as usize != bytes.len() {
            return Err(damaged(format!(
                "it has {} bytes, and should have {total}",
                bytes.len()
            )));
        }
        let (body, checksum) = reader.rest().split_last_chunk().ok_or_else(cut_short)?;
        if crc32fast::hash(&bytes[..bytes.len() - CHECKSUM]) != u32::from_le_bytes(*checksum) {
            return Err(damaged("its checksum is wrong"));
        }

        let mut reader = Reader::new(body, cut_short);
        let descriptor = Self {
            access: Access::from_bits(reader.u32()?)
                .ok_or_else(|| damaged("it has unknown rights"))?,
            key: reader.u64()?,
            addr: reader.u64()?,
            size: reader.u64()?,
            nics: list(&mut reader, |reader| {
                let nic = reader.u32()?;
                let pieces = list(reader, |reader| {
                    reader.u64s().map(|[end, rkey]| Piece { end, rkey })
                })?;
                Ok(NicKeys { nic, pieces })
            })?,
        };
        if !reader.rest().is_empty() || !descriptor.is_consistent() {
            return Err(damaged("its fields contradict each other"));
        }
        Ok(descriptor)
    }
}
