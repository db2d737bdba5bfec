//! A userfaultfd that reports unmaps, and never takes a fault.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::*;
use nix::errno::Errno;

nix::ioctl_readwrite!(api, UFFD_API, _UFFDIO_API, uffdio_api);
nix::ioctl_readwrite!(register, UFFD_API, _UFFDIO_REGISTER, uffdio_register);
nix::ioctl_read!(unregister, UFFD_API, _UFFDIO_UNREGISTER, uffdio_range);
nix::ioctl_readwrite!(resume, UFFD_API, _UFFDIO_CONTINUE, uffdio_continue);

/// The bindings lack it, since the header defines it with a cast.
const CONTINUE_MODE_DONTWAKE: u64 = 1;

/// What a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    /// The range lies in one mapping that some userfaultfd watches, and that is not shared memory.
    Watched,
    /// An event of this userfaultfd is on its way, for this range or another.
    EventInFlight,
    Unwatched,
}

pub(crate) enum Event {
    Unmapped(Range<usize>),
    /// The pages go, and the mapping stays.
    Discarded(Range<usize>),
    Moved {
        from: Range<usize>,
        to: Range<usize>,
    },
}

impl Event {
    /// The least range that holds every address that it names.
    pub(crate) fn bounds(&self) -> Range<usize> {
        match self {
            Self::Unmapped(range) | Self::Discarded(range) => range.clone(),
            Self::Moved { from, to } => from.start.min(to.start)..from.end.max(to.end),
        }
    }
}

fn kernel_range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range {
        start: pages.start as u64,
        len: pages.len() as u64,
    }
}

pub(crate) struct Uffd(OwnedFd);

impl Uffd {
    /// With `any_memory` (`WP_ASYNC`, Linux 6.7) it can also watch a file's mapping. Without, only
    /// anonymous memory, shared memory and huge pages.
    pub(crate) fn open(any_memory: bool) -> nix::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as libc::c_int;
        // SAFETY: the call takes no pointers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as libc::c_int) });
        let events =
            UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_UNMAP;
        let features = events | if any_memory { UFFD_FEATURE_WP_ASYNC } else { 0 };
        let mut request = uffdio_api {
            api: UFFD_API.into(),
            features: features.into(),
            ioctls: 0,
        };
        // SAFETY: the kernel touches only the struct.
        unsafe { api(uffd.0.as_raw_fd(), &mut request) }?;
        Ok(uffd)
    }

    /// Asks for events on whole pages. Write-protect mode, with nothing protected, takes no fault.
    ///
    /// It changes nothing if they are this userfaultfd's already, and gives `EBUSY` if another's.
    pub(crate) fn watch(&self, pages: &Range<usize>) -> nix::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut request = uffdio_register {
            range: kernel_range(pages),
            mode,
            ioctls: 0,
        };
        // SAFETY: the kernel touches only the struct.
        unsafe { register(self.0.as_raw_fd(), &mut request) }.map(drop)
    }

    pub(crate) fn unwatch(&self, pages: &Range<usize>) -> nix::Result<()> {
        // SAFETY: the kernel touches only the struct.
        unsafe { unregister(self.0.as_raw_fd(), &mut kernel_range(pages)) }.map(drop)
    }

    /// `UFFDIO_CONTINUE` does nothing to anonymous memory, and its way of refusing tells the state.
    #[inline]
    pub(crate) fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut request = uffdio_continue {
            range: kernel_range(pages),
            mode: CONTINUE_MODE_DONTWAKE,
            mapped: 0,
        };
        // SAFETY: the kernel touches only the struct.
        match unsafe { resume(self.0.as_raw_fd(), &mut request) } {
            Err(Errno::EINVAL) => Probe::Watched,
            Err(Errno::EAGAIN) => Probe::EventInFlight,
            _ => Probe::Unwatched,
        }
    }

    /// The kernel looks for events ahead of refusing an empty range.
    pub(crate) fn is_quiet(&self) -> bool {
        self.probe(&(0..0)) == Probe::Watched
    }

    /// Reports the events that wait, without allocating.
    pub(crate) fn read(&self, mut report: impl FnMut(Event)) -> nix::Result<()> {
        let mut messages = [const { MaybeUninit::<uffd_msg>::uninit() }; 16];
        let (buffer, size) = (messages.as_mut_ptr().cast(), size_of_val(&messages));
        // SAFETY: the buffer is `size` bytes long.
        let bytes = Errno::result(unsafe { libc::read(self.0.as_raw_fd(), buffer, size) })?;
        for message in &messages[..bytes as usize / size_of::<uffd_msg>()] {
            // SAFETY: the kernel wrote the whole message, and the union holds only numbers.
            let (event, remove, remap) = unsafe {
                let uffd_msg { event, arg, .. } = message.assume_init();
                (event, arg.remove, arg.remap)
            };
            let moved = |start: u64| start as usize..(start + remap.len) as usize;
            match event.into() {
                UFFD_EVENT_UNMAP => {
                    report(Event::Unmapped(remove.start as usize..remove.end as usize))
                }
                UFFD_EVENT_REMOVE => {
                    report(Event::Discarded(remove.start as usize..remove.end as usize))
                }
                UFFD_EVENT_REMAP => report(Event::Moved {
                    from: moved(remap.from),
                    to: moved(remap.to),
                }),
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
