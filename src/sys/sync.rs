//! Taking locks. Their data stays consistent if a holder panics, so poisoning is ignored.
//!
//! Debug builds count each thread's locks, so that [`crate::callback`] can assert that there is none.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// How many of pinfold's locks this thread holds. Always zero in a release build.
pub(crate) fn locks_held() -> u32 {
    if cfg!(debug_assertions) {
        LOCKS_HELD.get()
    } else {
        0
    }
}

/// Counts as one held lock while it lives.
pub(crate) struct HeldLock(());

impl HeldLock {
    #[inline]
    pub(crate) fn new() -> Self {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        }
        Self(())
    }
}

impl Drop for HeldLock {
    #[inline]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() - 1);
        }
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

fn counted<G>(locked: Result<G, PoisonError<G>>) -> Counted<G> {
    Counted(
        locked.unwrap_or_else(PoisonError::into_inner),
        HeldLock::new(),
    )
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Guard<'_, T> {
    counted(mutex.lock())
}

pub(crate) fn read_lock<T>(lock: &RwLock<T>) -> ReadGuard<'_, T> {
    counted(lock.read())
}

pub(crate) fn write_lock<T>(lock: &RwLock<T>) -> WriteGuard<'_, T> {
    counted(lock.write())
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
