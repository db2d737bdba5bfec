//! Spaces, slots, segments, and put and get.

mod held;
mod segment;
mod slot;
mod space;
mod tcp;
mod team;
mod transfer;

use std::ffi::c_char;

use super::boundary::{call, items, text};
use crate::space::Space;
use crate::{Nic, Result};

/// # Safety
/// `name` is null or a C string.
unsafe fn parse_space(name: *const c_char) -> Result<Space> {
    // SAFETY: the caller's promise.
    unsafe { text(name, "space") }?.parse()
}

/// # Safety
/// As for [`items`].
unsafe fn nic_list(nics: *const u32, count: usize) -> Result<Vec<Nic>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { items(nics, count, "nics") }?
        .iter()
        .copied()
        .map(Nic::new)
        .collect())
}

fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `pointer` is null, or from `boxed` and not used again.
unsafe fn unbox<T>(pointer: *mut T) {
    call(|| {
        // SAFETY: the caller's promise.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}
