//! Taking turns at publishing. A turn is no lock, since the caller's all-gather runs during it.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::callback::in_callback;
use crate::sys::sync::{lock, wait};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Turns {
    is_taken: Mutex<bool>,
    ended: Condvar,
}

/// Ends when it is dropped.
pub(super) struct Turn<'a>(&'a Turns);

impl Turns {
    /// Waits for the current turn to end. A callback is refused instead: that turn may be its caller's.
    pub(super) fn take(&self) -> Result<Turn<'_>> {
        let mut is_taken = lock(&self.is_taken);
        while *is_taken {
            if in_callback() {
                let cause = "a callback cannot publish while its team is publishing";
                return Err(Error::new(ErrorKind::Busy, libc::EDEADLK, cause)
                    .remedy("publish after the callback has returned"));
            }
            is_taken = wait(&self.ended, is_taken, Duration::MAX);
        }
        *is_taken = true;
        Ok(Turn(self))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.is_taken) = false;
        self.0.ended.notify_all();
    }
}
