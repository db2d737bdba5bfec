//! Catching the calls that reach libibverbs past this library's symbols.
//!
//! A program that takes `ibv_dereg_mr` with `dlsym` or `dlvsym` would hand a proxy to the provider.
//! So three operations in the context's private table are pointed here. That table's layout is not
//! ABI, but the public table holds copies of these three, by which they are found and forwarded.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::call::with_status;
use crate::ffi::*;
use crate::lifetime;
use crate::proxy::Proxy;
use crate::verbs::extension;

type Untyped = Option<unsafe extern "C" fn() -> *mut c_void>;
type Dereg = unsafe extern "C" fn(*mut ibv_mr) -> c_int;
type Rereg =
    unsafe extern "C" fn(*mut ibv_mr, c_int, *mut ibv_pd, *mut c_void, usize, c_uint) -> c_int;
type Dealloc = unsafe extern "C" fn(*mut ibv_pd) -> c_int;

/// Says whether proxies are safe on this context.
///
/// # Safety
/// `context` is open.
pub(crate) unsafe fn intercept(context: *mut ibv_context) -> bool {
    // SAFETY: the caller's promise. libibverbs gets the private table from `calloc`.
    let (public, private) = unsafe {
        let Some(table) = extension(context).map(|table| (*table).priv_) else {
            return false;
        };
        if table.is_null() {
            // A library with no such table can be reached only through its symbols.
            return true;
        }
        let words = libc::malloc_usable_size(table.cast()) / size_of::<usize>();
        let private = slice::from_raw_parts(table.cast::<AtomicUsize>(), words);
        (&(*context).ops, private)
    };
    let operations = [
        (public._compat_dereg_mr, dereg_mr as Dereg as usize),
        (public._compat_rereg_mr, rereg_mr as Rereg as usize),
        (public._compat_dealloc_pd, dealloc_pd as Dealloc as usize),
    ];
    operations.into_iter().all(|(original, ours)| {
        let is_it = |word: &&AtomicUsize| {
            original.is_some_and(|original| [original as usize, ours].contains(&word.load(Relaxed)))
        };
        // Two operations that share their code cannot be told apart.
        let mut places = private.iter().filter(is_it);
        let place = places.next().filter(|_| places.next().is_none());
        place.inspect(|word| word.store(ours, Relaxed)).is_some()
    })
}

unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: libibverbs passes a live MR, and `intercept` saw the operation.
    unsafe {
        match Proxy::of(mr) {
            Some(proxy) => Proxy::destroy(proxy),
            None => with_status(|| {
                let original = (*(*mr).context).ops._compat_dereg_mr;
                Ok(transmute::<Untyped, Dereg>(original)(mr))
            }),
        }
    }
}

unsafe extern "C" fn rereg_mr(
    mr: *mut ibv_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    flags: c_uint,
) -> c_int {
    // SAFETY: as above.
    with_status(|| unsafe {
        let original = transmute::<Untyped, Rereg>((*(*mr).context).ops._compat_rereg_mr);
        match Proxy::of(mr) {
            Some(proxy) => lifetime::reregister(proxy, changes, pd, addr, len, flags),
            None => Ok(original(mr, changes, pd, addr, len, flags)),
        }
    })
}

unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: libibverbs passes a live PD, and `intercept` saw the operation.
    with_status(|| unsafe {
        let original = transmute::<Untyped, Dealloc>((*(*pd).context).ops._compat_dealloc_pd);
        lifetime::free_pd(pd, || Ok(original(pd)))
    })
}
