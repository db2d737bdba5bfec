//! A descriptor as bytes. docs/nics.md gives the format.

use super::{Descriptor, NicKeys, Piece};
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

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self
            .0
            .split_first_chunk()
            .ok_or_else(|| damaged("it is cut short"))?;
        self.0 = rest;
        Ok(*field)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// Grows as it reads, so that a false count allocates nothing.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }
}

impl Descriptor {
    /// Packs it for a peer. The bytes are the same on hosts of either byte order.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.extend(self.access.bits().to_le_bytes());
        body.extend(
            [self.key, self.addr, self.size]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        body.extend((self.nics.len() as u32).to_le_bytes());
        for NicKeys { nic, pieces } in &self.nics {
            body.extend(
                [*nic, pieces.len() as u32]
                    .map(u32::to_le_bytes)
                    .as_flattened(),
            );
            for piece in pieces {
                body.extend([piece.end, piece.rkey].map(u64::to_le_bytes).as_flattened());
            }
        }
        let total = (MAGIC.len() + 2 * size_of::<u32>() + body.len() + CHECKSUM) as u32;
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &total.to_le_bytes(),
            &body,
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Unpacks what a peer's [`to_bytes`](Self::to_bytes) made.
    ///
    /// # Errors
    /// `EBADMSG` for bytes that are foreign, cut short, padded or damaged; `EPROTONOSUPPORT` for
    /// a later version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader(bytes);
        if reader.take()? != MAGIC {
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
        let (body, checksum) = reader
            .0
            .split_last_chunk()
            .ok_or_else(|| damaged("it is cut short"))?;
        if crc32fast::hash(&bytes[..bytes.len() - CHECKSUM]) != u32::from_le_bytes(*checksum) {
            return Err(damaged("its checksum is wrong"));
        }

        let mut reader = Reader(body);
        let descriptor = Self {
            access: Access::from_bits(reader.u32()?)
                .ok_or_else(|| damaged("it has unknown rights"))?,
            key: reader.u64()?,
            addr: reader.u64()?,
            size: reader.u64()?,
            nics: reader.list(|reader| {
                let nic = reader.u32()?;
                let pieces = reader.list(|reader| {
                    Ok(Piece {
                        end: reader.u64()?,
                        rkey: reader.u64()?,
                    })
                })?;
                Ok(NicKeys { nic, pieces })
            })?,
        };
        if !reader.0.is_empty() || !descriptor.is_consistent() {
            return Err(damaged("its fields contradict each other"));
        }
        Ok(descriptor)
    }
}
