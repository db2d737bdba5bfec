//! How long a thread waits for a registration that another is making.

use std::time::{Duration, Instant};

use crate::callback::in_callback;

/// The other thread may be in a callback that wants a lock of this one's, so it cannot be for ever.
const LEAST: Duration = Duration::from_secs(1);
const NANOSECONDS_PER_BYTE: u64 = 1;

#[derive(Default)]
pub(super) struct Patience {
    started: Option<Instant>,
}

impl Patience {
    /// Whether to wait on, and not register `len` bytes itself. A callback never waits: the
    /// registration may be the very one that it is part of.
    pub(super) fn lasts(&mut self, len: usize) -> bool {
        let longest = LEAST + Duration::from_nanos(len as u64 * NANOSECONDS_PER_BYTE);
        !in_callback() && self.started.get_or_insert_with(Instant::now).elapsed() < longest
    }
}
