//! Retiring the regions whose memory is gone, though no lease has asked for them since.

use std::ops::Range;

use super::stale::{is_gone, report_stale};
use super::state::Store;
use crate::cache::{Owner, RegionId, State};
use crate::watch::{Check, Validator, Verdict, Watched};

/// This many regions share two turns at the lock, and one heavy fence.
const BATCH: usize = 64;

/// Destroys the idle regions of host memory that are known to have changed.
pub(crate) fn sweep_host(store: &Store) {
    let bound = store.change(|cache| cache.id_bound());
    sweep(store, store.validators().host_suspects(bound), true);
}

/// Checks this many regions of device memory, in turn.
#[inline]
pub(crate) fn sweep_devices(store: &Store, most: usize) {
    if store.validators().has_device_regions() {
        sweep(store, store.validators().device_suspects(most), false);
    }
}

/// If they `had_events`, those that prove unchanged may lie on a huge page that has been split.
#[inline(never)]
fn sweep(store: &Store, suspects: impl Iterator<Item = RegionId>, had_events: bool) {
    let mut suspects = suspects.fuse();
    loop {
        let ids: [_; BATCH] = std::array::from_fn(|_| suspects.next());
        if ids[0].is_none() {
            return report_stale(store);
        }
        // A check may call a driver, so it works on a copy of what it needs.
        let copies = store.change(|cache| {
            ids.map(|id| {
                let (id, record) = (id?, cache.payload(id?)?);
                let is_promised = record.promise.stands();
                let is_retired = cache.state(id) == State::Retired;
                let suspect = (is_promised || !is_retired).then(|| Suspect {
                    id,
                    generation: cache.generation(id),
                    range: cache.range(id),
                    validator: record.validator.clone(),
                    preregistered: is_promised || cache.is_preregistered(id),
                })?;
                if had_events && !is_retired {
                    store.split_huge_pages().note_ends(cache, &suspect.range);
                }
                Some(suspect)
            })
        });
        let changed = copies.map(|copy| copy?.check(store));
        if changed.iter().any(Option::is_some) {
            store.change(|cache| {
                for (id, generation, is_gone) in changed.into_iter().flatten() {
                    if cache.generation(id) == generation {
                        if let Some(record) = cache.payload(id).filter(|_| is_gone) {
                            store.break_promise(record, true);
                        }
                        cache.retire_changed(id);
                    }
                }
            });
        }
    }
}

struct Suspect {
    id: RegionId,
    generation: u16,
    range: Range<usize>,
    validator: Validator,
    preregistered: bool,
}

impl Suspect {
    /// If it has changed: its number and generation, and whether that breaks a promise.
    fn check(self, store: &Store) -> Option<(RegionId, u16, bool)> {
        let Self {
            id, preregistered, ..
        } = self;
        let region = Watched {
            id,
            range: self.range,
            validator: &self.validator,
        };
        let verdict = (store.validators()).check(region.clone(), &Check::Idle { preregistered });
        (verdict == Verdict::Changed)
            .then(|| (id, self.generation, preregistered && is_gone(store, region)))
    }
}
