//! Moving bytes through a lease's keys, on io_uring or on an RDMA device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use io_uring::{IoUring, opcode, squeue, types};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::cli::loopback::{self, Loopback};
use crate::{Domain, Error, Keys, Nic, NicOptions, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Key {
    Local,
    Remote,
}

pub(super) enum Device {
    /// A ring, and the file that is the far end of its transfers.
    Ring(Box<IoUring>, File),
    Verbs(Box<Loopback>),
}

/// Runs one request, and gives its result.
///
/// # Safety
/// The request may touch only memory that no reference points into.
pub(super) unsafe fn complete(ring: &mut IoUring, request: &squeue::Entry) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(request) }.map_err(io::Error::other)?;
    ring.submit_and_wait(1)?;
    let result = ring
        .completion()
        .next()
        .map_or(-libc::EIO, |entry| entry.result());
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

fn ring_failed(error: impl Into<io::Error>) -> Error {
    Error::system(error, "io_uring cannot move the bytes")
}

impl Device {
    pub(super) fn add_to(domain: &Domain, name: Option<&str>) -> Result<(Self, Nic)> {
        let Some(name) = name else {
            let ring = IoUring::new(2).map_err(|error| {
                Error::system(error, "cannot make an io_uring").remedy("name an RDMA device")
            })?;
            let file = memfd_create(c"far end", MFdFlags::MFD_CLOEXEC).map_err(ring_failed)?;
            let nic = domain.add_io_uring(&ring, 16)?;
            return Ok((Self::Ring(Box::new(ring), file.into()), nic));
        };
        let device = loopback::Device::open(name)?;
        let loopback = Box::new(device.loopback()?);
        // SAFETY: the loopback keeps the protection domain, and is dropped after the domain.
        let nic = unsafe { domain.add_pd(device.pd(), &NicOptions::default()) }?;
        Ok((Self::Verbs(loopback), nic))
    }

    pub(super) fn keys(&self) -> &'static [Key] {
        match self {
            Self::Ring(..) => &[Key::Local],
            Self::Verbs(_) => &[Key::Local, Key::Remote],
        }
    }

    pub(super) fn read(
        &mut self,
        addr: usize,
        len: usize,
        keys: Keys,
        key: Key,
    ) -> Result<Vec<u8>> {
        match (self, key) {
            (Self::Verbs(nic), Key::Local) => nic.read_with_lkey(addr, len, keys.lkey),
            (Self::Verbs(nic), Key::Remote) => nic.read_with_rkey(addr, len, keys.rkey),
            (Self::Ring(ring, file), _) => {
                let fd = types::Fd(file.as_raw_fd());
                let write = opcode::WriteFixed::new(fd, addr as _, len as u32, keys.lkey as u16);
                // SAFETY: the request writes no memory.
                let moved = unsafe { complete(ring, &write.build()) }.map_err(ring_failed)?;
                let mut seen = vec![0; moved];
                file.read_exact_at(&mut seen, 0).map_err(ring_failed)?;
                Ok(seen)
            }
        }
    }

    /// # Safety
    /// No reference points into the memory that the keys reach at `addr`.
    pub(super) unsafe fn write(
        &mut self,
        addr: usize,
        bytes: &[u8],
        keys: Keys,
        key: Key,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, key) {
                (Self::Verbs(nic), Key::Local) => nic.write_with_lkey(addr, keys.lkey, bytes),
                (Self::Verbs(nic), Key::Remote) => nic.write_with_rkey(addr, keys.rkey, bytes),
                (Self::Ring(ring, file), _) => {
                    file.write_all_at(bytes, 0).map_err(ring_failed)?;
                    let (fd, len) = (types::Fd(file.as_raw_fd()), bytes.len() as u32);
                    let read = opcode::ReadFixed::new(fd, addr as _, len, keys.lkey as u16);
                    complete(ring, &read.build()).map(drop).map_err(ring_failed)
                }
            }
        }
    }
}
