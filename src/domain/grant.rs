//! Giving a region that has keys for one NIC those of another.

use super::Inner;
use super::explain::{check_length, stale};
use super::lease::Hold;
use super::record::Grant;
use crate::cache::{Phase, Usage};
use crate::sys::page::whole_pages;
use crate::sys::sync::lock;
use crate::{Keys, Result};

impl Inner {
    /// The keys of another NIC for the bytes of a lease.
    pub(super) fn keys_for(&self, hold: Hold<'_>, nic: u32) -> Result<Keys> {
        let record = hold.payload();
        if let Some(grant) = record.grant(nic)
            && hold.is_open()
            && (!hold.is_probed() || self.passes_probe(hold) && hold.is_open())
        {
            return Ok(grant.registration.keys);
        }
        let (bytes, longest) = (hold.leased(), self.nics.get(nic)?.max_len);
        if !self.is_unchanged(hold, &bytes) {
            return Err(stale(&bytes));
        }
        let mut grant = record
            .grant(nic)
            .copied()
            .or_else(|| record.part(nic, &bytes));
        if grant.is_none()
            && hold.range().len() <= longest
            && self.cache.lock().phase(hold.id()) == Phase::Live
        {
            grant = self.grant_whole(hold, nic, &mut false).unwrap_or(None);
        }
        let grant = grant.map_or_else(|| self.grant_part(hold, nic, longest), Ok);
        let doing = || {
            format!(
                "cannot register {} bytes at {:#x} with NIC {nic}",
                bytes.len(),
                bytes.start
            )
        };
        Ok(grant
            .map_err(|error| error.context(doing()))?
            .registration
            .keys)
    }

    /// Registers a live region with one more NIC. None if it stops being live.
    pub(super) fn grant_whole(
        &self,
        hold: Hold<'_>,
        nic: u32,
        registered: &mut bool,
    ) -> Result<Option<Grant>> {
        let (range, place) = (hold.range(), hold.payload().place(nic));
        let _turn = lock(&place.turn);
        if !self.is_still_live(hold, &range) {
            return Ok(None);
        }
        if let Some(&grant) = place.grant.get() {
            return Ok(Some(grant));
        }
        let charged = hold.payload().backing().is_none();
        if charged {
            self.change(|cache| {
                cache.make_room(Usage {
                    charged: range.len() as u64,
                    ..Usage::default()
                })
            });
        }
        let grant = self.register(hold, nic, &range)?;
        if !self.is_still_live(hold, &range) {
            self.revoke(&grant, &range);
            return Ok(None);
        }
        self.add_grant(hold, grant);
        *registered = true;
        Ok(Some(grant))
    }

    pub(super) fn add_grant(&self, hold: Hold<'_>, grant: Grant) {
        let _ = hold.payload().place(grant.nic).grant.set(grant);
        if hold.payload().backing().is_none() {
            self.change(|cache| {
                cache.charge(hold.id());
                cache.trim();
            });
        }
    }

    /// Registers just the pages of one lease, when the rest of its region cannot be.
    fn grant_part(&self, hold: Hold<'_>, nic: u32, longest: usize) -> Result<Grant> {
        let (record, bytes, region) = (hold.payload(), hold.leased(), hold.range());
        let _turn = lock(&record.place(nic).turn);
        if let Some(grant) = record.part(nic, &bytes) {
            return Ok(grant);
        }
        check_length(bytes.len(), longest)?;
        let pages = whole_pages(&bytes);
        let part = pages.start.max(region.start)..pages.end.min(region.end);
        let part = if part.len() <= longest {
            part
        } else {
            bytes.clone()
        };
        let grant = self.register(hold, nic, &part);
        if !self.is_unchanged(hold, &bytes) {
            grant.iter().for_each(|grant| self.revoke(grant, &part));
            return Err(stale(&bytes));
        }
        let grant = grant?;
        record.add_part(part, grant);
        // Parts are not counted against the limits, so they must not pile up in the cache.
        self.change(|cache| !cache.is_promised(hold.id()) && cache.retire(hold.id()));
        Ok(grant)
    }
}
