//! Making a region: choose its validator, insert it, arm it, register it, and publish it if it is
//! still valid.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::explain::{check_length, fault_in, stale};
use super::huge_pages::{self, Refusal};
use super::lease::Lease;
use super::mr::{KeyGuard, Mr};
use super::nics::NicEntry;
use super::record::{Locked, Record, RegionRef, watched};
use super::register::register;
use super::request::{Miss, Purpose, writes};
use super::shortage::with_room;
use super::state::Store;
use super::threads::free_hazard;
use super::validate::is_quiet;
use crate::cache::{Neighbours, NewRegion, Owner, Publication, Query, RELAXED};
use crate::hmem::cacheable;
use crate::sys::heap::try_box;
use crate::sys::page::whole_pages;
use crate::watch::{Armed, Check, Memory, Validator, Verdict};
use crate::{Access, Error, ErrorKind, Result};

const _: () = assert!(RELAXED == Access::RELAXED_ORDERING.bits());

/// A region that is yet to be made.
pub(super) struct Plan {
    region: NewRegion,
    record: Box<Record>,
    longest: usize,
}

impl Plan {
    /// Finds out what the memory is, and starts to watch its mappings.
    pub(super) fn new(store: &Store, nic: &NicEntry, miss: &mut Miss) -> Result<Self> {
        let Query {
            addr, len, rights, ..
        } = miss.query;
        let (bytes, longest) = (miss.bytes(), nic.max_len());
        check_length(len, longest)?;
        let pages = whole_pages(&bytes);
        let (span, validator) = if let Some(dmabuf) = &miss.dmabuf {
            Error::unless_headroom()?;
            (
                pages.start..pages.end.min(dmabuf.len()),
                Validator::DmaBuf(Arc::clone(dmabuf)),
            )
        } else if let Some(device) = cacheable::resolve(addr, len, miss.hint)? {
            Error::unless_headroom()?;
            device.prepare()?;
            (device.span(), Validator::Device(Arc::new(device)))
        } else {
            miss.is_host_memory = true;
            let hits = || store.cache().lock().hits();
            let validator = match miss.purpose {
                _ if !miss.is_watched() => Validator::Promised,
                Purpose::Distrust => Validator::Promised,
                _ if miss.is_piece => store.validators().choose(&pages, None),
                _ => store.validators().choose(&pages, Some(&hits)),
            };
            let is_unwatched =
                !validator.is_cacheable() && miss.purpose == Purpose::Cache && miss.is_watched();
            match is_unwatched
                .then(|| cacheable::pinned_by_driver(addr, len))
                .flatten()
            {
                Some(pinned) => (pinned.span(), Validator::Device(Arc::new(pinned))),
                None => (pages, validator),
            }
        };
        let mut region = NewRegion {
            range: if miss.is_exact() || span.len() > longest {
                bytes
            } else {
                span
            },
            rights,
            cacheable: match miss.purpose {
                Purpose::Cache | Purpose::Distrust => miss.is_watched() && validator.is_cacheable(),
                Purpose::Exact => false,
                Purpose::Preregister => true,
            },
            addressed: validator.is_addressed(),
            charged: matches!(
                store.validators().memory(&validator),
                Memory::Host | Memory::Pinned(_)
            ),
        };
        let mut key_guard = match miss.purpose {
            Purpose::Cache | Purpose::Distrust => KeyGuard::Never,
            Purpose::Preregister => KeyGuard::IfPublished,
            Purpose::Exact => KeyGuard::Always,
        };
        // A window saves nothing on memory that is not cached, and mlx5 binds none to a dma-buf.
        if let Some(window) = miss.window
            && !(region.cacheable && validator.is_host_memory())
        {
            (region.range, region.rights) = (miss.bytes(), window.access.bits());
            (region.cacheable, key_guard) = (false, KeyGuard::Always);
        }
        if region.cacheable {
            store.refresh_limits(region.range.len() as u64);
        }
        let record =
            try_box(Record::new(validator, key_guard)).map_err(|_| Error::out_of_memory())?;
        Ok(Self {
            region,
            record,
            longest,
        })
    }

    /// The most that its NIC can register at once.
    pub(super) fn longest(&self) -> usize {
        self.longest
    }
}

/// A region that is being made. Dropping it destroys the region.
pub(super) struct Filling<'a> {
    store: &'a Store,
    lease: Option<Lease>,
    cacheable: bool,
    /// It has taken in pages or rights of other regions.
    is_merged: bool,
    /// Those regions, until they have been found unchanged.
    neighbours: Neighbours,
    /// It has no region to absorb: it overlapped none, or they may be wanted for their exact bounds.
    alone: bool,
}

