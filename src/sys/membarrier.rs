//! A memory fence on every thread of the process.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use nix::errno::Errno;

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
        log::warn!("membarrier failed with {errno}; open domains after installing seccomp filters");
        std::thread::sleep(Duration::from_millis(20));
    }
    fence(SeqCst);
}
