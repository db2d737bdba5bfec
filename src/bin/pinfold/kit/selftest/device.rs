//! Moving bytes through a lease's keys, on io_uring or on an RDMA device.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, squeue, types};
use pinfold::{Domain, Error, Keys, Nic, NicOptions, Result};

use crate::kit::loopback::{self, Loopback};

const FIXED_BUFFERS: u32 = 1 << 14;
/// What any pipe holds.
const PART: usize = libc::PIPE_BUF;

/// Which of a lease's keys a transfer proves.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    /// The `lkey`.
    Local,
    /// The `rkey`, where the device has one.
    Remote,
}

/// A NIC, with a way to see through its keys. Drop it after its domain is closed.
pub enum Device {
    /// A ring, and the pipe that is the far end of its transfers.
    Ring(Box<IoUring>, PipeReader, PipeWriter),
    /// A connection from an RDMA device to itself.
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
    /// Adds the RDMA device of this name, or else an io_uring.
    pub fn add_to(domain: &Domain, name: Option<&str>) -> Result<(Self, Nic)> {
        let Some(name) = name else {
            let ring = IoUring::new(2).map_err(|error| {
                Error::system(error, "cannot make an io_uring").remedy("name an RDMA device")
            })?;
            let (reader, writer) = io::pipe().map_err(ring_failed)?;
            let nic = domain.add_io_uring(&ring, FIXED_BUFFERS)?;
            return Ok((Self::Ring(Box::new(ring), reader, writer), nic));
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

    /// The bytes that the device sees.
    pub fn read(&mut self, addr: usize, len: usize, keys: Keys, key: Key) -> Result<Vec<u8>> {
        match (self, key) {
            (Self::Verbs(nic), Key::Local) => nic.read_with_lkey(addr, len, keys.lkey),
            (Self::Verbs(nic), Key::Remote) => nic.read_with_rkey(addr, len, keys.rkey),
            (Self::Ring(ring, reader, writer), _) => {
                let (fd, mut seen) = (types::Fd(writer.as_raw_fd()), vec![0; len]);
                for (at, part) in (addr..).step_by(PART).zip(seen.chunks_mut(PART)) {
                    let write =
                        opcode::WriteFixed::new(fd, at as _, part.len() as u32, keys.lkey as u16);
                    // SAFETY: the request writes no memory.
                    let moved = unsafe { complete(ring, &write.build()) }.map_err(ring_failed)?;
                    reader.read_exact(&mut part[..moved]).map_err(ring_failed)?;
                }
                Ok(seen)
            }
        }
    }

    /// Has the device write `bytes`.
    ///
    /// # Safety
    /// No reference points into the memory that the keys reach at `addr`.
    pub unsafe fn write(&mut self, addr: usize, bytes: &[u8], keys: Keys, key: Key) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, key) {
                (Self::Verbs(nic), Key::Local) => nic.write_with_lkey(addr, keys.lkey, bytes),
                (Self::Verbs(nic), Key::Remote) => nic.write_with_rkey(addr, keys.rkey, bytes),
                (Self::Ring(ring, reader, writer), _) => {
                    let fd = types::Fd(reader.as_raw_fd());
                    for (at, part) in (addr..).step_by(PART).zip(bytes.chunks(PART)) {
                        writer.write_all(part).map_err(ring_failed)?;
                        let read = opcode::ReadFixed::new(
                            fd,
                            at as _,
                            part.len() as u32,
                            keys.lkey as u16,
                        );
                        complete(ring, &read.build()).map_err(ring_failed)?;
                    }
                    Ok(())
                }
            }
        }
    }
}
