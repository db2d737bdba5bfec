//! The listening socket of a provider that uses sockets, which libfabric does not show.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{SockaddrStorage, getsockname, getsockopt, sockopt};

/// For this long the kernel keeps a caller that has sent nothing to itself, where it takes no file.
const DEFER_SECONDS: libc::c_int = 3600;

/// Keeps the listener at `address` from programs that this one starts, which would hold its port
/// when this one has died, and keeps silent strangers from it.
pub(super) fn harden_listener(address: SocketAddr) {
    let files = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let mut numbers = files.filter_map(|file| file.file_name().to_str()?.parse::<RawFd>().ok());
    // SAFETY: one that is closed meanwhile only gives errors, and the listener stays open.
    let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
    let is_it = |&fd: &RawFd| {
        getsockname::<SockaddrStorage>(fd)
            .is_ok_and(|own| own.to_string() == SockaddrStorage::from(address).to_string())
            && getsockopt(&borrow(fd), sockopt::AcceptConn) == Ok(true)
    };
    if let Some(fd) = numbers.find(is_it) {
        let _ = fcntl(borrow(fd), FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
        let (value, len) = (
            std::ptr::from_ref(&DEFER_SECONDS).cast(),
            size_of::<libc::c_int>() as _,
        );
        // SAFETY: the option is an `int`.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, len) };
    }
}
