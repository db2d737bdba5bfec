//! Atomics. The owner's CPU performs them, so that they are atomic across NICs and with its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::space::Bytes;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, desired: u64 },
}

impl Atomic {
    pub(super) const LEN: usize = size_of::<u64>();

    pub(super) fn check_aligned(addr: u64) -> Result<()> {
        match addr % Self::LEN as u64 {
            0 => Ok(()),
            _ => Err(
                Error::invalid(format!("an atomic's word, at {addr:#x}, is not aligned"))
                    .remedy("make the segment's address plus the offset a multiple of 8"),
            ),
        }
    }

    pub(super) fn check_on_host(word: Bytes) -> Result<()> {
        match word.is_host() {
            true => Ok(()),
            false => {
                let cause = format!("an atomic cannot use memory of {}", word.space());
                Err(Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
                    .remedy("keep its word and its result in host memory"))
            }
        }
    }

    /// Gives the word's old value.
    ///
    /// # Safety
    /// `word` is [`LEN`](Self::LEN) bytes that may be read and written, and no reference covers them.
    pub(super) unsafe fn apply(self, word: Bytes) -> Result<u64> {
        Self::check_on_host(word).and_then(|()| Self::check_aligned(word.addr as u64))?;
        // SAFETY: the caller's promise, and it is aligned.
        let word = unsafe { AtomicU64::from_ptr(word.as_ptr().cast()) };
        Ok(match self {
            Self::FetchAdd(value) => word.fetch_add(value, SeqCst),
            Self::CompareSwap { expected, desired } => {
                let (Ok(old) | Err(old)) = word.compare_exchange(expected, desired, SeqCst, SeqCst);
                old
            }
        })
    }
}
