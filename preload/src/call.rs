//! What every call does that leaves the path of a hit.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

thread_local! {
    // It has no destructor, since registering one takes the loader's lock.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// How many threads have `INSIDE` set. In a shared library it is cheaper to read than that is.
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

/// Whether pinfold or libibverbs is the caller: libibverbs calls `ibv_reg_mr_iova2` by its name.
#[inline(always)]
pub(crate) fn is_nested() -> bool {
    // If it were inlined, the compiler would look up the thread-local ahead of the count.
    #[cold]
    #[inline(never)]
    extern "C" fn is_inside() -> bool {
        INSIDE.get()
    }
    THREADS_INSIDE.load(Relaxed) != 0 && is_inside()
}

/// For a forked child, which has only the thread that forked.
pub(crate) fn forget_other_threads() {
    THREADS_INSIDE.store(INSIDE.get().into(), Relaxed);
}

/// Runs `work` with cancellation off, since a cancelled thread cannot unwind through Rust.
///
/// A failure or a panic sets `errno`, and success leaves it as it was.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    let (errno, was_inside, mut cancellation) = (Errno::last_raw(), INSIDE.replace(true), 0);
    THREADS_INSIDE.fetch_add((!was_inside).into(), Relaxed);
    // SAFETY: the state is valid, and so is the place for the old one.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancellation) };
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno::EIO));
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(cancellation, &mut cancellation) };
    INSIDE.set(was_inside);
    THREADS_INSIDE.fetch_sub((!was_inside).into(), Relaxed);
    Errno::set_raw(outcome.as_ref().map_or_else(|&e| e as c_int, |_| errno));
    outcome
}

/// [`guarded`], for a verb that gives an object or null.
pub(crate) fn creating<T>(work: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    guarded(work).unwrap_or(std::ptr::null_mut())
}

/// [`guarded`], for a verb that gives a status, and may set `errno` too.
pub(crate) fn with_status(work: impl FnOnce() -> Result<c_int, Errno>) -> c_int {
    let mut status = None;
    let outcome = guarded(|| match *status.insert(work()?) {
        0 => Ok(()),
        _ => Err(Errno::last()),
    });
    status.unwrap_or_else(|| outcome.map_or_else(|errno| errno as c_int, |()| 0))
}

/// The result of a verb that has just given an object or null.
pub(crate) fn created<T>(object: *mut T) -> Result<*mut T, Errno> {
    match object.is_null() {
        true => Err(Errno::last()),
        false => Ok(object),
    }
}
