//! Waiting that ends on time, however many signals arrive.

use std::io;
use std::time::{Duration, Instant};

/// A time limit that has started to run.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub(super) fn after(limit: Duration) -> Self {
        Self {
            start: Instant::now(),
            limit,
        }
    }

    pub(super) fn limit(self) -> Duration {
        self.limit
    }

    /// The time that is left, or `ETIMEDOUT`.
    pub(super) fn left(self) -> io::Result<Duration> {
        match self.limit.saturating_sub(self.start.elapsed()) {
            Duration::ZERO => Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
            left => Ok(left),
        }
    }
}

/// Sleeps between two polls, for less than a second, or until a signal. `thread::sleep` would start
/// again with the timer's slack added, and so never end under a fast enough signal.
pub(super) fn nap(time: Duration) {
    let time = libc::timespec {
        tv_sec: 0,
        tv_nsec: time.subsec_nanos().into(),
    };
    // SAFETY: `time` is valid, and the remainder is not asked for.
    unsafe { libc::nanosleep(&time, std::ptr::null_mut()) };
}
