//! The cache's lock, and waiting under it for another thread's work.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Cache;
use super::ledger::Ledger;
use crate::sys::platform::{MutexGuard, thread_pointer};

/// The cache, locked.
pub(crate) struct Locked<'a, T> {
    pub(super) cache: &'a Cache<T>,
    // Dropped ahead of the guard.
    _locker: Locker<'a, T>,
    ledger: MutexGuard<'a, Ledger<T>>,
}

struct Locker<'a, T>(&'a Cache<T>);

impl<T> Drop for Locker<'_, T> {
    fn drop(&mut self) {
        self.0.cold.locker.store(0, Relaxed);
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = Ledger<T>;

    fn deref(&self) -> &Ledger<T> {
        &self.ledger
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut Ledger<T> {
        &mut self.ledger
    }
}

impl<'a, T> Locked<'a, T> {
    pub(super) fn new(cache: &'a Cache<T>, ledger: MutexGuard<'a, Ledger<T>>) -> Self {
        cache.cold.locker.store(thread_pointer(), Relaxed);
        Self {
            cache,
            _locker: Locker(cache),
            ledger,
        }
    }

    /// Unlocks until a region is filled or recycled, or the time is up.
    pub(crate) fn wait(mut self, longest: Duration) -> Self {
        self.waiters += 1;
        let Self {
            cache,
            _locker,
            ledger,
        } = self;
        drop(_locker);
        let woken = cache.cold.progress.wait_timeout(ledger, longest);
        let mut locked = Self::new(cache, woken.unwrap_or_else(PoisonError::into_inner).0);
        locked.waiters -= 1;
        locked
    }

    pub(super) fn wake_waiters(&self) {
        if self.waiters > 0 {
            self.cache.cold.progress.notify_all();
        }
    }
}
