//! The life of a region, under the cache's lock: filling, live, retired, doomed, vacant.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Deref, DerefMut, Range};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, ptr};

use super::Cache;
use super::clock::Queue;
use super::hit::Wanted;
use super::index::Tables;
use super::lane::LaneRecord;
use super::region::{Gate, Region, RegionId};
use super::slot::Slot;
use crate::Keys;
use crate::sys::platform::{AtomicU32, MutexGuard, REGIONS_PER_CHUNK, Table, thread_pointer};

/// An amount of cache: what is in use, or a limit on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) regions: u64,
    pub(crate) bytes: u64,
    /// Bytes, once for each NIC that counts them against `RLIMIT_MEMLOCK`.
    pub(crate) charged: u64,
}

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

/// A region to be made.
pub(crate) struct Shape {
    pub(crate) range: Range<usize>,
    pub(crate) rights: u32,
    /// It is meant for later leases too.
    pub(crate) shared: bool,
    /// Its range is one of addresses, and so goes in the index.
    pub(crate) addressed: bool,
    /// Its first NIC counts it against `RLIMIT_MEMLOCK`.
    pub(crate) charged: bool,
}

/// How a filled region is to be hit.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub(crate) nic: u32,
    pub(crate) keys: Keys,
    /// Each hit must probe.
    pub(crate) probed: bool,
    /// It is pre-registered: only a change, or its owner, retires it.
    pub(crate) promised: bool,
}

/// A region that nobody holds any more. Destroy it outside the lock, then `recycle` its number.
pub(crate) struct Doomed<T> {
    pub(crate) id: RegionId,
    pub(crate) range: Range<usize>,
    pub(crate) payload: Box<T>,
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
    chunks: Vec<Table<Region>>,
    pub(super) entries: Vec<Entry>,
    vacant: Vec<RegionId>,
    pub(super) tables: Tables,
    pub(super) lanes: Vec<LaneRecord>,
    pub(super) queue: Queue,
    /// Retired, and pinned until a scan has found their holders.
    pub(super) unscanned: Vec<RegionId>,
    /// What has changed under the regions that are still held.
    pub(super) changes: BTreeMap<RegionId, Vec<Range<usize>>>,
    doomed: Vec<Doomed<T>>,
    pub(super) usage: Usage,
    pub(super) limits: Usage,
    pub(super) evictions: u64,
    pub(super) invalidations: u64,
    waiters: usize,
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

/// The cache, locked.
pub(crate) struct Locked<'a, T> {
    pub(super) cache: &'a Cache<T>,
    // Dropped ahead of the guard.
    _locker: Locker<'a, T>,
    ledger: MutexGuard<'a, Ledger<T>>,
}

struct Locker<'a, T>(&'a Cache<T>);

