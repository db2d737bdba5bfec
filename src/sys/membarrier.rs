//! A memory fence on every thread of the process.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, fence};
use std::time::Duration;

use nix::errno::Errno;

/// Why the last heavy fence failed. It runs under the cache's lock, where nothing may be logged.
static FAILURE: AtomicI32 = AtomicI32::new(0);

/// Logs a failure since the last call, if there was one.
pub(crate) fn report_failure() {
    if FAILURE.load(Relaxed) != 0 {
        let errno = Errno::from_raw(FAILURE.swap(0, Relaxed));
        log::warn!("membarrier failed with {errno}; open domains after installing seccomp filters");
    }
}

fn membarrier(command: libc::c_int) -> nix::Result<()> {
    // SAFETY: the call takes no pointers.
    Errno::result(unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }).map(drop)
}

/// Whether [`heavy_fence`] works. If not, both sides must use real fences.
pub(crate) fn enable() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED).is_ok()
}

/// Turns the `light_fence` of every other thread into a real one.
pub(crate) fn heavy_fence() {
    fence(SeqCst);
    if let Err(errno) = membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A filter installed since `enable`. Outwait the store buffers instead: a running thread
        // takes a timer tick in this time, and any other has been switched out.
        FAILURE.store(errno as i32, Relaxed);
        std::thread::sleep(Duration::from_millis(20));
    }
    fence(SeqCst);
}
