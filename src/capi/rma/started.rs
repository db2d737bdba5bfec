//! A team's transfers whose outcome is still to be asked for, by number.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crate::callback::in_callback;
use crate::rma::Transfer;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A transfer is taken out to be tested or waited for, so neither happens under the lock.
#[derive(Default)]
pub(super) struct Started {
    by_number: Mutex<HashMap<u64, Transfer>>,
    /// Calls that are starting a transfer, which may end before they have inserted it.
    starting: AtomicUsize,
}

impl Started {
    pub(super) fn start(&self, start: impl FnOnce() -> Result<Transfer>) -> Result<u64> {
        self.starting.fetch_add(1, SeqCst);
        let started = start().map(|transfer| self.insert(transfer));
        self.starting.fetch_sub(1, SeqCst);
        started
    }

    /// Waits until a transfer that has ended can be taken, if another thread is still starting it.
    pub(super) fn await_insertion(&self, number: u64) {
        while self.starting.load(SeqCst) > 0
            && !in_callback()
            && !lock(&self.by_number).contains_key(&number)
        {
            thread::yield_now();
        }
    }

    pub(super) fn insert(&self, transfer: Transfer) -> u64 {
        let number = transfer.id();
        lock(&self.by_number).insert(number, transfer);
        number
    }

    pub(super) fn take(&self, number: u64) -> Result<Transfer> {
        lock(&self.by_number).remove(&number).ok_or_else(|| {
            Error::invalid(format!("this team has no transfer {number} out"))
                .remedy("ask for each one's outcome once, from one thread")
        })
    }

    pub(super) fn check_none(&self) -> Result<()> {
        match lock(&self.by_number).len() {
            0 => Ok(()),
            count => Err(Error::new(
                ErrorKind::Busy,
                libc::EBUSY,
                format!("the team has {count} transfers out"),
            )
            .remedy("wait for them first")),
        }
    }
}
