//! Taking locks. Their data stays consistent if a holder panics, so poisoning is ignored.
//!
//! Each thread counts its locks. [`crate::callback`] asserts that there is none, and a call from a
//! signal handler or an allocator's hook can tell that it must not wait for one.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// How many of pinfold's locks this thread holds, or is waiting for.
pub(crate) fn locks_held() -> u32 {
    LOCKS_HELD.get()
}

/// Counts as one held lock while it lives.
pub(crate) struct HeldLock(());

impl HeldLock {
    #[inline]
    pub(crate) fn new() -> Self {
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        Self(())
    }
}

impl Drop for HeldLock {
    #[inline]
    fn drop(&mut self) {
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
    }
}

/// One of the standard library's guards, counted.
pub(crate) struct Counted<G>(G, HeldLock);

pub(crate) type Guard<'a, T> = Counted<MutexGuard<'a, T>>;
pub(crate) type ReadGuard<'a, T> = Counted<RwLockReadGuard<'a, T>>;
pub(crate) type WriteGuard<'a, T> = Counted<RwLockWriteGuard<'a, T>>;

impl<G: Deref> Deref for Counted<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.0
    }
}

impl<G: DerefMut> DerefMut for Counted<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.0
    }
}

fn counted<G>(take: impl FnOnce() -> Result<G, PoisonError<G>>) -> Counted<G> {
    let held = HeldLock::new();
    Counted(take().unwrap_or_else(PoisonError::into_inner), held)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Guard<'_, T> {
    counted(|| mutex.lock())
}

/// For code that must not allocate, as a thread's first use of a library's thread-locals may.
pub(crate) fn lock_uncounted<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As [`lock_uncounted`], but None if it is held.
pub(crate) fn try_lock_uncounted<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub(crate) fn read_lock<T>(lock: &RwLock<T>) -> ReadGuard<'_, T> {
    counted(|| lock.read())
}

pub(crate) fn write_lock<T>(lock: &RwLock<T>) -> WriteGuard<'_, T> {
    counted(|| lock.write())
}

/// Unlocks until `condition` is signalled or the time is up. It may also wake for no reason.
pub(crate) fn wait<'a, T>(
    condition: &Condvar,
    guard: Guard<'a, T>,
    longest: Duration,
) -> Guard<'a, T> {
    let woken = condition.wait_timeout(guard.0, longest);
    Counted(woken.unwrap_or_else(PoisonError::into_inner).0, guard.1)
}
