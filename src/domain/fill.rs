//! The miss path: reuse a region that needs work, or make one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::dmabuf::Buffer;
use super::inner::{Locked, RECHECK, in_callback};
use super::lease::Hold;
use super::record::{Backing, Grant, Guard, Record};
use super::{Inner, Lease};
use crate::cache::{Opening, Phase, RegionId, Shape, Usage, Wanted};
use crate::hmem::{Kind, cacheable};
use crate::sys::process::whole_pages;
use crate::watch::Watcher;
use crate::{Access, Error, ErrorKind, Keys, Result};

/// After this many registrations that a change overtook, the next is not watched or cached.
const WATCHED_ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Cache,
    Exact,
    Preregister,
}

/// A request, and how far the attempts to serve it have come.
pub(super) struct Ask {
    pub(super) wanted: Wanted,
    pub(super) purpose: Purpose,
    pub(super) buffer: Option<Arc<Buffer>>,
    hint: Option<Kind>,
    attempts: u32,
    /// It has been found to be, so this process's mappings can explain a failure.
    pub(super) is_host_memory: bool,
}

impl Ask {
    pub(super) fn new(mut wanted: Wanted, purpose: Purpose) -> Self {
        wanted.rights = Access::from_bits_retain(wanted.rights)
            .with_implied()
            .bits();
        Self {
            wanted,
            purpose,
            buffer: None,
            hint: None,
            attempts: 0,
            is_host_memory: false,
        }
    }

    pub(super) fn hinted(self, hint: Option<Kind>) -> Self {
        Self { hint, ..self }
    }

    pub(super) fn bytes(&self) -> Range<usize> {
        self.wanted.addr..self.wanted.addr + self.wanted.len
    }

    /// Whether even attempts that relied on no watch have been overtaken by changes.
    pub(super) fn is_hopeless(&self) -> bool {
        self.attempts > 2 * WATCHED_ATTEMPTS
    }

    pub(super) fn writes(&self) -> bool {
        self.wanted.rights & Access::LOCAL_WRITE.bits() != 0
    }
}

/// A region that is yet to be made.
pub(super) struct Plan {
    shape: Shape,
    record: Box<Record>,
    longest: usize,
}

/// A region that is being made. Dropping it destroys the region.
pub(super) struct Filling<'a> {
    inner: &'a Inner,
    lease: Option<Lease>,
    shared: bool,
    /// Pinned regions whose pages it takes in.
    neighbours: Vec<RegionId>,
}

impl Filling<'_> {
    pub(super) fn hold(&self) -> Hold<'_> {
        let hold = self.lease.as_ref().and_then(Lease::hold);
        hold.expect("a region is held while it is filled")
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        if !self.neighbours.is_empty() {
            self.inner
                .change(|cache| self.neighbours.iter().for_each(|&id| cache.unpin(id)));
        }
    }
}

impl Inner {
    pub(super) fn miss(&self, mut ask: Ask) -> Result<Lease> {
        let served = self
            .check_arguments(&ask)
            .and_then(|()| match ask.wanted.len {
                0 => Ok(Lease::empty()),
                _ => self.serve(&mut ask),
            });
        served.map_err(|error| self.explain(error, &ask, "acquire"))
    }

    fn serve(&self, ask: &mut Ask) -> Result<Lease> {
        self.sweep_some_devices();
        let mut may_reuse = ask.purpose == Purpose::Cache;
        loop {
            let plan = self.plan(ask)?;
            let mut cache = self.lock();
            let found = loop {
                let found = may_reuse.then(|| self.find(&cache, ask)).flatten();
                if found.is_none_or(|id| cache.phase(id) == Phase::Live) {
                    break found;
                }
                cache = cache.wait(RECHECK);
                self.watcher.catch_up();
                self.apply_changes(&mut cache);
            };
            let served = match found {
                Some(id) => self.reuse(cache, id, ask).unwrap_or_else(|_| {
                    // A region of just the bytes asked for may succeed where this one did not.
                    may_reuse = false;
                    None
                }),
                None => self.make(cache, plan, ask)?,
            };
            if let Some(lease) = served {
                return Ok(lease);
            }
        }
    }

