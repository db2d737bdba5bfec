//! Eviction, in second-chance order: a region that was hit since its last turn goes to the back.

use super::ledger::Phase;
use super::region::{Gate, RegionId};
use super::{Locked, Usage};

const NONE: RegionId = RegionId::MAX;
/// When evicting needs a heavy fence, this many regions at most share it.
const LARGEST_BATCH: usize = 32;

/// The live regions that are not known to be held, linked through their entries.
pub(super) struct Queue {
    oldest: RegionId,
    newest: RegionId,
    len: usize,
}

impl Queue {
    pub(super) fn new() -> Self {
        Self {
            oldest: NONE,
            newest: NONE,
            len: 0,
        }
    }
}

impl<T> Locked<'_, T> {
    pub(super) fn enqueue(&mut self, id: RegionId) {
        let place = match self.can_fit(self.weight(id)) {
            true => (self.queue.newest, NONE),
            // Evicting others ahead of it would not help.
            false => (NONE, self.queue.oldest),
        };
        self.join(place.0, id);
        self.join(id, place.1);
        self.queue.len += 1;
    }

    pub(super) fn dequeue(&mut self, id: RegionId) {
        let (earlier, later) = (self.entry(id).earlier, self.entry(id).later);
        self.join(earlier, later);
        self.queue.len -= 1;
    }

    fn join(&mut self, earlier: RegionId, later: RegionId) {
        match earlier {
            NONE => self.queue.oldest = later,
            _ => self.entry(earlier).later = later,
        }
        match later {
            NONE => self.queue.newest = earlier,
            _ => self.entry(later).earlier = earlier,
        }
    }

    pub(super) fn weight(&self, id: RegionId) -> Usage {
        let bytes = self.range(id).len() as u64;
        Usage {
            regions: 1,
            bytes,
            charged: bytes * u64::from(self.entries[id as usize].charges),
        }
    }

    fn can_fit(&self, usage: Usage) -> bool {
        !usage.exceeds(self.limits)
    }

    pub(super) fn is_over(&self, incoming: Usage) -> bool {
        self.usage.plus(incoming).exceeds(self.limits)
    }

    /// Evicts idle regions until `incoming` fits under the limits, or none is left.
    pub(crate) fn make_room(&mut self, incoming: Usage) {
        // What cannot fit anyway is no reason to empty the cache: it goes at its release.
        if self.is_over(incoming) && self.can_fit(incoming) {
            self.shrink_to(self.limits.minus(incoming));
        }
    }

    /// Evicts `amount` of idle regions, or all of them. Says whether anything was freed.
    pub(crate) fn evict(&mut self, amount: Usage) -> bool {
        let before = self.usage;
        self.shrink_to(before.minus(amount));
        self.usage != before
    }

    /// Gets back under the limits after a release.
    pub(crate) fn trim(&mut self) {
        self.make_room(Usage::default());
    }

    fn shrink_to(&mut self, goal: Usage) {
        self.scan_retired();
        while self.usage.exceeds(goal) && self.queue.len > 0 {
            let mut victims = std::mem::take(&mut self.unscanned);
            self.choose_victims(self.usage.minus(goal), &mut victims);
            self.evict_unless_held(&victims);
            victims.clear();
            self.unscanned = victims;
        }
    }

    fn choose_victims(&mut self, mut excess: Usage, victims: &mut Vec<RegionId>) {
        let shared = self.has_other_threads();
        let batch = if shared {
            LARGEST_BATCH.min(self.queue.len / 32)
        } else {
            0
        };
        self.note_recent_hits();
        while self.queue.len > 0 && (excess != Usage::default() || victims.len() < batch) {
            let id = self.queue.oldest;
            if std::mem::take(&mut self.entry(id).recent) {
                self.dequeue(id);
                self.enqueue(id);
            } else {
                self.pin(id);
                excess = excess.minus(self.weight(id));
                victims.push(id);
            }
        }
    }

    fn evict_unless_held(&mut self, victims: &[RegionId]) {
        for &id in victims {
            let region = self.region(id);
            self.entry(id).parked = region.gate();
            region.set_gate(Gate::CLOSED);
        }
        self.bill_holders(victims);
        for &id in victims {
            if self.entry(id).holders == 1 {
                self.entry(id).phase = Phase::Retired;
                self.evictions += 1;
            } else {
                // It stays out of the queue until its holders let go.
                self.region(id).set_gate(self.entry(id).parked);
            }
            self.unpin(id);
        }
    }
}
