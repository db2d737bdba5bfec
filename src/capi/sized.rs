//! Structs that start with their size, so that headers and libraries of different releases can meet.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::boundary::input;
use crate::{Error, ErrorKind, Result};

/// A C struct that starts with its own `size`, and may grow at its end.
///
/// # Safety
/// Its first field is a `usize`, and zero bytes are a valid value.
pub(super) unsafe trait Growable: Copy {
    /// The size of its first released form. Whoever adds a field must set it to that field's offset.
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

/// As [`read_sized`], where null stands for a struct of zeros.
///
/// # Safety
/// As for [`read_sized`].
pub(super) unsafe fn read_optional<T: Growable>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise, and zero bytes are a valid value.
    unsafe {
        match pointer.is_null() {
            true => Ok(std::mem::zeroed()),
            false => read_sized(pointer, name),
        }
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
