//! Running the caller's code: registrars, listeners, progress reports and all-gathers.
//!
//! Such code may call back in, so it runs with none of pinfold's locks held.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sys::sync::locks_held;
use crate::{Error, ErrorKind, Result};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller's code has called back in. Such a call must not wait for work in progress,
/// which may be this thread's own, or that of a thread that waits for this one.
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// For the start of any function that may end in a callback, so that a test need not provoke one.
#[track_caller]
#[inline]
pub(crate) fn assert_no_lock_held() {
    debug_assert_eq!(locks_held(), 0, "a callback could run under a lock");
}

/// Runs the caller's code. A panic in it becomes an error, so that nothing is left half made.
#[track_caller]
pub(crate) fn call_out<R>(callback: impl FnOnce() -> Result<R>) -> Result<R> {
    assert_no_lock_held();
    let outer = IN_CALLBACK.replace(true);
    let result = catch_unwind(AssertUnwindSafe(callback));
    IN_CALLBACK.set(outer);
    result.unwrap_or_else(|_| {
        Err(Error::new(
            ErrorKind::System,
            libc::EIO,
            "a callback panicked",
        ))
    })
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::sys::sync::lock;

    #[test]
    #[should_panic = "a callback could run under a lock"]
    fn calling_out_under_a_lock_is_noticed() {
        let mutex = Mutex::new(());
        let _held = lock(&mutex);
        let _ = call_out(|| Ok(()));
    }
}
