//! A lane: all that one thread's hits write.

use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use super::Locked;
use super::index::MIN_LEVEL;
use super::ledger::Ledger;
use super::region::RegionId;
use super::slot::Slot;
use crate::sys::platform::{
    AtomicPtr, AtomicU32, AtomicU64, Blank, FIRST_SLOTS, RECENT_HITS, Table, thread_pointer,
};

/// How far a thread walks its ring for a free slot before it tidies the ring under the lock.
const LONGEST_WALK: usize = 64;
/// The first regions, the busy fields here and the first slots lie at different offsets in their
/// pages, since a CPU makes a load wait for an earlier store that has the same offset.
#[repr(C, align(128))]
pub(super) struct Lane {
    /// The regions of the last hits. Where a hit writes here does not depend on its region, so
    /// the next hit need not wait for this one's cache misses.
    recent: [AtomicU32; RECENT_HITS],
    cursor: AtomicPtr<Slot>,
    hits: AtomicU64,
    /// Where in the index the last hit was found.
    pub(super) level: AtomicU32,
}

impl Default for Lane {
    fn default() -> Self {
        Self {
            cursor: AtomicPtr::default(),
            hits: AtomicU64::default(),
            level: AtomicU32::default(),
            recent: std::array::from_fn(|_| AtomicU32::default()),
        }
    }
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Lane {}

impl Lane {
    /// A free slot among the next `steps`.
    #[inline(always)]
    pub(super) fn free_slot(&self, steps: usize) -> Option<&'static Slot> {
        // SAFETY: a lane has slots before it is seated, and slots are never unmapped.
        let mut slot: &'static Slot = unsafe { &*self.cursor.load(Relaxed) };
        if slot.is_free() {
            return Some(slot);
        }
        std::hint::cold_path();
        for _ in 0..steps {
            slot = slot.next();
            if slot.is_free() {
                self.cursor.store(ptr::from_ref(slot).cast_mut(), Relaxed);
                return Some(slot);
            }
        }
        None
    }

    pub(super) fn any_free_slot(&self) -> Option<&'static Slot> {
        self.free_slot(LONGEST_WALK)
    }

    #[inline(always)]
    pub(super) fn count_hit(&self, region: RegionId) {
        let hits = self.hits.load(Relaxed);
        self.recent[hits as usize % RECENT_HITS].store(region, Relaxed);
        self.hits.store(hits + 1, Relaxed);
    }
}

/// A lane and its slots. When its thread exits the next new thread takes it, leases and all.
pub(super) struct LaneRecord {
    lane: Table<Lane>,
    pub(super) slots: Vec<&'static Slot>,
    pub(super) thread: Option<usize>,
    /// How many of its hits eviction has taken into account.
    noted: u64,
}

impl<T> Locked<'_, T> {
    pub(crate) fn has_lane(&self) -> bool {
        self.cache.threads.lane().is_some()
    }

    /// Gives this thread a lane and a free slot in it. `owner` is what its slots lead back to.
    ///
    /// Fails with `EUSERS` when every seat is taken.
    pub(crate) fn free_slot(&mut self, owner: *const ()) -> io::Result<&'static Slot> {
        let cache = self.cache;
        if let Some(slot) = cache.threads.lane().and_then(Lane::any_free_slot) {
            return Ok(slot);
        }
        let thread = thread_pointer();
        let number = self.lane_for(thread)?;
        let record = &mut self.lanes[number];

        let free = record.slots.iter().filter(|slot| slot.is_free()).count();
        if free * 2 <= record.slots.len() {
            let more = cache.cold.pool.take(record.slots.len().max(FIRST_SLOTS))?;
            for slot in &more {
                slot.adopt(owner, cache.fenced);
                slot.remember(0, &cache.cold.nowhere);
            }
            record.slots.extend(more);
        }
        // Free slots go first, so that the next walks are short.
        let (mut ring, held): (Vec<_>, Vec<_>) =
            record.slots.iter().partition(|slot| slot.is_free());
        ring.extend(held);
        let first: &'static Slot = ring[0];
        for (slot, &next) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            slot.next.store(ptr::from_ref(next).cast_mut(), Relaxed);
        }
        let lane = &record.lane[0];
        lane.cursor.store(ptr::from_ref(first).cast_mut(), Relaxed);

        if record.thread.is_none() {
            lane.level.store(MIN_LEVEL, Relaxed);
            cache.threads.sit(lane, cache.fenced)?;
            record.thread = Some(thread);
        }
        Ok(first)
    }

    fn lane_for(&mut self, thread: usize) -> io::Result<usize> {
        let held_by = |thread| self.lanes.iter().position(|record| record.thread == thread);
        if let Some(number) = held_by(Some(thread)).or_else(|| held_by(None)) {
            return Ok(number);
        }
        self.lanes.push(LaneRecord {
            lane: Table::sparse(1)?,
            slots: Vec::new(),
            thread: None,
            noted: 0,
        });
        Ok(self.lanes.len() - 1)
    }

    /// Gives up this thread's lane, as it exits.
    pub(crate) fn leave_lane(&mut self) {
        self.cache.threads.leave();
        let thread = Some(thread_pointer());
        for record in &mut self.lanes {
            record.thread = record.thread.filter(|_| record.thread != thread);
        }
    }

    pub(crate) fn hits(&self) -> u64 {
        let hits = |record: &LaneRecord| record.lane[0].hits.load(Relaxed);
        self.lanes.iter().map(hits).sum()
    }

    pub(crate) fn leases(&self) -> usize {
        let slots = self.lanes.iter().flat_map(|record| &record.slots);
        slots.filter(|slot| !slot.is_free()).count()
    }

    /// Whether another thread could be in the middle of a hit.
    pub(super) fn has_other_threads(&self) -> bool {
        let mut threads = self.lanes.iter().filter_map(|record| record.thread);
        threads.any(|thread| thread != thread_pointer())
    }

    /// Marks the regions of each thread's last hits as recently used.
    pub(super) fn note_recent_hits(&mut self) {
        let Ledger { lanes, entries, .. } = &mut **self;
        for LaneRecord { lane, noted, .. } in lanes {
            let hits = lane[0].hits.load(Relaxed);
            for hit in hits.saturating_sub(RECENT_HITS as u64).max(*noted)..hits {
                let region = lane[0].recent[hit as usize % RECENT_HITS].load(Relaxed);
                entries[region as usize].recent = true;
            }
            *noted = hits;
        }
    }

    pub(super) fn take_slots(&mut self) -> Vec<&'static Slot> {
        self.lanes
            .drain(..)
            .flat_map(|record| record.slots)
            .collect()
    }
}
