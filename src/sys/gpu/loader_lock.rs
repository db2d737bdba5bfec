//! Keeping `fork` out of the dynamic loader's lock.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

static HOOKED: AtomicBool = AtomicBool::new(false);
static FORKING: AtomicUsize = AtomicUsize::new(0);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` while no thread forks. glibc does not reset the lock of `dl_iterate_phdr` in a
/// child, whose next `dlopen` would hang.
pub(super) fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    hook();
    INSIDE.fetch_add(1, SeqCst);
    while FORKING.load(SeqCst) != 0 && !FORKS_HERE.get() {
        INSIDE.fetch_sub(1, SeqCst);
        std::thread::sleep(std::time::Duration::from_micros(50));
        INSIDE.fetch_add(1, SeqCst);
    }
    let result = work();
    INSIDE.fetch_sub(1, SeqCst);
    result
}

thread_local! {
    /// The application's own fork handlers may call the library.
    static FORKS_HERE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

fn hook() {
    extern "C" fn before() {
        FORKS_HERE.set(true);
        FORKING.fetch_add(1, SeqCst);
        super::exit::wait_for_zero(&INSIDE);
    }
    extern "C" fn in_parent() {
        FORKING.fetch_sub(1, SeqCst);
        FORKS_HERE.set(false);
    }
    extern "C" fn in_child() {
        FORKING.store(0, SeqCst);
        INSIDE.store(0, SeqCst);
        FORKS_HERE.set(false);
    }
    if !HOOKED.load(SeqCst) && !HOOKED.swap(true, SeqCst) {
        // SAFETY: the handlers touch only atomics and a plain thread-local.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}
