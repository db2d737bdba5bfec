//! State that a forked child starts afresh.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::sys::gpu::Generation;

/// A value for each process. A child leaves its parent's alone, locks that were held included.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, Mutex<T>)>, PhantomData<Mutex<T>>);

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub(crate) fn lock(&'static self) -> MutexGuard<'static, T> {
        let now = Generation::now();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: a published box is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(made, _)| *made == now) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((now, Mutex::default())));
            let swap = self
                .0
                .compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
            if swap.is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
