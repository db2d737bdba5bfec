//! The miss path: reuse a region that needs work, wait for one, or have one made.

use std::sync::atomic::Ordering::Relaxed;

use super::inner::Locked;
use super::plan::{Ask, Purpose};
use super::record::Record;
use super::{Inner, Lease};
use crate::cache::{Phase, RegionId};
use crate::callback::in_callback;
use crate::{Keys, Result};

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
            // Planning may call the kernel or a driver, so not under the lock. Most requests that
            // get here need the plan, and making it first spares them a second turn at the lock.
            let plan = self.plan(ask)?;
            let mut cache = self.lock();
            let found = loop {
                let found = may_reuse
                    .then(|| self.find(&cache, ask, plan.longest))
                    .flatten();
                if found.is_none_or(|id| cache.phase(id) == Phase::Live) {
                    break found;
                }
                cache = self.wait(cache);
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

    /// The region that is nearest to serving a request.
    fn find(&self, cache: &Locked<'_>, ask: &Ask, longest: usize) -> Option<RegionId> {
        let nic = ask.wanted.nic;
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
}
