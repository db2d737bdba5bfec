//! `pinfold_watched_range`: memory that is only watched.

use std::ffi::{c_int, c_void};

use super::boundary::{call, output, unbox};
use super::domain::{borrow, pinfold_domain};
use crate::sys::heap::try_box;
use crate::{Error, WatchedRange};

/// Host memory that is watched, but neither pinned nor registered.
pub struct pinfold_watched_range(WatchedRange);

/// Watches the pages under these bytes, so that you can tell whether a pin of your own still
/// reaches them. Memory that the domain's watch cannot see is an error. The caller owns `*range`,
/// and releases it before closing the domain.
///
/// Pin first and watch next, while no other thread changes the memory. Where one may, watch first,
/// pin, and start again unless the range is unchanged: a first pin can itself replace pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_watch_range(
    domain: *mut pinfold_domain,
    addr: *const c_void,
    len: usize,
    range: *mut *mut pinfold_watched_range,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (domain, range) = (borrow(domain)?, output(range, "range")?);
        let made = pinfold_watched_range(domain.watch_range(addr.cast(), len)?);
        let made = try_box(made).map_err(|_| Error::out_of_memory())?;
        range.write(Box::into_raw(made));
        Ok(())
    })
}

/// Gives 1 if a pin of these pages that you hold still reaches what is mapped there, else 0. A 0 is
/// final, and may have been needless. NULL and a forked child get 0. Under the module it makes no
/// system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_watched_range_is_unchanged(
    range: *const pinfold_watched_range,
) -> c_int {
    // SAFETY: the header's contract.
    let range = unsafe { range.as_ref() };
    let ask = || range.is_some_and(|range| range.0.is_unchanged());
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(ask)).map_or(0, c_int::from)
}

/// Stops watching, and frees `range`. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_watched_range_release(range: *mut pinfold_watched_range) {
    // SAFETY: the header's contract.
    unsafe { unbox(range) }
}
