//! A team's transfers whose outcome is still to be asked for, by number.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::rma::Transfer;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A transfer is taken out to be tested or waited for, so neither happens under the lock.
#[derive(Default)]
pub(super) struct Started {
    by_number: Mutex<HashMap<u64, Transfer>>,
    last_number: AtomicU64,
}

impl Started {
    pub(super) fn insert(&self, transfer: Transfer) -> u64 {
        let number = self.last_number.fetch_add(1, Relaxed) + 1;
        self.put_back(number, transfer);
        number
    }

    pub(super) fn take(&self, number: u64) -> Result<Transfer> {
        lock(&self.by_number).remove(&number).ok_or_else(|| {
            Error::invalid(format!("this team has no transfer {number} out"))
                .remedy("ask for each one's outcome once, from one thread")
        })
    }

    pub(super) fn put_back(&self, number: u64, transfer: Transfer) {
        lock(&self.by_number).insert(number, transfer);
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
