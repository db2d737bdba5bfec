//! A time limit for calls that take none.

use std::ffi::CStr;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use crate::rma::deadline::Deadline;
use crate::sys::sync::{lock, wait};
use crate::sys::thread::{CALLBACK_STACK, Thread};

/// Runs `work` on a thread of its own. At the deadline that is left to finish by itself, and this
/// gives `ETIMEDOUT`.
pub(super) fn within<T: Send + 'static>(
    deadline: Deadline,
    name: &CStr,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let shared = Arc::new((Mutex::new(None), Condvar::new()));
    let theirs = Arc::clone(&shared);
    let report = move |()| {
        let outcome = work();
        *lock(&theirs.0) = Some(outcome);
        theirs.1.notify_one();
    };
    let thread = Thread::spawn(name, CALLBACK_STACK, || (), report)?;
    let mut slot = lock(&shared.0);
    loop {
        if let Some(outcome) = slot.take() {
            drop(slot);
            thread.join();
            return Ok(outcome);
        }
        slot = wait(&shared.1, slot, deadline.left()?);
    }
}
