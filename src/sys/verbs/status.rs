//! How verbs report failure.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

/// The outcome of a verb that returns an `errno`. A few return -1 and set it, or negate it.
pub(crate) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The outcome of a verb that returns an object, or null with `errno` set.
pub(crate) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The `errno` of what [`status`] or [`created`] gave.
pub(crate) fn errno_of(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}
