//! A userfaultfd that reports unmaps, and never takes a fault.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

const API: u64 = 0xAA;
const USER_MODE_ONLY: libc::c_int = 1;
const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const REGISTER_MODE_WP: u64 = 1 << 1;
const CONTINUE_MODE_DONTWAKE: u64 = 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

// The structs are all 64-bit words: api, features, ioctls; and start, length, mode, result.
nix::ioctl_readwrite!(uffdio_api, API, 0x3F, [u64; 3]);
nix::ioctl_readwrite!(uffdio_register, API, 0x00, [u64; 4]);
nix::ioctl_readwrite!(uffdio_continue, API, 0x07, [u64; 4]);

/// `struct uffd_msg`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Message {
    event: u8,
    reserved: [u8; 7],
    arguments: [u64; 3],
}

/// What a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    /// The range lies in one anonymous mapping that a userfaultfd watches.
    Watched,
    /// An event is on its way, for this range or another.
    EventInFlight,
    Unwatched,
}

pub(crate) struct Uffd(OwnedFd);

impl Uffd {
    pub(crate) fn open() -> nix::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as libc::c_int) });
        let features = FEATURE_EVENT_REMAP | FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
        // SAFETY: the array has the layout of `struct uffdio_api`.
        unsafe { uffdio_api(uffd.0.as_raw_fd(), &mut [API, features, 0]) }?;
        Ok(uffd)
    }

    /// Asks for events on whole pages. Write-protect mode, with nothing protected, takes no fault.
    pub(crate) fn watch(&self, pages: &Range<usize>) -> nix::Result<()> {
        let mut request = [pages.start as u64, pages.len() as u64, REGISTER_MODE_WP, 0];
        // SAFETY: the array has the layout of `struct uffdio_register`.
        unsafe { uffdio_register(self.0.as_raw_fd(), &mut request) }.map(drop)
    }

    /// `UFFDIO_CONTINUE` does nothing to anonymous memory, and its way of refusing tells the state.
    #[inline]
    pub(crate) fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut request = [
            pages.start as u64,
            pages.len() as u64,
            CONTINUE_MODE_DONTWAKE,
            0,
        ];
        // SAFETY: the array has the layout of `struct uffdio_continue`.
        match unsafe { uffdio_continue(self.0.as_raw_fd(), &mut request) } {
            Err(Errno::EINVAL) => Probe::Watched,
            Err(Errno::EAGAIN) => Probe::EventInFlight,
            _ => Probe::Unwatched,
        }
    }

    /// Reports the ranges named by the events that wait, without allocating.
    pub(crate) fn read(&self, mut changed: impl FnMut(Range<usize>)) -> nix::Result<()> {
        let mut messages = [Message::default(); 16];
        let (buffer, size) = (messages.as_mut_ptr().cast(), size_of_val(&messages));
        // SAFETY: the buffer is `size` bytes long, and any bytes are a valid `Message`.
        let bytes = Errno::result(unsafe { libc::read(self.0.as_raw_fd(), buffer, size) })?;
        for message in &messages[..bytes as usize / size_of::<Message>()] {
            let [first, second, len] = message.arguments.map(|word| word as usize);
            match message.event {
                EVENT_REMOVE | EVENT_UNMAP => changed(first..second),
                EVENT_REMAP => {
                    changed(first..first + len);
                    changed(second..second + len);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
