//! Telling a forked child from its parent, however it was forked.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::platform::Table;
use super::sync::{Guard, lock};

/// Differs between a process and each of its descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

impl Generation {
    #[inline]
    pub(crate) fn now() -> Self {
        /// Inherited, so that a child counts on from its parent.
        static LAST: AtomicU64 = AtomicU64::new(0);
        let Some(word) = wiped_word() else {
            return Self(std::process::id().into());
        };
        if word.load(Relaxed) == 0 {
            let _ = word.compare_exchange(0, LAST.fetch_add(1, AcqRel) + 1, AcqRel, Acquire);
        }
        Self(word.load(Relaxed))
    }

    /// Whether it was an ancestor's.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self != Self::now()
    }
}

/// A word that a fork zeroes, unless a sandbox refuses that. It takes no lock for a fork to strand.
#[inline]
fn wiped_word() -> Option<&'static AtomicU64> {
    static WORD: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());
    const REFUSED: *mut AtomicU64 = ptr::dangling_mut();
    #[cold]
    fn map() {
        let made =
            Table::<AtomicU64>::sparse(1).map_or(REFUSED, |page| page.leak().as_ptr().cast_mut());
        let _ = WORD.compare_exchange(ptr::null_mut(), made, AcqRel, Acquire);
    }
    if WORD.load(Acquire).is_null() {
        map();
    }
    let word = WORD.load(Acquire);
    // SAFETY: the page is never unmapped.
    (word != REFUSED).then(|| unsafe { &*word })
}

/// A static that starts afresh in a forked child, which leaves its parent's alone, locks and all.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, T)>, PhantomData<T>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// As [`Self::get`], but it never allocates.
    pub(crate) fn existing(&self) -> Option<&T> {
        // SAFETY: a published box is never freed.
        let (made, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (!made.is_inherited()).then_some(value)
    }

    pub(crate) fn get(&self) -> &T {
        loop {
            let seen = self.0.load(Acquire);
            if let Some(value) = self.existing() {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Generation::now(), T::default())));
            if self
                .0
                .compare_exchange(seen, fresh, AcqRel, Acquire)
                .is_err()
            {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T: Default + Send> PerProcess<Mutex<T>> {
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        lock(self.get())
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::Pid;

    use super::*;

    #[test]
    fn a_fork_that_runs_no_handler_is_noticed() {
        let parent = Generation::now();
        // SAFETY: the child touches only atomics, and exits.
        let child = unsafe {
            match libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) {
                0 => {
                    libc::_exit((parent.is_inherited() && !Generation::now().is_inherited()).into())
                }
                child => Pid::from_raw(child as i32),
            }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 1)));
        assert!(!parent.is_inherited());
    }
}
