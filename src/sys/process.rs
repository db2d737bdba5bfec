//! State that belongs to one process, and that a forked child does not inherit.

use std::io;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::platform::Table;

/// A static that starts afresh in a forked child, whatever locks were held in it.
pub(crate) struct PerProcess<T> {
    /// Points into memory that a fork wipes.
    cell: AtomicPtr<AtomicPtr<T>>,
    /// The value again, for leak checkers, which do not look in that memory.
    root: AtomicPtr<T>,
}

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self {
            cell: AtomicPtr::new(ptr::null_mut()),
            root: AtomicPtr::new(ptr::null_mut()),
        }
    }

    pub(crate) fn get(&self) -> io::Result<&'static T> {
        let cell = install(&self.cell, || Ok(&Table::sparse(1)?.leak()[0]))?;
        install(cell, || {
            let value = Box::leak(Box::default());
            self.root.store(value, Relaxed);
            Ok(value)
        })
    }
}

/// Fills `place` without a lock, which a fork could strand. The loser of a race leaks its value.
fn install<T: Sync>(
    place: &AtomicPtr<T>,
    make: impl FnOnce() -> io::Result<&'static T>,
) -> io::Result<&'static T> {
    let mut value = place.load(Acquire);
    if value.is_null() {
        let made = ptr::from_ref(make()?).cast_mut();
        value = match place.compare_exchange(value, made, AcqRel, Acquire) {
            Ok(_) => made,
            Err(winner) => winner,
        };
    }
    // SAFETY: only `'static` references are ever stored in `place`.
    Ok(unsafe { &*value })
}

/// Locks a mutex whose data stays consistent if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointers.
    static SIZE: LazyLock<usize> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    *SIZE
}

/// Rounds a range out to whole pages. Its end must lie below the last page.
pub(crate) fn whole_pages(range: &std::ops::Range<usize>) -> std::ops::Range<usize> {
    let mask = page_size() - 1;
    range.start & !mask..(range.end + mask) & !mask
}
