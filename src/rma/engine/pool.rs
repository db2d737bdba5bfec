//! The bounce buffers: one registration, cut up as needed.

use crate::rma::queue::{Local, Remote};
use crate::space::{Arena, Bytes, FreeList, Space};
use crate::{Access, Domain, Error, ErrorKind, Keys, Nic, Result};

/// The most that goes through one buffer.
pub(super) const CHUNK: usize = 64 << 10;
const GRANULE: usize = 64;

/// Each has its own part of the pool. Were they to share, two ranks that had filled their pools
/// with requests could not serve each other.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Sending,
    Serving,
    Receiving,
}

pub(super) struct Buffer {
    pub(super) bytes: Bytes,
    part: Use,
}

pub(super) struct Pool {
    parts: [FreeList; 3],
    keys: Vec<(Nic, Keys)>,
    arena: Arena,
}

impl Pool {
    pub(super) fn new(
        domain: &Domain,
        nics: &[Nic],
        bounce_bytes: usize,
        receive_bytes: usize,
    ) -> Result<Self> {
        if bounce_bytes < 4 * CHUNK {
            return Err(Error::invalid(format!(
                "{bounce_bytes} bytes of bounce buffers are too few"
            ))
            .remedy(format!("give at least {}", 4 * CHUNK)));
        }
        let quarter = bounce_bytes / 4 / GRANULE * GRANULE;
        // The owner of an unregistered segment reads and writes its peer's buffers.
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let len = bounce_bytes.saturating_add(receive_bytes);
        let arena = Arena::allocate(domain, Space::Host, len, rights, nics)
            .map_err(|error| error.context("cannot make the bounce buffers"))?;
        let all = arena.bytes.range();
        let one_key = |&nic: &Nic| match arena.keys_at(nic, all.start) {
            Some((keys, reach)) if reach >= len => Ok((nic, keys)),
            _ => {
                let cause = format!("{nic} cannot register {len} bytes of bounce buffers at once");
                Err(Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
                    .remedy("leave it out, or ask for fewer"))
            }
        };
        let (serving, receiving) = (all.start + 3 * quarter, all.start + 4 * quarter);
        Ok(Self {
            parts: [all.start..serving, serving..receiving, receiving..all.end]
                .map(|part| FreeList::new(part, GRANULE)),
            keys: nics.iter().map(one_key).collect::<Result<_>>()?,
            arena,
        })
    }

    /// `None` until others are given back.
    pub(super) fn take(&mut self, part: Use, len: usize) -> Option<Buffer> {
        let addr = self.parts[part as usize].take(len)?;
        debug_assert!(addr + len <= self.arena.bytes.range().end);
        Some(Buffer {
            bytes: Bytes::host(addr, len),
            part,
        })
    }

    pub(super) fn give(&mut self, buffer: Buffer) {
        self.parts[buffer.part as usize].give(buffer.bytes.addr, buffer.bytes.len);
    }

    fn keys(&self, nic: Nic) -> Keys {
        let found = self.keys.iter().find(|&&(known, _)| known == nic);
        found.expect("the pool is registered with every rail").1
    }

    pub(super) fn local(&self, nic: Nic, bytes: Bytes) -> Local {
        Local {
            addr: bytes.addr,
            len: bytes.len,
            lkey: self.keys(nic).lkey,
        }
    }

    pub(super) fn remote(&self, nic: Nic, bytes: Bytes) -> Remote {
        Remote {
            addr: bytes.addr as u64,
            rkey: self.keys(nic).rkey,
        }
    }
}

impl Buffer {
    pub(super) fn part(&self, offset: usize, len: usize) -> Bytes {
        self.bytes
            .part(offset, len)
            .expect("the buffer was taken to hold it")
    }

    pub(super) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the pool outlives its buffers, and the NIC has finished with these bytes.
        unsafe { std::slice::from_raw_parts(self.part(offset, len).as_ptr(), len) }.to_vec()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the pool outlives its buffers, and no reference covers them.
        unsafe {
            self.part(offset, bytes.len())
                .as_ptr()
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }
}
