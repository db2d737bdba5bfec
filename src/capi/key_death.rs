//! Hearing of keys that are about to be deregistered.

use std::ffi::{c_int, c_void};

use super::boundary::{Context, call, null};
use super::domain::{borrow, pinfold_domain};
use super::lease::pinfold_keys;

/// A key that is about to stop working.
#[repr(C)]
pub struct pinfold_dead_key {
    /// sizeof this struct in the library.
    pub size: usize,
    /// The keys.
    pub keys: pinfold_keys,
    /// The registrar's handle for them.
    pub cookie: *mut c_void,
    /// The first byte that they covered.
    pub addr: *mut c_void,
    /// How many bytes they covered.
    pub len: usize,
    /// Their NIC.
    pub nic: u32,
}

/// Calls `callback` for each key just before it is deregistered, on any thread, until the domain is
/// closed. `key` lasts for the call. The callback may allocate and free, but not close the domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_on_key_death(
    domain: *mut pinfold_domain,
    callback: Option<unsafe extern "C" fn(ctx: *mut c_void, key: *const pinfold_dead_key)>,
    ctx: *mut c_void,
) -> c_int {
    call(|| {
        let (callback, context) = (callback.ok_or_else(|| null("callback"))?, Context::new(ctx));
        // SAFETY: the header's contract.
        unsafe { borrow(domain) }?.on_key_death(move |dead| {
            let key = pinfold_dead_key {
                size: size_of::<pinfold_dead_key>(),
                keys: dead.keys.into(),
                cookie: dead.cookie as *mut c_void,
                addr: dead.range.start as *mut c_void,
                len: dead.range.len(),
                nic: dead.nic.index(),
            };
            // SAFETY: the header's contract.
            unsafe { callback(context.get(), &key) }
        })
    })
}
