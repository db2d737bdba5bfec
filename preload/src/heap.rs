//! Allocating without an abort when memory runs out.

use std::alloc::{Layout, alloc};
use std::ptr::NonNull;

/// None if memory has run out.
pub(crate) fn try_box<T>(value: T) -> Option<Box<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: the layout is not empty, and is the one with which a `Box<T>` is freed.
    unsafe {
        let place = NonNull::new(alloc(Layout::new::<T>()).cast::<T>())?;
        place.write(value);
        Some(Box::from_raw(place.as_ptr()))
    }
}
