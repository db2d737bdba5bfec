//! Copying a lease, and asking which NICs a region's leases have.

use std::ops::Range;

use super::hazard::Hazard;
use super::locked::Locked;
use super::region::RegionId;
use super::slab::State;

impl<T> Locked<'_, T> {
    /// Makes this thread's free `hazard` one more lease on a region that is leased.
    pub(crate) fn lease_again(
        &mut self,
        id: RegionId,
        hazard: &'static Hazard,
        bytes: &Range<usize>,
    ) {
        self.lease(id, hazard, bytes);
        // A retired region's leases have been counted, and no scan will look for more.
        if self.state(id) != State::Cached {
            let (lookup, parts) = self.split();
            parts.regions.count_hazard(&lookup.index, hazard, id);
        }
    }

    /// Lists the regions that are `wanted`, unless there is no memory for that.
    pub(crate) fn select(&self, wanted: impl Fn(&T) -> bool) -> Option<Vec<RegionId>> {
        let is_wanted = |&id: &RegionId| self.payload(id).is_some_and(&wanted);
        let (all, mut list) = (self.ids().iter().copied(), Vec::new());
        list.try_reserve_exact(all.clone().filter(is_wanted).count())
            .ok()?;
        list.extend(all.filter(is_wanted));
        Some(list)
    }

    /// Runs `work` while no hit can get these regions, and tells it whether any of their leases
    /// `matters`. That is given the lease's NIC, or None for its region's first.
    pub(crate) fn while_closed<R>(
        &mut self,
        ids: &[RegionId],
        matters: impl Fn(&T, Option<u32>) -> bool,
        work: impl FnOnce(&mut Self, bool) -> R,
    ) -> R {
        for &id in ids {
            let regions = &mut self.split().1.regions;
            regions.add_reference(id);
            regions.close(id);
        }
        self.count_leases(ids);
        let (parts, mut any) = (self.split().1, false);
        for &id in ids {
            let payload = parts.regions.payload(id);
            parts.holders.retain(id, |hazard| {
                any |= hazard.reference() == Some(id)
                    && payload.is_some_and(|payload| matters(payload, hazard.nic()));
                true
            });
        }
        let result = work(self, any);
        let (lookup, parts) = self.split();
        for &id in ids {
            if parts.regions.state(id) == State::Cached {
                parts.regions.reopen(id);
            }
            parts.regions.drop_reference(&lookup.index, id);
        }
        result
    }
}
