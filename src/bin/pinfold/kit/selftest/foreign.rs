//! A userfaultfd of the application's own, which puts pages into its memory.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::*;

use super::step::Step;

/// It asks for no event, and nothing here faults on its ranges, so it needs no reader.
pub struct ForeignUffd(OwnedFd);

fn range(addr: usize, len: usize) -> uffdio_range {
    let (start, len) = (addr as u64, len as u64);
    uffdio_range { start, len }
}

impl ForeignUffd {
    /// Registers a range in write-protect mode, and protects none of it.
    pub fn on(addr: usize, len: usize) -> Step<Self> {
        Self::with_mode(addr, len, UFFDIO_REGISTER_MODE_WP)
    }

    /// Registers a range of shared memory, whose pages then wait for [`Self::continue_pages`].
    pub fn on_minor_faults(addr: usize, len: usize) -> Step<Self> {
        Self::with_mode(addr, len, UFFDIO_REGISTER_MODE_MINOR)
    }

    fn with_mode(addr: usize, len: usize, mode: u32) -> Step<Self> {
        let fd = raw!(SYS_userfaultfd(O_CLOEXEC | UFFD_USER_MODE_ONLY))?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        let (api, range, mode) = (UFFD_API.into(), range(addr, len), mode.into());
        uffd.ioctl(
            _UFFDIO_API,
            uffdio_api {
                api,
                features: 0,
                ioctls: 0,
            },
        )?;
        uffd.ioctl(
            _UFFDIO_REGISTER,
            uffdio_register {
                range,
                mode,
                ioctls: 0,
            },
        )?;
        Ok(uffd)
    }

    /// `UFFDIO_CONTINUE`. It fails if the pages are mapped already.
    pub fn continue_pages(&self, addr: usize, len: usize) -> Step {
        let range = range(addr, len);
        self.ioctl(
            _UFFDIO_CONTINUE,
            uffdio_continue {
                range,
                mode: 0,
                mapped: 0,
            },
        )
    }

    pub(super) fn copy_pages(&self, to: usize, from: usize, len: usize) -> Step {
        let [dst, src, len] = [to, from, len].map(|value| value as u64);
        self.ioctl(
            _UFFDIO_COPY,
            uffdio_copy {
                dst,
                src,
                len,
                mode: 0,
                copy: 0,
            },
        )
    }

    pub(super) fn move_pages(&self, to: usize, from: usize, len: usize) -> Step {
        let [dst, src, len] = [to, from, len].map(|value| value as u64);
        self.ioctl(
            _UFFDIO_MOVE,
            uffdio_move {
                dst,
                src,
                len,
                mode: 0,
                move_: 0,
            },
        )
    }

    /// The bindings have every request's number, but no code for `UFFDIO_MOVE`.
    fn ioctl<T>(&self, number: u32, mut argument: T) -> Step {
        let code = nix::request_code_readwrite!(UFFDIO, number, size_of::<T>());
        raw!(SYS_ioctl(self.0.as_raw_fd(), code, &raw mut argument)).map(drop)
    }
}