    /// Finds out what the memory is, and starts to watch it.
    pub(super) fn plan(&self, ask: &mut Ask) -> Result<Plan> {
        let Wanted {
            nic,
            addr,
            len,
            rights,
        } = ask.wanted;
        let (bytes, longest) = (ask.bytes(), self.nics.get(nic)?.max_len);
        super::explain::check_length(len, longest)?;
        let pages = whole_pages(&bytes);
        let watched = ask.attempts < WATCHED_ATTEMPTS;
        let (span, guard, backing) = if let Some(buffer) = &ask.buffer {
            (
                pages.start..pages.end.min(buffer.len),
                Guard::DmaBuf,
                Some(Backing::DmaBuf(buffer.clone())),
            )
        } else if let Some(device) = cacheable::resolve(addr, len, ask.hint)? {
            device.prepare()?;
            (
                device.span(),
                Guard::Device,
                Some(Backing::Device(Arc::new(device))),
            )
        } else {
            let guard = match &self.watcher {
                Watcher::Module(_) if watched => Guard::Module,
                Watcher::Uffd(uffd) if watched && uffd.arm(&pages) => Guard::Uffd,
                Watcher::Manual => Guard::Caller,
                _ => Guard::Blind,
            };
            ask.is_host_memory = true;
            (pages, guard, None)
        };
        let shape = Shape {
            range: if ask.purpose == Purpose::Exact || span.len() > longest {
                bytes
            } else {
                span
            },
            rights,
            shared: match ask.purpose {
                Purpose::Cache => watched && guard != Guard::Blind,
                Purpose::Exact => false,
                Purpose::Preregister => true,
            },
            addressed: guard != Guard::DmaBuf,
            charged: backing.is_none(),
        };
        Ok(Plan {
            shape,
            record: Record::new(guard, backing),
            longest,
        })
    }

    /// The region that is nearest to serving a request.
    fn find(&self, cache: &Locked<'_>, ask: &Ask) -> Option<RegionId> {
        let nic = ask.wanted.nic;
        let longest = self.nics.get(nic).ok()?.max_len;
        let score = |id, record: &Record| match cache.phase(id) {
            Phase::Live if record.grant(nic).is_some() => Some(2),
            Phase::Live => (cache.range(id).len() <= longest).then_some(1),
            Phase::Filling => (!in_callback()).then_some(0),
            Phase::Retired | Phase::Vacant => None,
        };
        match &ask.buffer {
            Some(buffer) => self.dmabufs.find(cache, buffer, ask.wanted, score),
            None => cache.find(ask.wanted, score),
        }
    }

    /// Leases a live region that was in doubt or lacks this NIC. None if it is no longer true.
    fn reuse(&self, mut cache: Locked<'_>, id: RegionId, ask: &Ask) -> Result<Option<Lease>> {
        let nic = ask.wanted.nic;
        let slot = self
            .free_slot(&mut cache)
            .inspect(|slot| cache.hold(id, slot, &ask.bytes()));
        let lease = slot.map(|slot| Lease::shared(nic, (Keys::default(), slot)));
        self.unlock(cache);
        let lease = lease?;
        let hold = lease.hold().expect("the slot was just marked");
        let mut registered = false;
        let grant = match hold.payload().grant(nic) {
            Some(&grant) => self.is_still_live(hold, &hold.leased()).then_some(grant),
            None => self.grant_whole(hold, nic, &mut registered)?,
        };
        let Some(grant) = grant else {
            return Ok(None);
        };
        match registered {
            true => drop(self.counters.misses.fetch_add(1, Relaxed)),
            false => self.cache.count_hit(id),
        }
        Ok(Some(lease.with_keys(grant.registration.keys)))
    }

