//! The threads that come to a store and go.

use std::ffi::c_void;
use std::ptr;

use super::record::Locked;
use super::state::{STORES, Store};
use crate::cache::{Hazard, Owner};
use crate::error::errno_of;
use crate::sys::platform::THREADS;
use crate::sys::thread::ThreadKey;
use crate::{Error, ErrorKind, Result};

static AT_THREAD_EXIT: ThreadKey = ThreadKey::new(leave_every_store);

extern "C" fn leave_every_store(_: *mut c_void) {
    for owner in STORES.iter() {
        let cache = (*owner).as_ref().cache();
        if cache.lookup().knows_this_thread() {
            cache.lock().remove_this_thread();
        }
    }
}

/// A free hazard of this thread's. Set it before unlocking.
pub(super) fn free_hazard(store: &Store, cache: &mut Locked<'_>) -> Result<&'static Hazard> {
    // Checked under the lock, so that no region is made after the closing flush.
    store.check_usable()?;
    free_hazard_even_if_closed(store, cache)
}

/// As [`free_hazard`], for a region that is leased already.
pub(super) fn free_hazard_even_if_closed(
    store: &Store,
    cache: &mut Locked<'_>,
) -> Result<&'static Hazard> {
    if !store.cache().lookup().knows_this_thread() {
        // A thread that goes unannounced leaves its record to the next with its thread pointer.
        // SAFETY: the destructor ignores its argument.
        unsafe { AT_THREAD_EXIT.set(ptr::dangling_mut()) };
    }
    cache
        .free_hazard(store.address())
        .map_err(|error| match errno_of(&error) {
            libc::EUSERS => Error::new(
                ErrorKind::Limit,
                libc::EUSERS,
                format_args!("{THREADS} threads use this domain already"),
            )
            .remedy("spread them over several domains"),
            _ => Error::out_of_memory(),
        })
}
