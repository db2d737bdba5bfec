//! Daemon threads at the interpreter's exit.
//!
//! Before 3.14, Python ends such a thread with `pthread_exit` when it next wants the GIL. If it is
//! in Python code that this crate has called, unwinding through Rust's frames aborts the process.
//! So the thread hangs instead, as it does in later versions. PyO3 sees only to its own waits.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// Room for a `struct _pthread_cleanup_buffer`.
type Buffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut Buffer,
        run: extern "C" fn(*mut c_void),
        with: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
}

extern "C" fn hang(_: *mut c_void) {
    loop {
        // SAFETY: it only waits.
        unsafe { libc::pause() };
    }
}

/// Keep one in scope around whatever may run Python code.
pub struct ExitGuard(
    /// A box's address. glibc runs a handler that is not on the stack before it unwinds any frame.
    usize,
);

impl ExitGuard {
    pub fn new() -> Self {
        let buffer = Box::into_raw(Box::<Buffer>::default());
        // SAFETY: the buffer lasts until it is popped.
        unsafe { _pthread_cleanup_push(buffer, hang, null_mut()) };
        Self(buffer.expose_provenance())
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        let buffer = std::ptr::with_exposed_provenance_mut(self.0);
        // SAFETY: no guard outlives the call that made it, so this is the thread's last push.
        unsafe {
            _pthread_cleanup_pop(buffer, 0);
            drop(Box::from_raw(buffer));
        }
    }
}