    /// One attempt at a new region. None if there should be another.
    fn make(&self, cache: Locked<'_>, plan: Plan, ask: &mut Ask) -> Result<Option<Lease>> {
        let Some(filling) = self.begin(cache, plan, ask)? else {
            return Ok(None);
        };
        let hold = filling.hold();
        match self.register(hold, ask.wanted.nic, &hold.range()) {
            Ok(grant) => self.set_first_grant(hold, grant),
            Err(error)
                if hold.payload().guard == Guard::Module && error.kind() == ErrorKind::Stale
                    || !filling.neighbours.is_empty() =>
            {
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
        let shared = filling.shared;
        let lease = self.finish(filling, ask.purpose);
        if lease.is_some() {
            self.counters.misses.fetch_add(1, Relaxed);
            if !shared {
                self.counters.uncached.fetch_add(1, Relaxed);
            }
        }
        Ok(lease)
    }

    /// Makes a region that has no keys yet, and unlocks. None if there should be another attempt.
    pub(super) fn begin(
        &self,
        mut cache: Locked<'_>,
        plan: Plan,
        ask: &mut Ask,
    ) -> Result<Option<Filling<'_>>> {
        let mut filling = Filling {
            inner: self,
            lease: None,
            shared: plan.shape.shared,
            neighbours: Vec::new(),
        };
        let inserted = self.insert(&mut cache, plan, ask, &mut filling);
        self.unlock(cache);
        inserted?;
        ask.attempts += 1;
        match self.pin(filling.hold(), ask) {
            Ok(true) => Ok(Some(filling)),
            _ if !filling.neighbours.is_empty() => Ok(None),
            Ok(false) => {
                ask.attempts = WATCHED_ATTEMPTS;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn insert(
        &self,
        cache: &mut Locked<'_>,
        plan: Plan,
        ask: &Ask,
        filling: &mut Filling<'_>,
    ) -> Result<()> {
        let Plan {
            mut shape,
            record,
            longest,
        } = plan;
        let slot = self.free_slot(cache)?;
        let backing = record.backing().cloned();
        if ask.purpose == Purpose::Cache && ask.attempts == 0 && shape.shared && backing.is_none() {
            let can_join = |id, other: &Record| {
                other.guard == record.guard
                    && !other.has_several_nics()
                    && !self.has_status(id, other)
            };
            filling.neighbours = cache.merge(&mut shape.range, shape.rights, longest, can_join);
        }
        let bytes = shape.range.len() as u64;
        cache.make_room(Usage {
            regions: 1,
            bytes,
            charged: if shape.charged { bytes } else { 0 },
        });
        // SAFETY: the inbox is dropped after the cache.
        let id = unsafe { cache.insert(&shape, record, self.inbox.doubt(), slot, &ask.bytes()) }
            .map_err(|error| {
                Error::system(error, "the cache cannot grow").remedy("lower PINFOLD_MAX_REGIONS")
            })?;
        filling.lease = Some(Lease::private(slot));
        match backing {
            Some(Backing::Device(device)) if shape.shared => {
                self.devices.remember(id, device, &self.inbox)
            }
            Some(Backing::DmaBuf(buffer)) => self.dmabufs.remember(id, &shape.range, buffer),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn set_first_grant(&self, hold: Hold<'_>, grant: Grant) {
        let _ = hold.payload().first.set(grant);
        self.counters.regions.fetch_add(1, Relaxed);
        self.counters
            .pinned_bytes
            .fetch_add(hold.range().len() as u64, Relaxed);
    }

    /// Opens a registered region to others. None if a change has overtaken it.
    pub(super) fn finish(&self, mut filling: Filling<'_>, purpose: Purpose) -> Option<Lease> {
        let hold = filling.hold();
        let (id, record) = (hold.id(), hold.payload());
        let Grant {
            nic, registration, ..
        } = *record.first.get()?;
        let keys = registration.keys;
        if !filling.shared {
            return filling.lease.take().map(|lease| lease.with_keys(keys));
        }
        if !self.is_true(hold, &hold.range()) {
            return None;
        }
        let promised = purpose == Purpose::Preregister;
        let opening = Opening {
            nic,
            keys,
            promised,
            probed: !promised && self.needs_probe(record.guard),
        };
        let opened = self.change(|cache| {
            // Nobody asked for rights on whatever has replaced a neighbour's pages.
            let stayed_true = |&id: &RegionId| {
                cache.phase(id) == Phase::Live
                    && cache
                        .payload(id)
                        .is_some_and(|other| !self.has_status(id, other))
            };
            let opened =
                filling.neighbours.iter().all(stayed_true) && cache.open(id, hold.slot(), opening);
            if opened && record.backing().is_none() {
                cache.absorb(id, |other| {
                    other.grant(nic).is_some() && !other.has_several_nics()
                });
            }
            opened
        });
        filling
            .lease
            .take_if(|_| opened)
            .map(|lease| lease.into_shared(nic).with_keys(keys))
    }
}
