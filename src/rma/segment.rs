//! Segments, and how a team reaches one without keeping it alive.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::atomic::Atomic;
use crate::Result;
use crate::callback::call_out;
use crate::space::{Bytes, Refused, Slot};
use crate::sys::sync::{lock, wait};
use crate::sys::thread::NoCancel;

/// Memory that peers may read and write, once it is bound and published. It is also a [`Slot`].
///
/// Dropping it destroys it, as soon as this process's transfers with it have ended.
#[must_use = "the segment is destroyed when this is dropped"]
pub struct Segment {
    weak: Arc<WeakSegment>,
    slot: Slot,
}

impl Segment {
    pub(super) fn new(slot: Slot) -> Self {
        let weak = WeakSegment {
            id: RandomState::new().hash_one(slot.addr()),
            uses: Mutex::new(Uses {
                slot: Some(Arc::new(slot.share())),
                threads: Vec::new(),
                exposures: Vec::new(),
            }),
            use_ended: Condvar::new(),
        };
        Self {
            weak: Arc::new(weak),
            slot,
        }
    }

    pub(super) fn weak(&self) -> &Arc<WeakSegment> {
        &self.weak
    }

    /// Ends its keys, unbinds it, and frees its memory if pinfold allocated that. It is refused
    /// while a transfer of this process uses it.
    ///
    /// Peers' transfers with it then fail with `ESTALE`. On libfabric it waits until those that have
    /// used it have stopped, and after a second hangs up on any that has not answered.
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        Refused::unless(self, Self::check_idle)
    }

    pub(crate) fn check_idle(&self) -> Result<()> {
        // The other handle of the slot is the weak segment's.
        self.slot.check_release(self.is_owned(), 2)
    }
}

impl Deref for Segment {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        &self.slot
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if !self.slot.arena().domain.is_inherited() {
            let _no_cancel = NoCancel::new();
            self.weak.close();
        }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Segment").field(&self.slot).finish()
    }
}

/// A team in which a segment has been published.
pub(super) trait Exposure: Send + Sync {
    /// Once it returns and the keys have ended, no peer touches the segment's memory.
    fn withdraw(&self, segment: u64);

    fn has_ended(&self) -> bool;
}

impl fmt::Debug for dyn Exposure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Exposure")
    }
}

/// Reaches a segment until that is destroyed. Dropping this never frees or deregisters anything.
#[derive(Debug)]
pub(super) struct WeakSegment {
    id: u64,
    uses: Mutex<Uses>,
    use_ended: Condvar,
}

#[derive(Debug)]
struct Uses {
    /// `None` once the segment is destroyed. A clone of the `Arc` does not make the slot busy.
    slot: Option<Arc<Slot>>,
    /// The threads that are in [`WeakSegment::with_slot`], once for each call.
    threads: Vec<ThreadId>,
    exposures: Vec<Arc<dyn Exposure>>,
}

/// One thread's use of a segment, which ends when this is dropped.
struct Use<'a>(&'a WeakSegment, ThreadId);

impl WeakSegment {
    /// Tells the segment from every other of its process.
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn is_alive(&self) -> bool {
        lock(&self.uses).slot.is_some()
    }

    /// False if it is destroyed already.
    pub(super) fn add_exposure(&self, exposure: &Arc<dyn Exposure>) -> bool {
        let Uses {
            slot, exposures, ..
        } = &mut *lock(&self.uses);
        exposures.retain(|known| !known.has_ended() && !Arc::ptr_eq(known, exposure));
        exposures.push(Arc::clone(exposure));
        slot.is_some()
    }

    /// Calls `visit` with no lock held, unless the segment is destroyed.
    pub(super) fn with_slot<R>(&self, visit: impl FnOnce(&Slot) -> R) -> Option<R> {
        let (thread, mut uses) = (thread::current().id(), lock(&self.uses));
        let slot = uses.slot.clone()?;
        uses.threads.push(thread);
        drop(uses);
        // The slot is dropped before the use ends, so that the destroying thread has the last handle.
        let in_use = (slot, Use(self, thread));
        Some(visit(&in_use.0))
    }

    /// Copies `other` to `offset` in the segment, or for a get fills it from there. `None` if the
    /// segment is destroyed.
    ///
    /// # Safety
    /// The bytes of `other` may be read for a put, and written for a get.
    pub(super) unsafe fn copy(
        &self,
        offset: u64,
        other: Bytes,
        is_put: bool,
    ) -> Option<Result<()>> {
        self.with_slot(|slot| {
            let own = current_part(slot, offset, other.len)?;
            let (to, from) = if is_put { (own, other) } else { (other, own) };
            // SAFETY: a live segment may be read and written, and the rest is the caller's promise.
            call_out(|| unsafe { to.copy_from(from) })
        })
    }

    /// Gives the old value of the word at `offset`. `None` if the segment is destroyed.
    pub(super) fn apply(&self, offset: u64, atomic: Atomic) -> Option<Result<u64>> {
        // SAFETY: a live segment may be read and written, and no reference covers it.
        self.with_slot(|slot| unsafe { atomic.apply(current_part(slot, offset, Atomic::LEN)?) })
    }

    /// Refuses new uses, and waits for those of other threads and of peers, since the memory may be
    /// freed next. A use by this thread is one whose callback is destroying the segment.
    fn close(&self) {
        let (this_thread, mut uses) = (thread::current().id(), lock(&self.uses));
        let slot = uses.slot.take();
        while uses.threads.iter().any(|&thread| thread != this_thread) {
            uses = wait(&self.use_ended, uses, Duration::MAX);
        }
        let exposures = std::mem::take(&mut uses.exposures);
        drop(uses);
        for exposure in exposures {
            exposure.withdraw(self.id);
        }
        drop(slot);
    }
}

fn current_part(slot: &Slot, offset: u64, len: usize) -> Result<Bytes> {
    slot.arena().check_current()?;
    slot.bytes()
        .part(offset.try_into().unwrap_or(usize::MAX), len)
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        let mut uses = lock(&self.0.uses);
        if let Some(at) = uses.threads.iter().position(|&thread| thread == self.1) {
            uses.threads.swap_remove(at);
        }
        if uses.slot.is_none() {
            self.0.use_ended.notify_all();
        }
    }
}
