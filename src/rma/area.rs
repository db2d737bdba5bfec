//! This layer's own registered memory, and how a NIC and its peers name registered bytes.

use super::queue::{Local, Remote};
use super::settings::Settings;
use crate::space::{Arena, Bytes, Space};
use crate::{Access, Domain, Error, ErrorKind, Nic, Result};

/// How peers name the byte at `addr` through a NIC, and how many bytes that reaches.
pub(super) fn remote_at(arena: &Arena, nic: Nic, addr: usize) -> Option<(Remote, usize)> {
    let (keys, reach) = arena.keys_at(nic, addr)?;
    let remote = Remote {
        addr: (arena.domain.fabric(nic))
            .map_or(addr as u64, |nic| nic.remote_address(keys.rkey, addr)),
        rkey: keys.rkey,
    };
    Some((remote, reach))
}

/// Some host memory with one NIC's keys. Whoever made it keeps its arena alive for longer.
#[derive(Clone, Copy)]
pub(super) struct Area {
    local: Local,
    remote: Remote,
}

impl Area {
    pub(super) fn allocate(domain: &Domain, nics: &[Nic], len: usize) -> Result<Arena> {
        // The owner of an unregistered segment reads and writes its peer's buffers.
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let ordering = Settings::resolve(domain.config()).ordering;
        Arena::allocate(domain, Space::Host, len, rights | ordering, nics)
    }

    /// All of an arena that [`allocate`](Self::allocate) has made.
    pub(super) fn of(arena: &Arena, nic: Nic) -> Result<Self> {
        let Bytes { addr, len, .. } = arena.bytes;
        match arena.keys_at(nic, addr).zip(remote_at(arena, nic, addr)) {
            Some(((keys, reach), (remote, _))) if reach >= len => Ok(Self {
                local: Local {
                    addr,
                    len,
                    lkey: keys.lkey,
                },
                remote,
            }),
            _ => {
                let cause = format!("{nic} cannot register {len} bytes of buffers at once");
                Err(Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
                    .remedy("leave it out if it has been removed, or ask for fewer"))
            }
        }
    }

    pub(super) fn part(mut self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len(), "the area was made to hold it");
        (self.local.addr, self.local.len) = (self.local.addr + offset, len);
        self.remote.addr += offset as u64;
        self
    }

    pub(super) fn len(self) -> usize {
        self.local.len
    }

    pub(super) fn bytes(self) -> Bytes {
        Bytes::host(self.local.addr, self.local.len)
    }

    pub(super) fn local(self) -> Local {
        self.local
    }

    pub(super) fn remote(self) -> Remote {
        self.remote
    }

    /// Copies it out. A peer can write it at any time, so no reference may cover it, and each byte
    /// is read only once.
    pub(super) fn read(self) -> Vec<u8> {
        let (start, len) = (self.bytes().as_ptr(), self.len());
        let mut copy = Vec::with_capacity(len);
        while copy.len() < len {
            let next = start.wrapping_add(copy.len());
            if next.cast::<u64>().is_aligned() && len - copy.len() >= size_of::<u64>() {
                // SAFETY: the word is aligned and in the area, which its arena outlives.
                copy.extend(unsafe { next.cast::<u64>().read_volatile() }.to_ne_bytes());
            } else {
                // SAFETY: the byte is in the area, which its arena outlives.
                copy.push(unsafe { next.read_volatile() });
            }
        }
        copy
    }

    /// Copies `bytes` to its start, and gives that part.
    pub(super) fn write(self, bytes: &[u8]) -> Self {
        let part = self.part(0, bytes.len());
        // SAFETY: its arena outlives it, and no reference covers that.
        unsafe { part.bytes().as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        part
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_area_gives_back_its_bytes_at_any_alignment() {
        let (mut room, bytes) = ([0u64; 5], Vec::from_iter(1..=40));
        let area = Area {
            local: Local {
                addr: room.as_mut_ptr().expose_provenance(),
                len: 40,
                lkey: 0,
            },
            remote: Remote::default(),
        };
        area.write(&bytes);
        for start in 0..=40 {
            for end in start..=40 {
                assert_eq!(area.part(start, end - start).read(), bytes[start..end]);
            }
        }
    }
}
