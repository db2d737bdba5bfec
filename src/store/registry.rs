//! A process's list of some of its objects. Visiting them allocates nothing, and holds no lock.

use std::ptr;
use std::sync::{Arc, Mutex};

use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;

/// It is empty in a forked child.
pub(crate) struct Registry<T: ?Sized>(PerProcess<Mutex<Vec<Arc<T>>>>);

impl<T: ?Sized + Send + Sync> Registry<T> {
    pub(crate) const fn new() -> Self {
        Self(PerProcess::new())
    }

    pub(crate) fn insert(&self, item: Arc<T>) {
        self.0.lock().push(item);
    }

    pub(crate) fn remove(&self, address: *const ()) -> Option<Arc<T>> {
        let mut items = lock(self.0.existing()?);
        let position = items
            .iter()
            .position(|item| ptr::addr_eq(Arc::as_ptr(item), address))?;
        Some(items.swap_remove(position))
    }

    /// Takes any one out, unless the list is in use.
    pub(crate) fn try_pop(&self) -> Option<Arc<T>> {
        self.0.existing()?.try_lock().ok()?.pop()
    }

    pub(crate) fn find(&self, address: *const ()) -> Option<Arc<T>> {
        let items = lock(self.0.existing()?);
        items
            .iter()
            .find(|item| ptr::addr_eq(Arc::as_ptr(item), address))
            .cloned()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.existing().map_or(0, |items| lock(items).len())
    }

    /// Each that is in the list throughout, at least once.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<T>> {
        // Removing moves the last one down, so going down misses none.
        (0..self.len())
            .rev()
            .filter_map(|position| self.0.lock().get(position).cloned())
    }
}
