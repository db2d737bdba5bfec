//! pinfold as the memory monitor of libfabric's own cache.
//!
//! libfabric takes one monitor, from the first to ask, and only before it has a cache. So two of
//! its functions are taken over, only to get in first: `fi_fabric`, which comes before any domain,
//! and `fi_open`, by which a program such as Open MPI offers its own.

mod import;
mod libfabric;
mod notifier;
mod offer;
mod subscriptions;

use std::ffi::{CStr, c_char, c_int, c_void};

use nix::errno::Errno;

use self::libfabric::{Fid, Libfabric};
use crate::call::guarded;

fn callers_libfabric(should_offer: bool) -> Option<Libfabric> {
    let libfabric = guarded(|| Libfabric::of_caller().ok_or(Errno::ENOSYS)).ok()?;
    if should_offer {
        let _ = guarded(|| {
            offer::offer(libfabric);
            Ok(())
        });
    }
    Some(libfabric)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attr: *mut c_void,
    fabric: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    match callers_libfabric(true) {
        // SAFETY: the caller's promise.
        Some(libfabric) => unsafe { (libfabric.fabric)(attr, fabric, context) },
        None => -libc::ENOSYS,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_open(
    version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    fid: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let is_cache = (CStr::from_ptr(name).to_bytes()).eq_ignore_ascii_case(b"mr_cache");
        match callers_libfabric(is_cache).and_then(|libfabric| libfabric.open) {
            Some(open) => open(version, name, attr, attr_len, flags, fid, context),
            None => -libc::ENOSYS,
        }
    }
}
