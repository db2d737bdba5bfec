//! Making a region: insert it, pin it, register it, and open it if it is still true.

use std::sync::atomic::Ordering::Relaxed;

use super::inner::Locked;
use super::lease::Hold;
use super::plan::{Ask, Plan, Purpose, WATCHED_ATTEMPTS};
use super::record::{Backing, Grant, Guard, Record};
use super::{Inner, Lease};
use crate::cache::{Opening, Phase, RegionId, Usage};
use crate::{Error, ErrorKind, Result};

/// A region that is being made. Dropping it destroys the region.
pub(super) struct Filling<'a> {
    inner: &'a Inner,
    lease: Option<Lease>,
    shared: bool,
    /// Pinned regions whose pages it takes in.
    neighbours: Vec<RegionId>,
    /// It is known to have overlapped no region, so it has none to absorb.
    alone: bool,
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
    /// One attempt at a new region. None if there should be another.
    pub(super) fn make(
        &self,
        cache: Locked<'_>,
        plan: Plan,
        ask: &mut Ask,
    ) -> Result<Option<Lease>> {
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
            alone: false,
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
            let neighbours = cache.merge(&mut shape.range, shape.rights, longest, can_join);
            filling.alone = neighbours.is_none();
            filling.neighbours = neighbours.unwrap_or_default();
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
            if opened && !filling.alone && record.backing().is_none() {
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
