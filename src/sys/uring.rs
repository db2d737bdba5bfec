//! An io_uring's table of fixed buffers, reached by the ring's descriptor alone.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use nix::errno::Errno;

const UNREGISTER_BUFFERS: u32 = 1;
const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;
const SPARSE: u32 = 1;

/// `struct io_uring_rsrc_register`.
#[repr(C)]
struct NewTable {
    len: u32,
    flags: u32,
    unused: [u64; 3],
}

/// `struct io_uring_rsrc_update2`.
#[repr(C)]
struct Update {
    index: u32,
    reserved: u32,
    buffers: u64,
    tags: u64,
    count: u32,
    reserved2: u32,
}

/// # Safety
/// `argument` is what `opcode` takes, and any pointer in it is valid.
unsafe fn register<T>(ring: BorrowedFd<'_>, opcode: u32, argument: Option<&T>) -> nix::Result<()> {
    let pointer = argument.map_or(ptr::null(), ptr::from_ref);
    let (call, fd) = (libc::SYS_io_uring_register, ring.as_raw_fd());
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::syscall(call, fd, opcode, pointer, size_of::<T>()) }).map(drop)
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
    let table = NewTable {
        len,
        flags: SPARSE,
        unused: [0; 3],
    };
    // SAFETY: the struct is this opcode's, and holds no pointer.
    unsafe { register(ring, REGISTER_BUFFERS2, Some(&table)) }
}

pub(crate) fn drop_table(ring: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: this opcode takes nothing.
    unsafe { register::<()>(ring, UNREGISTER_BUFFERS, None) }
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
    let update = Update {
        index,
        reserved: 0,
        buffers: ptr::from_ref(&buffer).expose_provenance() as u64,
        tags: 0,
        count: 1,
        reserved2: 0,
    };
    // SAFETY: the struct is this opcode's, and points at one live `iovec`.
    unsafe { register(ring, REGISTER_BUFFERS_UPDATE, Some(&update)) }
}
