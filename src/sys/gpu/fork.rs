//! Noticing `fork`, and keeping it out of the dynamic loader's lock.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

static HOOKED: AtomicBool = AtomicBool::new(false);
static GENERATION: AtomicU32 = AtomicU32::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// Differs between a process and every child forked from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn now() -> Self {
        hook();
        Self(GENERATION.load(SeqCst))
    }
}

/// Runs `work` while no thread forks. glibc does not reset the lock of `dl_iterate_phdr` in a
/// child, whose next `dlopen` would hang.
pub(super) fn exclude<T>(work: impl FnOnce() -> T) -> T {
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
        GENERATION.fetch_add(1, SeqCst);
        FORKING.store(0, SeqCst);
        INSIDE.store(0, SeqCst);
        FORKS_HERE.set(false);
    }
    if !HOOKED.load(SeqCst) && !HOOKED.swap(true, SeqCst) {
        // SAFETY: the handlers touch only atomics and a plain thread-local.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}
