//! The books that the cache keeps of its regions, under its lock.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::Queue;
use super::hit::Wanted;
use super::index::Tables;
use super::lane::LaneRecord;
use super::region::{Gate, Region, RegionId};
use super::{Doomed, Locked, Usage};
use crate::sys::platform::{REGIONS_PER_CHUNK, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Being registered. Others who want it wait.
    Filling,
    /// New leases can get it.
    Live,
    /// It lasts only as long as its holders.
    Retired,
    /// Doomed, or waiting for reuse.
    Vacant,
}

pub(super) struct Entry {
    pub(super) earlier: RegionId,
    pub(super) later: RegionId,
    /// Slots with a debt to it, and pins. A live region with none is in the eviction queue.
    pub(super) holders: u32,
    pub(super) phase: Phase,
    /// How many NICs count it against `RLIMIT_MEMLOCK`.
    pub(super) charges: u8,
    pub(super) addressed: bool,
    pub(super) promised: bool,
    /// The scan under way is looking for its holders.
    pub(super) sought: bool,
    /// It was hit since its last turn in the eviction queue.
    pub(super) recent: bool,
    /// Its gate, while eviction has closed it to look for holders.
    pub(super) parked: Gate,
}

pub(crate) struct Ledger<T> {
    pub(super) chunks: Vec<Table<Region>>,
    pub(super) entries: Vec<Entry>,
    pub(super) vacant: Vec<RegionId>,
    pub(super) tables: Tables,
    pub(super) lanes: Vec<LaneRecord>,
    pub(super) queue: Queue,
    /// Retired, and pinned until a scan has found their holders.
    pub(super) unscanned: Vec<RegionId>,
    /// What has changed under the regions that are still held.
    pub(super) changes: BTreeMap<RegionId, Vec<Range<usize>>>,
    pub(super) doomed: Vec<Doomed<T>>,
    pub(super) usage: Usage,
    pub(super) limits: Usage,
    pub(super) evictions: u64,
    pub(super) invalidations: u64,
    pub(super) waiters: usize,
}

impl<T> Ledger<T> {
    pub(super) fn new(limits: Usage, tables: Tables) -> Self {
        Self {
            chunks: Vec::new(),
            entries: Vec::new(),
            vacant: Vec::new(),
            tables,
            lanes: Vec::new(),
            queue: Queue::new(),
            unscanned: Vec::new(),
            changes: BTreeMap::new(),
            doomed: Vec::new(),
            usage: Usage::default(),
            limits,
            evictions: 0,
            invalidations: 0,
            waiters: 0,
        }
    }
}

impl<'a, T> Locked<'a, T> {
    pub(super) fn region(&self, id: RegionId) -> &'a Region {
        let region = &self.chunks[id as usize / REGIONS_PER_CHUNK][id as usize % REGIONS_PER_CHUNK];
        // SAFETY: chunks neither move nor go before the cache does.
        unsafe { &*ptr::from_ref(region) }
    }

    pub(super) fn entry(&mut self, id: RegionId) -> &mut Entry {
        &mut self.entries[id as usize]
    }

    pub(crate) fn phase(&self, id: RegionId) -> Phase {
        self.entries[id as usize].phase
    }

    pub(crate) fn is_promised(&self, id: RegionId) -> bool {
        self.entries[id as usize].promised
    }

    pub(crate) fn range(&self, id: RegionId) -> Range<usize> {
        self.region(id).range()
    }

    pub(crate) fn rights(&self, id: RegionId) -> u32 {
        self.region(id).rights()
    }

    pub(crate) fn payload(&self, id: RegionId) -> Option<&T> {
        // SAFETY: the pointer is null or owns a `T`, and changes only through `&mut self`.
        unsafe { self.region(id).payload.load(Relaxed).cast::<T>().as_ref() }
    }

    /// Every region's number is below this.
    pub(crate) fn id_bound(&self) -> RegionId {
        self.entries.len() as RegionId
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn limits(&self) -> Usage {
        self.limits
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.evictions
    }

    pub(crate) fn invalidations(&self) -> u64 {
        self.invalidations
    }

    /// How many regions are doomed, and not yet recycled.
    pub(crate) fn dying(&self) -> u64 {
        (self.entries.len() - self.vacant.len()) as u64 - self.usage.regions
    }

    /// The live or filling region that covers what is wanted and has the best `score`.
    pub(crate) fn find(
        &self,
        wanted: Wanted,
        score: impl Fn(RegionId, &T) -> Option<u32>,
    ) -> Option<RegionId> {
        let mut best = None;
        for level in self.cache.index.levels_for(wanted.len) {
            let _ = self.cache.index.near::<()>(wanted.addr, level, |region| {
                let id = region.id();
                if region.covers(wanted.addr, wanted.len, wanted.rights)
                    && self.phase(id) != Phase::Retired
                {
                    let score = self.payload(id).and_then(|payload| score(id, payload));
                    best = best.max(score.map(|score| (score, id)));
                }
                ControlFlow::Continue(())
            });
        }
        best.map(|(_, id)| id)
    }
}
