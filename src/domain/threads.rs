//! The threads that come to a domain and go: each has a lane in its cache.

use std::cell::RefCell;
use std::ptr;
use std::sync::Weak;

use super::Inner;
use super::inner::Locked;
use super::lifetime::out_of_resources;
use crate::cache::Slot;
use crate::error::errno_of;
use crate::sys::platform::THREADS;
use crate::{Error, ErrorKind, Result};

/// The domains in which this thread has a lane.
struct Lanes(Vec<Weak<Inner>>);

impl Drop for Lanes {
    fn drop(&mut self) {
        for inner in self.0.iter().filter_map(Weak::upgrade) {
            if !inner.is_inherited() {
                inner.cache.lock().leave_lane();
            }
        }
    }
}

thread_local! {
    static LANES: RefCell<Lanes> = const { RefCell::new(Lanes(Vec::new())) };
}

impl Inner {
    /// A free slot of this thread's. Mark it before unlocking.
    pub(super) fn free_slot(&self, cache: &mut Locked<'_>) -> Result<&'static Slot> {
        // Checked under the lock, so that no region is made after the closing flush.
        self.check_usable()?;
        if !cache.has_lane() {
            // A thread that is already exiting keeps its lane, for the next with its pointer.
            let _ = LANES.try_with(|lanes| {
                let Lanes(lanes) = &mut *lanes.borrow_mut();
                lanes.retain(|inner| inner.strong_count() > 0);
                lanes.push(self.this.clone());
            });
        }
        cache
            .free_slot(ptr::from_ref(self).cast())
            .map_err(|error| match errno_of(&error) {
                libc::EUSERS => Error::new(
                    ErrorKind::Limit,
                    libc::EUSERS,
                    format!("{THREADS} threads use this domain already"),
                )
                .remedy("spread them over several domains"),
                _ => out_of_resources(error),
            })
    }
}
