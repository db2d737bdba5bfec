//! Reporting pre-registered pieces whose memory was unmapped, and ending their keys where no lease
//! can have them, so that a peer's put fails and is not lost.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::mr::Mr;
use super::record::{Locked, RegionRef, watched};
use super::state::Store;
use crate::cache::{MAX_NICS, Owner, RegionId};
use crate::sys::page::whole_pages;
use crate::sys::thread::NoCancel;
use crate::watch::{ChangeKind, Check, Validator, Verdict, Watched};

/// Whether the module or a GPU's driver says that a piece's memory is gone.
pub(super) fn is_gone(store: &Store, piece: Watched<'_>) -> bool {
    let has_changed = |check| store.validators().check(piece.clone(), &check) == Verdict::Changed;
    // An unmap may be announced for more than it takes, and the same pages may be mapped again.
    has_changed(Check::Idle {
        preregistered: true,
    }) && has_changed(Check::Leased(whole_pages(&piece.range)))
}

/// Whether a pre-registered piece is known to have lost its memory. While nothing has been
/// unmapped, this takes no lock and makes no system call, except to ask a GPU's driver.
pub(crate) fn is_stale(store: &Store, piece: RegionRef<'_>, asks_driver: bool) -> bool {
    let (record, validators) = (piece.payload(), store.validators());
    if record.promise.stands() && validators.queue().status().load(SeqCst) != 0 {
        let _no_cancel = NoCancel::new();
        if record.validator.is_changed_by(ChangeKind::Uffd).is_some() {
            // It waits for the event of any `munmap` that has returned.
            validators.check(watched(piece), &Check::Registered);
        }
        store.change(|_| {});
    }
    if record.promise.stands()
        && (asks_driver || record.validator.is_host_memory())
        && is_gone(store, watched(piece))
    {
        let _no_cancel = NoCancel::new();
        store.change(|_| store.break_promise(record, true));
    }
    let is_stale = record.promise.is_broken();
    if is_stale {
        report_stale(store);
    }
    is_stale
}

/// Does what could not be done under the lock, where the promises were found broken.
pub(crate) fn report_stale(store: &Store) {
    if !store.counters().has_unreported.swap(false, SeqCst) {
        return;
    }
    let _no_cancel = NoCancel::new();
    let Some(ids) = store.change(|cache| cache.select(|record| record.promise.is_unreported()))
    else {
        return store.counters().has_unreported.store(true, SeqCst);
    };
    for id in ids {
        let Some((range, revoked)) = store.change(|cache| claim(cache, id)) else {
            continue;
        };
        let consequence = match &revoked {
            Some(revoked) => {
                revoke(store, id, &range, revoked);
                "their keys have been ended"
            }
            None => "their keys reach the old pages, and what is written through them is lost",
        };
        log::warn!(
            "{} pre-registered bytes at {:#x} were unmapped, replaced or invalidated, so {consequence}: end a \
             region, slot or segment before freeing its memory",
            range.len(),
            range.start
        );
    }
}

/// What has been taken out of a region, which has a reference meanwhile.
struct Revoked {
    mrs: [Option<Mr>; MAX_NICS],
    validator: Validator,
}

/// Makes this thread the one to report a piece, unless another is.
fn claim(cache: &mut Locked<'_>, id: RegionId) -> Option<(Range<usize>, Option<Revoked>)> {
    let record = cache
        .payload(id)
        .filter(|record| record.promise.is_unreported())?;
    let revoked =
        (record.promise.set_reported() && record.mrs.prepare_removal()).then(|| Revoked {
            mrs: std::array::from_fn(|nic| record.mrs.remove(nic as u32)),
            validator: record.validator.clone(),
        });
    if revoked.is_some() {
        cache.add_reference(id);
    }
    Some((cache.range(id), revoked))
}

fn revoke(store: &Store, id: RegionId, range: &Range<usize>, revoked: &Revoked) {
    for mr in revoked.mrs.iter().flatten() {
        store.listeners().announce(mr, range);
        store.deregister(mr, range);
    }
    // The module's own MRs go only with its pin.
    store.validators().release(Watched {
        id,
        range: range.clone(),
        validator: &revoked.validator,
    });
    store.change(|cache| cache.drop_reference(id));
}
