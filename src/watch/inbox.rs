//! Changes that a domain has been told of, and has yet to apply.
//!
//! Posting neither allocates nor waits for anyone who does, so it is safe inside `munmap` hooks and
//! on the thread that unmapping threads wait for.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use nix::fcntl::OFlag;
use nix::unistd;

use crate::sys::platform::Table;
use crate::sys::sync::lock;

const CAPACITY: usize = 1 << 18;
const WORDS_PER_CHANGE: usize = 3;

const QUEUED: u32 = 1;
const EXPECTED: u32 = 2;

/// Pages behind `range` may have changed.
pub(crate) struct Change {
    pub(crate) range: Range<usize>,
    /// It concerns only regions that rely on userfaultfd.
    pub(crate) uffd_only: bool,
}

#[repr(align(128))]
struct Doubt(AtomicU32);

pub(crate) struct Inbox {
    doubt: Doubt,
    len: Mutex<usize>,
    changes: Table<AtomicUsize>,
    rung: AtomicBool,
    bell: (OwnedFd, OwnedFd),
}

impl Inbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            doubt: Doubt(AtomicU32::new(0)),
            len: Mutex::new(0),
            changes: Table::sparse(CAPACITY * WORDS_PER_CHANGE)?,
            rung: AtomicBool::new(false),
            bell: unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?,
        })
    }

    /// Not zero from before a change can be seen until it has been applied.
    pub(crate) fn doubt(&self) -> &AtomicU32 {
        &self.doubt.0
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.doubt().load(SeqCst) == 0
    }

    /// Brackets the reading of events: an unmapping thread goes on as soon as its event is read.
    pub(super) fn expect(&self, expected: bool) {
        match expected {
            true => self.doubt().fetch_or(EXPECTED, SeqCst),
            false => self.doubt().fetch_and(!EXPECTED, SeqCst),
        };
    }

    pub(crate) fn post(&self, mut change: Change) {
        let mut len = lock(&self.len);
        if *len == CAPACITY {
            // Naming too much costs registrations; naming too little would cost data.
            *len -= 1;
            let last = self.read(*len).range;
            change.range = last.start.min(change.range.start)..last.end.max(change.range.end);
            change.uffd_only = false;
        }
        let words = [
            change.range.start,
            change.range.end,
            change.uffd_only.into(),
        ];
        for (cell, word) in self.changes[*len * WORDS_PER_CHANGE..].iter().zip(words) {
            cell.store(word, Relaxed);
        }
        *len += 1;
        self.doubt().fetch_or(QUEUED, SeqCst);
        drop(len);
        self.ring();
    }

    fn read(&self, position: usize) -> Change {
        let word = |offset: usize| self.changes[position * WORDS_PER_CHANGE + offset].load(Relaxed);
        Change {
            range: word(0)..word(1),
            uffd_only: word(2) != 0,
        }
    }

    /// Applies every change, in any order. Only one thread at a time may drain.
    pub(crate) fn drain(&self, mut apply: impl FnMut(Change)) {
        loop {
            let mut len = lock(&self.len);
            let Some(last) = len.checked_sub(1) else {
                self.doubt().fetch_and(!QUEUED, SeqCst);
                return;
            };
            *len = last;
            let change = self.read(last);
            drop(len);
            apply(change);
        }
    }

    /// Wakes whoever polls [`Self::bell`].
    pub(crate) fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            let _ = unistd::write(&self.bell.1, &[0]);
        }
    }

    pub(crate) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }

    /// Silences the bell, ahead of doing what it rang for. Gives the bytes that rang it.
    pub(crate) fn answer(&self) -> [u8; 256] {
        let mut rings = [0; 256];
        let _ = unistd::read(&self.bell.0, &mut rings);
        self.rung.store(false, SeqCst);
        rings
    }
}
