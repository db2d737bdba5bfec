//! Retiring the regions whose memory is gone, though no lease has asked for them since.

use super::state::Store;
use crate::cache::{Owner, RegionId, State};
use crate::watch::{Check, Verdict, Watched};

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
            return;
        }
        // A check may call a driver, so it works on a copy of what it needs.
        let copies = store.change(|cache| {
            ids.map(|id| {
                let id = id.filter(|&id| cache.state(id) != State::Retired)?;
                let validator = cache.payload(id)?.validator.clone();
                if had_events {
                    let range = cache.range(id);
                    store.split_huge_pages().note_ends(cache, &range);
                }
                let check = Check::Idle {
                    preregistered: cache.is_preregistered(id),
                };
                Some((id, cache.generation(id), cache.range(id), validator, check))
            })
        });
        let changed = copies.map(|copy| {
            let (id, generation, range, ref validator, check) = copy?;
            let verdict = store.validators().check(
                Watched {
                    id,
                    range,
                    validator,
                },
                &check,
            );
            (verdict == Verdict::Changed).then_some((id, generation))
        });
        if changed.iter().any(Option::is_some) {
            store.change(|cache| {
                for (id, generation) in changed.into_iter().flatten() {
                    if cache.generation(id) == generation {
                        cache.retire_changed(id);
                    }
                }
            });
        }
    }
}