/// One attempt at a new region. None if there should be another.
pub(super) fn make(
    store: &Store,
    nic: &NicEntry,
    cache: Locked<'_>,
    plan: Plan,
    miss: &mut Miss,
) -> Result<Option<Lease>> {
    let Some(filling) = Filling::begin(store, cache, plan, miss)? else {
        return Ok(None);
    };
    // The region's own validator sees any change from here on.
    if (miss.witness.as_ref()).is_some_and(|witness| !witness.is_unchanged(store)) {
        return Err(stale(&miss.bytes()));
    }
    let region = filling.region();
    if let Err(error) = filling.register_first(nic) {
        let is_pinned = matches!(
            store.validators().memory(&region.payload().validator),
            Memory::Pinned(_)
        );
        let was_overtaken = is_pinned && error.kind() == ErrorKind::Stale;
        return if was_overtaken || filling.is_merged {
            Ok(None)
        } else {
            Err(error)
        };
    }
    let cacheable = filling.cacheable;
    Ok(filling.finish(miss.purpose).inspect(|_| {
        store.counters().misses.fetch_add(1, Relaxed);
        if !cacheable {
            store.counters().uncached.fetch_add(1, Relaxed);
        }
    }))
}

impl<'a> Filling<'a> {
    /// Makes a region that has no keys yet, and unlocks. None if there should be another attempt.
    pub(super) fn begin(
        store: &'a Store,
        mut cache: Locked<'_>,
        plan: Plan,
        miss: &mut Miss,
    ) -> Result<Option<Self>> {
        let cacheable = plan.region.cacheable;
        let mut filling = Self {
            store,
            lease: None,
            cacheable,
            is_merged: false,
            neighbours: Neighbours::default(),
            alone: false,
        };
        let inserted = filling.insert(&mut cache, plan, miss);
        let lacks_room = filling.is_merged && cache.is_over_limit();
        store.unlock(cache);
        inserted?;
        miss.attempts += 1;
        match filling.arm(miss) {
            Ok(true) if lacks_room => Ok(filling.replace_neighbours().then_some(filling)),
            Ok(true) => Ok(Some(filling)),
            _ if filling.is_merged => Ok(None),
            Ok(false) => {
                miss.stop_watching();
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn region(&self) -> RegionRef<'_> {
        self.lease
            .as_ref()
            .and_then(Lease::region)
            .expect("a region is leased while it is made")
    }

    fn insert(&mut self, cache: &mut Locked<'_>, plan: Plan, miss: &Miss) -> Result<()> {
        let (
            store,
            Plan {
                mut region,
                mut record,
                longest,
            },
        ) = (self.store, plan);
        let hazard = free_hazard(store, cache)?;
        cache.reserve().map_err(|_| Error::out_of_memory())?;
        if miss.is_exact() {
            self.alone = true;
        } else if miss.purpose == Purpose::Cache
            && miss.attempts == 0
            && region.cacheable
            && record.validator.is_host_memory()
        {
            let can_join = |cache: &Locked<'_>, id, other: &Record, len| {
                other.validator.is_same_kind(&record.validator)
                    && len <= longest
                    && store.nics().can_all_register(&other.mrs, len)
                    && is_quiet(store, cache, id)
            };
            let neighbours = cache.merge(&mut region.range, &mut region.rights, can_join);
            self.alone = neighbours.is_none();
            self.neighbours = neighbours.unwrap_or_default();
            self.is_merged = !self.neighbours.is_empty();
            if self.is_merged {
                store
                    .validators()
                    .widen(&mut record.validator, &region.range);
            }
        }
        cache.make_room_for(&region, &self.neighbours);
        // SAFETY: the queue is dropped after the cache.
        unsafe {
            cache.insert(
                &region,
                record,
                store.validators().queue().status(),
                hazard,
                &miss.bytes(),
            )
        };
        self.lease = Some(Lease::uncached(hazard));
        if region.cacheable {
            store.validators().add(watched(self.region()));
            if miss.is_ahead_of_use {
                cache.note_hit(self.region().id());
            }
        }
        Ok(())
    }

    /// False if the watch cannot take the region.
    fn arm(&mut self, miss: &Miss) -> Result<bool> {
        let (store, region) = (self.store, self.region());
        let armed = with_room(store, whole_pages(&region.range()).len(), || {
            let armed = store
                .validators()
                .arm(watched(region), writes(region.rights()));
            armed.map_err(|errno| Error::system(errno, "the module cannot pin it"))
        });
        match armed {
            Ok(Armed::Ready) => Ok(true),
            Ok(Armed::Pinned {
                status,
                huge_page_shift,
            }) => {
                // SAFETY: the validators are dropped after the cache.
                unsafe { region.set_status(status) };
                if let Some(shift) = huge_page_shift
                    .filter(|_| miss.purpose == Purpose::Cache && store.limits().is_default())
                {
                    self.cacheable = self.cacheable && self.fits_pool(shift);
                }
                Ok(true)
            }
            Ok(Armed::Refused) => Ok(false),
            Err(error) if error.errno() == libc::ENOMEM => Err(error),
            // Memory that is sound may still be within a NIC's reach.
            Err(_) => fault_in(miss.bytes(), writes(miss.query.rights)).map_or(Ok(false), Err),
        }
    }

    fn absorb(&self, cache: &mut Locked<'_>) {
        let (region, nics) = (self.region(), self.store.nics());
        cache.absorb(region.id(), |other| {
            other.validator.is_host_memory()
                && nics.can_all_register(&other.mrs, region.range().len())
        });
    }

    /// Ends its neighbours ahead of its own registration, so that the cache stays within its limits.
    /// False if one has changed. From here on its own validator sees any change.
    fn replace_neighbours(&mut self) -> bool {
        let (store, neighbours) = (self.store, std::mem::take(&mut self.neighbours));
        store.change(|cache| {
            let are_quiet = neighbours.iter().all(|&id| is_quiet(store, cache, id));
            if are_quiet {
                self.absorb(cache);
            }
            neighbours.iter().for_each(|&id| cache.drop_reference(id));
            are_quiet
        })
    }

    /// Whether its pool allows a region of huge pages to be cached. If not, it is retired.
    fn fits_pool(&self, shift: u8) -> bool {
        let region = self.region();
        let Err(refusal) = huge_pages::admit(&region.range(), shift) else {
            region.payload().set_huge_page_shift(shift);
            return true;
        };
        self.store.change(|cache| {
            cache.retire(region.id());
            if matches!(refusal, Refusal::Crowded) {
                cache.evict_where(|record| record.huge_page_shift() == Some(shift));
            }
        });
        false
    }

    pub(super) fn register_first(&self, nic: &NicEntry) -> Result<()> {
        let (region, counters) = (self.region(), self.store.counters());
        let record = region.payload();
        let started = self
            .store
            .validators()
            .needs_probe(&record.validator)
            .then(Instant::now);
        record
            .mrs
            .set_first(register(self.store, region, nic, &region.range())?);
        started.inspect(|started| record.set_registration_time(started.elapsed()));
        counters.regions.fetch_add(1, Relaxed);
        counters
            .pinned_bytes
            .fetch_add(region.range().len() as u64, Relaxed);
        Ok(())
    }

    /// Opens a registered region to others. None if a change has overtaken it.
    pub(super) fn finish(mut self, purpose: Purpose) -> Option<Lease> {
        let (store, region) = (self.store, self.region());
        let (id, record, validators) = (region.id(), region.payload(), store.validators());
        let Mr {
            nic, registration, ..
        } = *record.mrs.first()?;
        let keys = registration.keys;
        if !self.cacheable && !self.is_merged {
            return self.lease.take().map(|lease| lease.with_keys(keys));
        }
        // Nobody asked for rights on whatever has replaced a neighbour's pages.
        let passes = |check| validators.check(watched(region), &check) == Verdict::Valid;
        if !passes(Check::Registered)
            || self.is_merged && !passes(Check::Reuse(region.range(), record.registration_time()))
        {
            return None;
        }
        let preregistered = purpose == Purpose::Preregister;
        let probed = !preregistered && validators.needs_probe(&record.validator);
        record.set_skips_probe(!probed);
        // The fastest hit takes any key with rights enough, so it must not see a relaxed one.
        let probed = probed || region.rights() & RELAXED != 0;
        let published = store.change(|cache| {
            let published = self.neighbours.iter().all(|&id| is_quiet(store, cache, id))
                && cache.publish(
                    id,
                    region.hazard(),
                    Publication {
                        nic,
                        keys,
                        preregistered,
                        probed,
                    },
                );
            if published && !self.alone && record.validator.is_host_memory() {
                self.absorb(cache);
            }
            published
        });
        self.lease
            .take_if(|_| published)
            .map(|lease| lease.into_cached(nic).with_keys(keys))
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        if !self.neighbours.is_empty() {
            self.store.change(|cache| {
                self.neighbours
                    .iter()
                    .for_each(|&id| cache.drop_reference(id))
            });
        }
    }
}
