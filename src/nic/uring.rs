//! An io_uring's table of fixed buffers as a NIC.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::Mutex;

use nix::errno::Errno;

use super::{Keys, Registrar, Registration, Request};
use crate::hmem::Kind;
use crate::sys::sync::lock;
use crate::sys::uring;
use crate::{Error, ErrorKind, Result};

const MOST_BUFFERS: u32 = 1 << 14;
const LONGEST_BUFFER: usize = 1 << 30;

pub(crate) struct FixedBuffers {
    ring: OwnedFd,
    free: Mutex<VecDeque<u32>>,
}

impl FixedBuffers {
    pub(crate) fn new(ring: RawFd, buffers: u32) -> Result<Self> {
        if !(1..=MOST_BUFFERS).contains(&buffers) {
            return Err(
                Error::invalid(format!("an io_uring cannot have {buffers} fixed buffers"))
                    .remedy(format!("ask for 1 to {MOST_BUFFERS}")),
            );
        }
        let failed = |error: Errno| {
            Error::system(error, "cannot give the io_uring a table of fixed buffers")
                .remedy("pass an io_uring that has none yet, on Linux 5.19 or later")
        };
        let ring = uring::duplicate(ring).map_err(failed)?;
        uring::make_table(ring.as_fd(), buffers).map_err(failed)?;
        Ok(Self {
            ring,
            free: Mutex::new((0..buffers).collect()),
        })
    }
}

fn refusal(errno: Errno) -> Error {
    let error = Error::system(errno, "io_uring refused the buffer");
    match errno {
        Errno::EFAULT | Errno::EOPNOTSUPP => error.remedy(
            "it pins only writable memory, and not every file's; copy the data to the heap",
        ),
        Errno::EEXIST => error.remedy("make the ring without IORING_SETUP_SINGLE_ISSUER"),
        _ => error,
    }
}

impl Registrar for FixedBuffers {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        if request.kind != Kind::System || request.dmabuf.is_some() {
            let cause = "io_uring cannot reach device memory or a dma-buf";
            return Err(Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
                .remedy("copy through host memory"));
        }
        let index = lock(&self.free).pop_front().ok_or_else(|| {
            Error::new(
                ErrorKind::Limit,
                libc::ENOSPC,
                "every fixed buffer of the io_uring is in use",
            )
        })?;
        if let Err(errno) = uring::set_buffer(self.ring.as_fd(), index, request.addr, request.len) {
            lock(&self.free).push_back(index);
            return Err(refusal(errno));
        }
        let keys = Keys {
            lkey: index.into(),
            rkey: 0,
        };
        Ok(Registration::new(keys, index as usize))
    }

    unsafe fn deregister(&self, registration: Registration) {
        let index = registration.cookie as u32;
        if let Err(errno) = uring::set_buffer(self.ring.as_fd(), index, 0, 0) {
            log::warn!(
                "fixed buffer {index} stays pinned until it is reused: {}",
                refusal(errno)
            );
        }
        lock(&self.free).push_back(index);
    }

    fn max_len(&self) -> usize {
        LONGEST_BUFFER
    }
}

impl Drop for FixedBuffers {
    fn drop(&mut self) {
        let _ = uring::drop_table(self.ring.as_fd());
    }
}
