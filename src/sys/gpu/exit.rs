//! Keeps the library's own thread out of a driver that `exit` is tearing down.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// A call takes microseconds, unless it waits for a driver's lock that the exiting thread holds.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);
/// The process that initialised a driver. A forked child inherits `CALLS`, but not their threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static OWN_CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Call it after a driver is initialised, so that the handler runs before the driver's own.
pub(crate) fn install_handler() {
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        let start = Instant::now();
        while must_wait() && start.elapsed() < LONGEST_WAIT {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
    PROCESS.store(std::process::id(), SeqCst);
    // SAFETY: the handler takes no lock, and allocates nothing.
    unsafe { libc::atexit(at_exit) };
}

fn must_wait() -> bool {
    // A signal handler may exit from within a call, for which the other calls may be waiting.
    CALLS.load(SeqCst) != 0 && OWN_CALLS.get() == 0 && PROCESS.load(SeqCst) == std::process::id()
}

/// A call into a driver. While it lives, `exit` waits.
pub(crate) struct DriverCall(());

impl DriverCall {
    /// `None` once the process is exiting.
    pub(crate) fn begin() -> Option<Self> {
        OWN_CALLS.set(OWN_CALLS.get() + 1);
        CALLS.fetch_add(1, SeqCst);
        let call = Self(());
        (!EXITING.load(SeqCst)).then_some(call)
    }
}

impl Drop for DriverCall {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
        OWN_CALLS.set(OWN_CALLS.get() - 1);
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn exit_waits_only_for_another_threads_call_in_this_process() {
        PROCESS.store(std::process::id(), SeqCst);
        let _call = DriverCall::begin().unwrap();
        assert!(!must_wait());
        let other = std::thread::spawn(|| {
            assert!(must_wait());
            // SAFETY: the child reads only atomics, and exits.
            match unsafe { fork() }.unwrap() {
                // SAFETY: it has no preconditions.
                ForkResult::Child => unsafe { libc::_exit(must_wait().into()) },
                ForkResult::Parent { child } => waitpid(child, None),
            }
        });
        assert!(matches!(
            other.join().unwrap(),
            Ok(WaitStatus::Exited(_, 0))
        ));
    }
}