impl<T> Drop for Locker<'_, T> {
    fn drop(&mut self) {
        self.0.cold.locker.store(0, Relaxed);
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = Ledger<T>;

    fn deref(&self) -> &Ledger<T> {
        &self.ledger
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut Ledger<T> {
        &mut self.ledger
    }
}

impl<'a, T> Locked<'a, T> {
    pub(super) fn new(cache: &'a Cache<T>, ledger: MutexGuard<'a, Ledger<T>>) -> Self {
        cache.cold.locker.store(thread_pointer(), Relaxed);
        Self {
            cache,
            _locker: Locker(cache),
            ledger,
        }
    }

    /// Unlocks until a region is filled or recycled, or the time is up.
    pub(crate) fn wait(mut self, longest: Duration) -> Self {
        self.waiters += 1;
        let Self {
            cache,
            _locker,
            ledger,
        } = self;
        drop(_locker);
        let woken = cache.cold.progress.wait_timeout(ledger, longest);
        let mut locked = Self::new(cache, woken.unwrap_or_else(PoisonError::into_inner).0);
        locked.waiters -= 1;
        locked
    }

    pub(super) fn wake_waiters(&self) {
        if self.waiters > 0 {
            self.cache.cold.progress.notify_all();
        }
    }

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

    /// Makes this thread's free `slot` a lease on `bytes` of a live region.
    pub(crate) fn hold(&mut self, id: RegionId, slot: &'static Slot, bytes: &Range<usize>) {
        slot.mark(self.region(id));
        slot.remember(bytes.start, self.region(id));
        slot.len.store(bytes.len(), Relaxed);
    }

    /// Makes a region, held by this thread's free `slot`, that nothing hits before `open`.
    ///
    /// # Safety
    /// `status` must last as long as the cache.
    pub(crate) unsafe fn insert(
        &mut self,
        shape: &Shape,
        payload: Box<T>,
        status: &AtomicU32,
        slot: &'static Slot,
        bytes: &Range<usize>,
    ) -> io::Result<RegionId> {
        let index = &self.cache.index;
        index.reserve(&mut self.tables)?;
        let id = self.occupy(Entry {
            earlier: 0,
            later: 0,
            holders: 0,
            phase: if shape.shared {
                Phase::Filling
            } else {
                Phase::Retired
            },
            charges: 0,
            addressed: shape.addressed,
            promised: false,
            sought: false,
            recent: false,
            parked: Gate::CLOSED,
        })?;
        let region = self.region(id);
        region.reset(id, &shape.range, shape.rights);
        // SAFETY: the caller's promise.
        unsafe { region.set_status(status) };
        region.payload.store(Box::into_raw(payload).cast(), Relaxed);
        if shape.addressed {
            index.insert(&mut self.tables, region);
        }
        self.usage.regions += 1;
        self.usage.bytes += shape.range.len() as u64;
        if shape.charged {
            self.charge(id);
        }
        self.hold(id, slot, bytes);
        self.bill(slot, id);
        Ok(id)
    }

    fn occupy(&mut self, entry: Entry) -> io::Result<RegionId> {
        if let Some(id) = self.vacant.pop() {
            *self.entry(id) = entry;
            return Ok(id);
        }
        if self.entries.len() == self.chunks.len() * REGIONS_PER_CHUNK {
            // A small cache should not pay for a huge page.
            let make = if self.chunks.is_empty() {
                Table::sparse
            } else {
                Table::dense
            };
            self.chunks.push(make(REGIONS_PER_CHUNK)?);
        }
        self.entries.push(entry);
        Ok(self.id_bound() - 1)
    }

    /// Counts a region against `RLIMIT_MEMLOCK` once more.
    pub(crate) fn charge(&mut self, id: RegionId) {
        if let Some(charges) = self.entry(id).charges.checked_add(1) {
            self.entry(id).charges = charges;
            self.usage.charged += self.range(id).len() as u64;
        }
    }

    /// Lets new leases get the region that `slot` was filling, unless it was retired meanwhile.
    pub(crate) fn open(&mut self, id: RegionId, slot: &'static Slot, opening: Opening) -> bool {
        if self.phase(id) != Phase::Filling {
            return false;
        }
        self.entry(id).phase = Phase::Live;
        if self.entry(id).addressed {
            let region = self.region(id);
            region.set_keys(opening.keys);
            region.set_gate(Gate::open(opening.nic, opening.probed));
            self.cache.index.add_hints(region);
        }
        if opening.promised {
            self.entry(id).promised = true;
            self.cache.promised.fetch_add(1, Relaxed);
        } else if !self.is_over(Usage::default()) {
            // Over a limit the debt stays, so that the release evicts.
            self.forgive(slot);
        }
        self.wake_waiters();
        true
    }

    pub(super) fn doom(&mut self, id: RegionId) {
        let (region, index) = (self.region(id), &self.cache.index);
        if self.entry(id).addressed {
            index.remove(&mut self.tables, region);
        }
        if self.phase(id) == Phase::Filling {
            self.wake_waiters();
        }
        self.entry(id).phase = Phase::Vacant;
        self.changes.remove(&id);
        self.usage = self.usage.minus(self.weight(id));
        let payload = region.payload.load(Relaxed);
        region.payload.store(ptr::null_mut(), Relaxed);
        self.doomed.push(Doomed {
            id,
            range: region.range(),
            // SAFETY: `insert` made the pointer from a box, and it has just been taken out.
            payload: unsafe { Box::from_raw(payload.cast()) },
        });
    }

    /// Whether [`Self::collect`] has anything to do.
    pub(crate) fn has_garbage(&self) -> bool {
        !self.unscanned.is_empty() || !self.doomed.is_empty()
    }

    /// Takes the regions that are ready to be destroyed.
    pub(crate) fn collect(&mut self) -> Vec<Doomed<T>> {
        self.scan_retired();
        mem::take(&mut self.doomed)
    }

    pub(crate) fn recycle(&mut self, ids: impl Iterator<Item = RegionId>) {
        self.vacant.extend(ids);
        self.wake_waiters();
    }
}
