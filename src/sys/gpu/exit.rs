//! Keeps the library's own thread out of a driver that `exit` is tearing down.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

static EXITING: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// Call it after a driver is initialised, so that the handler runs before the driver's own.
pub(crate) fn watch() {
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        wait_for_zero(&INSIDE);
    }
    // SAFETY: the handler touches only atomics.
    unsafe { libc::atexit(at_exit) };
}

/// While it lives, `exit` waits.
pub(crate) struct Running(());

/// `None` once the process is exiting.
pub(crate) fn hold_off() -> Option<Running> {
    INSIDE.fetch_add(1, SeqCst);
    let running = Running(());
    (!EXITING.load(SeqCst)).then_some(running)
}

impl Drop for Running {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

/// Gives up in the end, since the thread that is counted may be the caller, or stuck.
pub(super) fn wait_for_zero(count: &AtomicUsize) {
    let start = Instant::now();
    while count.load(SeqCst) != 0 && start.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_micros(50));
    }
}
