//! Slow work that one thread does at a time, and that may run the caller's code.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::callback::{assert_no_lock_held, in_callback};
use crate::sys::sync::{lock, wait};
use crate::{Error, ErrorKind};

/// Unlike a lock, it guards no data, and a call from within a callback never waits for it.
#[derive(Default)]
pub(crate) struct Exclusive {
    worker: Mutex<Option<usize>>,
    finished: Condvar,
}

/// The work is this thread's until this is dropped.
pub(crate) struct Working<'a>(&'a Exclusive);

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl Exclusive {
    /// Waits for the work in progress. `None` if that work could be waiting for this call.
    pub(crate) fn begin(&self) -> Option<Working<'_>> {
        assert_no_lock_held();
        let mut worker = lock(&self.worker);
        while let Some(thread) = *worker {
            if in_callback() || thread == this_thread() {
                return None;
            }
            worker = wait(&self.finished, worker, Duration::from_secs(60));
        }
        *worker = Some(this_thread());
        Some(Working(self))
    }

    /// `None` if there is work in progress.
    pub(crate) fn try_begin(&self) -> Option<Working<'_>> {
        let mut worker = lock(&self.worker);
        worker.is_none().then(|| {
            *worker = Some(this_thread());
            Working(self)
        })
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        *lock(&self.0.worker) = None;
        self.0.finished.notify_all();
    }
}

/// The error of a call that [`Exclusive::begin`] turned away.
pub(super) fn cannot_wait(work: impl std::fmt::Display) -> Error {
    let cause = format!("a callback cannot wait while {work}");
    Error::new(ErrorKind::Busy, libc::EDEADLK, cause).remedy("do it after the callback returns")
}
