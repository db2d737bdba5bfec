//! The thread that reads events, and what it keeps up to date.
//!
//! Unmapping threads wait for it, so neither it nor any holder of its lock allocates, frees or logs.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;

use super::descriptors::{DescriptorSet, Descriptors};
use super::ranges::{Entry, Ranges};
use crate::sys::sync::lock_uncounted;
use crate::sys::uffd::{Event, Uffd};
use crate::watch::queue::{Change, ChangeKind, ChangeQueue};

pub(super) const MOST_DOMAINS: usize = 1024;

/// Whenever a range leaves `ranges`, every domain is told. So a region that is cached lies within them.
pub(super) struct Watching {
    pub(super) ranges: Ranges,
    queues: Vec<Arc<ChangeQueue>>,
    /// The mapping that is being armed, until an event names it.
    pub(super) arming: Option<Range<usize>>,
}

impl Watching {
    pub(super) fn post(&self, range: &Range<usize>, kind: ChangeKind) {
        for queue in &self.queues {
            queue.post(Change {
                range: range.clone(),
                kind,
            });
        }
    }

    /// Whether no event is on its way for what is listed under `range`, but for one descriptor's.
    ///
    /// `munmap` frees an address before it raises its event. A region that was made there meanwhile
    /// would be taken for changed.
    pub(super) fn is_quiet_under(
        &self,
        range: &Range<usize>,
        except: Option<u8>,
        descriptors: &Descriptors,
    ) -> bool {
        let numbers = self
            .ranges
            .overlapping(range)
            .iter()
            .filter_map(|entry| entry.descriptor);
        let set = numbers
            .filter(|&number| Some(number) != except)
            .fold(0, |set, number| set | 1 << number);
        descriptors.each(set).all(Uffd::is_quiet)
    }

    /// Takes out addresses whose mapping has gone, and tells every domain.
    pub(super) fn forget(
        &mut self,
        range: &Range<usize>,
        kind: ChangeKind,
        descriptors: &Descriptors,
    ) {
        self.post(range, kind);
        self.arming
            .take_if(|arming| arming.start < range.end && range.start < arming.end);
        // Each further hole in it could be filled with a mapping that does not merge.
        if let Some(Entry {
            range: whole,
            descriptor: Some(number),
        }) = self.ranges.remove(range)
        {
            self.post(&whole, ChangeKind::Unwatched);
            for rest in [whole.start..range.start, range.end..whole.end] {
                let _ = descriptors.get(number).map(|uffd| uffd.unwatch(&rest));
            }
        }
    }
}

pub(super) struct Reader {
    /// Locked while events are read.
    watching: Mutex<Watching>,
    /// The descriptor whose events are being read. Their callers may have returned already.
    reading: AtomicU32,
    unmaps: AtomicU64,
}

impl Reader {
    pub(super) fn new(ranges: Ranges) -> Self {
        let watching = Watching {
            ranges,
            queues: Vec::with_capacity(MOST_DOMAINS),
            arming: None,
        };
        Self {
            watching: Mutex::new(watching),
            reading: AtomicU32::new(0),
            unmaps: AtomicU64::new(0),
        }
    }

    /// By then, every event that has been read has been posted.
    pub(super) fn lock(&self) -> MutexGuard<'_, Watching> {
        lock_uncounted(&self.watching)
    }

    #[inline]
    pub(super) fn is_reading(&self, set: DescriptorSet) -> bool {
        self.reading.load(SeqCst) & set != 0
    }

    /// How many times watched memory has been unmapped.
    pub(super) fn unmaps(&self) -> u64 {
        self.unmaps.load(Relaxed)
    }

    /// False if there are too many.
    pub(super) fn subscribe(&self, queue: &Arc<ChangeQueue>) -> bool {
        let queues = &mut self.lock().queues;
        (queues.len() < MOST_DOMAINS)
            .then(|| queues.push(Arc::clone(queue)))
            .is_some()
    }

    pub(super) fn unsubscribe(&self, queue: &Arc<ChangeQueue>) {
        // The caller's reference outlives the lock, so nothing is freed under it.
        self.lock()
            .queues
            .retain(|other| !Arc::ptr_eq(other, queue));
    }

    pub(super) fn run(&self, descriptors: &Descriptors) {
        while let Ok(()) | Err(Errno::EINTR) =
            descriptors.wait(|number, uffd| self.read(descriptors, number, uffd))
        {}
        // The application has closed the descriptors, so no region can be trusted again.
        self.lock()
            .forget(&(0..usize::MAX), ChangeKind::Unwatched, descriptors);
    }

    fn read(&self, descriptors: &Descriptors, number: u8, uffd: &Uffd) {
        let mut watching = self.lock();
        self.reading.store(1 << number, SeqCst);
        watching.queues.iter().for_each(|queue| queue.expect(true));
        let _ = uffd.read(|event| match event {
            Event::Discarded(range) => watching.post(&range, ChangeKind::Uffd),
            Event::Unmapped(range) => {
                self.unmaps.fetch_add(1, Relaxed);
                watching.forget(&range, ChangeKind::Uffd, descriptors);
            }
            // An event of its own follows if the source is unmapped.
            Event::Moved { from, to } => {
                watching.post(&from, ChangeKind::Uffd);
                // If the last mapping there has an event on its way, that will clear the list.
                if watching.is_quiet_under(&to, Some(number), descriptors) {
                    watching.forget(&to, ChangeKind::Uffd, descriptors);
                    if watching.ranges.descriptor_at(from.start) == Some(number) && !to.is_empty() {
                        watching.ranges.set(&to, number);
                    }
                } else {
                    watching.post(&to, ChangeKind::Uffd);
                }
            }
        });
        watching.queues.iter().for_each(|queue| queue.expect(false));
        self.reading.store(0, SeqCst);
    }
}
