//! libfabric's objects, their tables of operations, and their error codes.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};

use super::ffi::*;
use super::library::Libfabric;
use crate::sys::fork::Generation;
use crate::{Error, ErrorKind, Result};

/// Calls through a table, as the header's inline functions do. It needs live objects.
macro_rules! operation {
    ($table:expr, $name:ident($($argument:expr),*)) => {
        match (*$table).$name {
            Some(function) => function($($argument),*) as isize,
            None => -libc::ENOSYS as isize,
        }
    };
}
pub(super) use operation;

/// `code` is positive: an `errno`, or one of libfabric's own.
pub(super) fn failure(code: c_int, doing: &str) -> Error {
    let cause = format!("libfabric cannot {doing}");
    if code < FI_EOTHER as c_int {
        return Error::new(ErrorKind::System, code, cause);
    }
    // SAFETY: it gives a static string for any code.
    let text = unsafe { CStr::from_ptr((Libfabric::loaded().strerror)(code)) };
    Error::new(ErrorKind::System, libc::EIO, format!("{cause} ({text:?})"))
}

pub(super) fn check(result: isize, doing: &str) -> Result<usize> {
    usize::try_from(result).map_err(|_| failure(-result as c_int, doing))
}

/// An object that closes itself. `T` starts with a `struct fid`. Its owner keeps what it was made
/// from alive for longer.
pub(super) struct Fid<T> {
    object: NonNull<T>,
    /// A forked child shares the sockets and device files, and would end its parent's connections.
    generation: Generation,
}

// SAFETY: domains are opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    /// Where `open` succeeds, it writes the address of a new object.
    pub(super) unsafe fn open(
        doing: &str,
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(open(&mut object), doing)?;
        let object = NonNull::new(object).ok_or_else(|| failure(libc::EIO, doing))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::from_raw(object) })
    }

    /// # Safety
    /// The object is live, and nothing else closes it.
    pub(super) unsafe fn from_raw(object: NonNull<T>) -> Self {
        Self {
            object,
            generation: Generation::now(),
        }
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// # Safety
    /// This object is closed before `other`.
    pub(super) unsafe fn bind<U>(&self, other: &Fid<U>, flags: u32) -> Result<()> {
        let (own, other) = (self.fid(), other.fid());
        // SAFETY: both are live.
        let bound = unsafe { operation!((*own).ops, bind(own, other, flags.into())) };
        check(bound, "bind two objects").map(drop)
    }

    pub(super) fn enable(&self) -> Result<()> {
        // SAFETY: the command takes no argument.
        let enabled = unsafe { self.control(FI_ENABLE, ptr::null_mut()) };
        check(enabled, "enable an endpoint or a region").map(drop)
    }

    /// The descriptor to sleep on, of a queue that was opened with `FI_WAIT_FD`.
    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        let mut fd: RawFd = -1;
        // SAFETY: for such a queue, the command writes an `int`.
        (unsafe { self.control(FI_GETWAIT, (&raw mut fd).cast()) } == 0).then_some(fd)
    }

    /// # Safety
    /// `argument` is what the command takes.
    unsafe fn control(&self, command: u32, argument: *mut c_void) -> isize {
        let own = self.fid();
        // SAFETY: the object is live, and the rest is the caller's promise.
        unsafe { operation!((*own).ops, control(own, command as c_int, argument)) }
    }

    /// The address of an endpoint, whose connection manager is `table`.
    ///
    /// # Safety
    /// The table is this object's.
    pub(super) unsafe fn address(&self, table: *mut fi_ops_cm) -> Result<Vec<u8>> {
        let (mut bytes, mut len) = (vec![0; LONGEST_ADDRESS], LONGEST_ADDRESS);
        // SAFETY: the caller's promise, and it is told how much room there is.
        let named = unsafe {
            operation!(
                table,
                getname(self.fid(), bytes.as_mut_ptr().cast(), &mut len)
            )
        };
        check(named, "name an endpoint")?;
        bytes.truncate(len);
        Ok(bytes)
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: it is live, and not used again.
            let _ = unsafe { operation!((*self.fid()).ops, close(self.fid())) };
        }
    }
}

const LONGEST_ADDRESS: usize = 256;

/// A peer's address, with zeros behind it. libfabric reads as many bytes as it expects.
pub(super) fn padded(address: &[u8]) -> Vec<u8> {
    [address, &[0; LONGEST_ADDRESS]].concat()
}
