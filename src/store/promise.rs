//! What has become of the caller's promise to leave a pre-registered piece mapped.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

const MADE: u8 = 1;
/// No other lease can have the piece's keys.
const EXACT: u8 = 2;
const BROKEN: u8 = 4;
/// A watch saw it broken. A caller's `invalidate` may name more than has changed.
const WITNESSED: u8 = 8;
const REPORTED: u8 = 16;

/// Only a pre-registered region's is ever made. From then on it changes only under the cache's lock.
#[derive(Default)]
pub(crate) struct Promise(AtomicU8);

impl Promise {
    pub(super) fn make(&self, is_exact: bool) {
        self.0
            .store(MADE | if is_exact { EXACT } else { 0 }, SeqCst);
    }

    /// The piece has been released. An unmap that is not yet reported will still be.
    pub(crate) fn end(&self) {
        self.0.fetch_and(!MADE, SeqCst);
    }

    /// Whether it was made, and is not known to be broken.
    pub(super) fn stands(&self) -> bool {
        self.0.load(SeqCst) & (MADE | BROKEN) == MADE
    }

    pub(super) fn is_broken(&self) -> bool {
        self.0.load(SeqCst) & BROKEN != 0
    }

    pub(crate) fn is_witnessed(&self) -> bool {
        self.0.load(SeqCst) & WITNESSED != 0
    }

    pub(super) fn set_broken(&self, is_witnessed: bool) {
        self.0
            .fetch_or(BROKEN | if is_witnessed { WITNESSED } else { 0 }, SeqCst);
    }

    pub(super) fn is_unreported(&self) -> bool {
        self.0.load(SeqCst) & (BROKEN | REPORTED) == BROKEN
    }

    /// Says whether the piece's keys are to be ended too.
    pub(super) fn set_reported(&self) -> bool {
        self.0.fetch_or(REPORTED, SeqCst) & (EXACT | WITNESSED) == EXACT | WITNESSED
    }
}
