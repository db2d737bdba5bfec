//! What every C function needs: null checks, panic catching, and the last error's text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use crate::{Error, ErrorKind, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The full text of this thread's last error: cause, errno and remedy. Empty if it had none.
/// The library owns the string, which lasts until this thread's next failing call.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|text| text.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

/// Runs the body of a C function, and gives 0 or a negative errno.
#[inline]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> c_int {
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
    log::debug!("{error}");
    let text = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    -error.errno()
}

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid(format!("the argument `{name}` is null")).remedy("pass a valid pointer")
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

/// A C struct that starts with its own `size`, and may grow at its end.
///
/// # Safety
/// Its first field is a `usize`, and zero bytes are a valid value.
pub(super) unsafe trait Growable: Copy {
    /// The size of its first released form.
    const FIRST_SIZE: usize = size_of::<Self>();
}

/// # Safety
/// `pointer` is null, or points at a `usize`.
unsafe fn stated_size<T: Growable>(pointer: *const T, name: &str) -> Result<usize> {
    const LARGEST: usize = 4096;
    // SAFETY: the caller's promise.
    let size = *unsafe { input(pointer.cast::<usize>(), name) }?;
    if !(T::FIRST_SIZE..=LARGEST).contains(&size) {
        return Err(Error::invalid(format!("`{name}->size` is {size}"))
            .remedy("set it to the sizeof its struct"));
    }
    Ok(size)
}

/// Reads a struct from an older or newer header. Fields that one side lacks must be zero.
///
/// # Safety
/// `pointer` is null, or points at as many bytes as its `size` says.
pub(super) unsafe fn read_sized<T: Growable>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    let size = unsafe { stated_size(pointer, name) }?;
    let known = size.min(size_of::<T>());
    // SAFETY: the caller's promise.
    let unknown = unsafe { slice::from_raw_parts(pointer.cast::<u8>().add(known), size - known) };
    if unknown.iter().any(|&byte| byte != 0) {
        let cause = format!("`{name}` sets fields that this release does not have");
        return Err(Error::new(ErrorKind::Unavailable, libc::E2BIG, cause)
            .remedy("upgrade libpinfold, or leave them zero"));
    }
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: both have `known` bytes, and the zeros after them are valid.
    unsafe {
        ptr::copy_nonoverlapping(pointer.cast::<u8>(), value.as_mut_ptr().cast(), known);
        Ok(value.assume_init())
    }
}

/// Fills as much of the caller's struct as its `size` says, and leaves `size` as it is.
///
/// # Safety
/// `pointer` is null, or points at as many writable bytes as its `size` says.
pub(super) unsafe fn write_sized<T: Growable>(
    pointer: *mut T,
    name: &str,
    value: &T,
) -> Result<()> {
    // SAFETY: the caller's promise covers all `size` bytes.
    unsafe {
        let size = stated_size(pointer, name)?;
        pointer.cast::<u8>().write_bytes(0, size);
        ptr::copy_nonoverlapping(
            ptr::from_ref(value).cast::<u8>(),
            pointer.cast(),
            size.min(size_of::<T>()),
        );
        pointer.cast::<usize>().write(size);
    }
    Ok(())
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
