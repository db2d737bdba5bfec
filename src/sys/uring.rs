//! An io_uring's table of fixed buffers, reached by the ring's descriptor alone.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use linux_raw_sys::io_uring::io_uring_register_op::{self, *};
use linux_raw_sys::io_uring::{
    IORING_RSRC_REGISTER_SPARSE, io_uring_rsrc_register, io_uring_rsrc_update2,
};
use nix::errno::Errno;

/// # Safety
/// `argument` is what `opcode` takes, and any pointer in it is valid.
unsafe fn register<T>(
    ring: BorrowedFd<'_>,
    opcode: io_uring_register_op,
    argument: Option<&T>,
) -> nix::Result<()> {
    let pointer = argument.map_or(ptr::null(), ptr::from_ref);
    let (call, fd) = (libc::SYS_io_uring_register, ring.as_raw_fd());
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::syscall(call, fd, opcode as u32, pointer, size_of::<T>()) })
        .map(drop)
}

/// Takes a raw descriptor because that is all that the `io-uring` crate's rings give.
pub(crate) fn duplicate(ring: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and the descriptor that it makes has no other owner.
    unsafe {
        Errno::result(libc::fcntl(ring, libc::F_DUPFD_CLOEXEC, 0))
            .map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub(crate) fn make_table(ring: BorrowedFd<'_>, len: u32) -> nix::Result<()> {
    let table = io_uring_rsrc_register {
        nr: len,
        flags: IORING_RSRC_REGISTER_SPARSE,
        resv2: 0,
        data: 0,
        tags: 0,
    };
    // SAFETY: the struct is this opcode's, and holds no pointer.
    unsafe { register(ring, IORING_REGISTER_BUFFERS2, Some(&table)) }
}

pub(crate) fn drop_table(ring: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: this opcode takes nothing.
    unsafe { register::<()>(ring, IORING_UNREGISTER_BUFFERS, None) }
}

/// Pins a range as the buffer at `index`. A null, empty range clears it.
pub(crate) fn set_buffer(
    ring: BorrowedFd<'_>,
    index: u32,
    addr: usize,
    len: usize,
) -> nix::Result<()> {
    let buffer = libc::iovec {
        iov_base: ptr::with_exposed_provenance_mut(addr),
        iov_len: len,
    };
    let data = ptr::from_ref(&buffer).expose_provenance() as u64;
    let update = io_uring_rsrc_update2 {
        offset: index,
        resv: 0,
        data,
        tags: 0,
        nr: 1,
        resv2: 0,
    };
    // SAFETY: the struct is this opcode's, and points at one live `iovec`.
    unsafe { register(ring, IORING_REGISTER_BUFFERS_UPDATE, Some(&update)) }
}
