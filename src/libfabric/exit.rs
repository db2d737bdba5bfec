//! Keeps pinfold's threads out of libfabric while `exit` tears that down.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::sys::fork::PerProcess;

/// A thread may be in a callback that waits for the one that is exiting.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Threads {
    are_stopped: AtomicBool,
    at_work: AtomicUsize,
}

static THREADS: PerProcess<Threads> = PerProcess::new();

/// A destructor, not an `atexit` handler, since a program may end its job in one of those. It runs
/// before that of a libfabric which was loaded later.
#[used]
#[unsafe(link_section = ".fini_array")]
static STOP: extern "C" fn() = stop;

extern "C" fn stop() {
    let Some(threads) = THREADS.existing() else {
        return;
    };
    threads.are_stopped.store(true, SeqCst);
    let start = Instant::now();
    while threads.at_work.load(SeqCst) != 0 && start.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// While it lives, `exit` waits.
pub(crate) struct AtWork(&'static Threads);

impl AtWork {
    /// `None` once the process is exiting.
    pub(crate) fn begin() -> Option<Self> {
        let work = Self(THREADS.get());
        work.0.at_work.fetch_add(1, SeqCst);
        (!work.0.are_stopped.load(SeqCst)).then_some(work)
    }
}

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.at_work.fetch_sub(1, SeqCst);
    }
}
