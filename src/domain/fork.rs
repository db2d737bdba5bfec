//! Idle regions give way to a `fork`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::reaper::Reaper;
use crate::store::Registry;
use crate::sys::sync::locks_held;
use crate::sys::thread::NoCancel;

static EVICTING: Registry<Reaper> = Registry::new();

pub(super) fn evict_at_fork(reaper: &Arc<Reaper>) {
    extern "C" fn before_fork() {
        // A signal handler may fork from under a lock that the reapers need.
        if locks_held() == 0 {
            let _no_cancel = NoCancel::new();
            EVICTING.iter().for_each(|reaper| reaper.evict_for_fork());
        }
    }
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if !HOOKED.swap(true, Relaxed) {
        // SAFETY: the handler takes no arguments, and does not unwind.
        unsafe { libc::pthread_atfork(Some(before_fork), None, None) };
    }
    EVICTING.insert(Arc::clone(reaper));
}

pub(super) fn stop_evicting(reaper: &Arc<Reaper>) {
    EVICTING.remove(Arc::as_ptr(reaper).cast());
}
