//! What every C function needs: checked arguments, panic catching, and the last error's text.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use crate::sys::text::MallocText;
use crate::sys::thread::{NoCancel, ThreadKey};
use crate::{Error, ErrorKind, Nic, Result};

/// The text of each thread's last error, from `malloc`.
static LAST_ERROR: ThreadKey = ThreadKey::new(libc::free);

thread_local! {
    /// There was no memory for the text of this thread's last error.
    static TEXT_IS_LOST: Cell<bool> = const { Cell::new(false) };
}

/// The full text of this thread's last error: cause, errno and remedy. Empty if it had none.
/// The library owns the string, which lasts until this thread's next failing call.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_last_error() -> *const c_char {
    match LAST_ERROR.get() {
        _ if TEXT_IS_LOST.get() => c"pinfold has no memory for the error's text".as_ptr(),
        text if text.is_null() => c"".as_ptr(),
        text => text.cast(),
    }
}

/// Runs the body of a C function, which is no cancellation point, and gives 0 or a negative errno.
#[inline]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> c_int {
    let _no_cancel = NoCancel::new();
    call_quickly(body)
}

/// As [`call`], for a body that puts off cancellation itself when it leaves its fast path.
#[inline]
pub(super) fn call_quickly(body: impl FnOnce() -> Result<()>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => fail(&error),
        Err(_) => fail(
            &Error::new(ErrorKind::System, libc::ENOTRECOVERABLE, "pinfold panicked")
                .remedy("report this as a bug"),
        ),
    }
}

#[cold]
fn fail(error: &Error) -> c_int {
    let _no_cancel = NoCancel::new();
    log::debug!("{error}");
    let (old, new) = (LAST_ERROR.get(), MallocText::new(error));
    // SAFETY: both texts are from `malloc`, and the key owns whichever it holds.
    let is_kept = new.is_some_and(|new| unsafe {
        let is_kept = LAST_ERROR.set(new.as_ptr().cast_mut().cast());
        if is_kept {
            std::mem::forget(new);
            libc::free(old);
        }
        is_kept
    });
    TEXT_IS_LOST.set(!is_kept);
    -error.errno()
}

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid(format_args!("the argument `{name}` is null")).remedy("pass a valid pointer")
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
pub(super) unsafe fn input<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// Take an output before doing the work, and write it after.
///
/// # Safety
/// `pointer` is null, or valid for writes for `'a`.
#[inline]
pub(super) unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

/// # Safety
/// `pointer` is null, or points at `len` items that are valid for `'a`.
pub(super) unsafe fn items<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match (len, pointer.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(null(name)),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(pointer, len) }),
    }
}

/// # Safety
/// `pointer` is null, or a C string that is valid for `'a`.
pub(super) unsafe fn text<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller's promise.
    unsafe { input(pointer, name).map(|_| CStr::from_ptr(pointer).to_string_lossy()) }
}

/// Copies `bytes` if they fit in `*len`, and either way sets that to their length.
///
/// # Safety
/// `len` is null or valid, and `buffer` is null or has `*len` writable bytes.
pub(super) unsafe fn write_bytes(bytes: &[u8], buffer: *mut u8, len: *mut usize) -> Result<()> {
    if len.is_null() {
        return Err(null("len"));
    }
    // SAFETY: the caller's promise.
    unsafe {
        let room = (!buffer.is_null()).then(|| len.read());
        len.write(bytes.len());
        match room {
            Some(room) if room < bytes.len() => {
                let cause = format!("{} bytes do not fit in a buffer of {room}", bytes.len());
                return Err(Error::new(ErrorKind::Limit, libc::ENOBUFS, cause)
                    .remedy("call again with as many as `*len` now says"));
            }
            Some(_) => buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            None => {}
        }
    }
    Ok(())
}

/// # Safety
/// The caller keeps `fd` open for `'a`.
pub(super) unsafe fn open_file<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    if fd < 0 {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            libc::EBADF,
            format!("{fd} is not a descriptor"),
        )
        .remedy("pass an open one"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// # Safety
/// As for [`items`].
pub(super) unsafe fn nic_list(nics: *const u32, count: usize) -> Result<Vec<Nic>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { items(nics, count, "nics") }?
        .iter()
        .copied()
        .map(Nic::new)
        .collect())
}

/// Gives a C caller an object to own.
pub(super) fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `pointer` is null, or from `boxed` and not used again.
pub(super) unsafe fn unbox<T>(pointer: *mut T) {
    call(|| {
        // SAFETY: the caller's promise.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}

/// A caller's `void *ctx`.
#[derive(Clone, Copy)]
pub(super) struct Context(*mut c_void);

// SAFETY: the header says of each callback that it runs on any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(super) fn get(self) -> *mut c_void {
        self.0
    }
}
