//! Telling threads apart, and starting the library's own.

use std::io;
use std::sync::mpsc;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// An even, non-zero number that no other live thread has.
///
/// In a shared library `thread_local!` costs a call to `__tls_get_addr`; this is one instruction.
#[inline(always)]
pub(crate) fn thread_pointer() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the TLS ABI keeps the thread pointer's own value at offset 0 from it.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reads a register that user space may always read.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        // SAFETY: `pthread_self` has no preconditions.
        pointer = unsafe { libc::pthread_self() } as usize;
    }
    pointer
}

/// Starts a thread that takes none of the application's signals.
///
/// Returns once it runs, so that the mappings made by its start cannot land in a hole that the
/// application is about to map again.
pub(crate) fn spawn_quiet(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (started, wait) = mpsc::sync_channel(1);
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = Builder::new().name(name.into()).spawn(move || {
        // The allocation makes the allocator set up this thread's arena now.
        let _ = started.send(Box::new(0u8));
        drop(started);
        work();
    });
    mask.thread_set_mask()?;
    let _ = wait.recv();
    thread
}
