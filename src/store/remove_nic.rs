//! Giving a NIC back.

use std::ops::Range;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;

use super::mr::Mr;
use super::nics::NicEntry;
use super::record::{Locked, Record};
use super::state::Store;
use crate::cache::Owner;
use crate::callback::in_callback;
use crate::sys::sync::locks_held;
use crate::sys::thread::NoCancel;
use crate::{Error, ErrorKind, Result};

/// Another thread's hit on another NIC looks, for a moment, like a lease on this one. So a NIC is
/// busy only if it still seems so after each of these pauses.
const PAUSES: [Duration; 3] = [
    Duration::from_micros(20),
    Duration::from_micros(500),
    Duration::from_millis(4),
];

fn busy(cause: &str, remedy: &str) -> Error {
    Error::new(ErrorKind::Busy, libc::EBUSY, cause).remedy(remedy)
}

pub(crate) fn remove_nic(store: &Store, nic: u32) -> Result<()> {
    let _no_cancel = NoCancel::new();
    store.check_usable()?;
    if in_callback() || locks_held() > 0 {
        return Err(busy(
            "a callback cannot wait for its deregistrations",
            "remove it afterwards",
        ));
    }
    let mut entry = store.nics().get(nic)?;
    let in_kernel = store.validators().module().zip(entry.in_kernel());
    if in_kernel.is_some_and(|(module, _)| module.remove_nic(u32::MAX) == Err(Errno::ENOTTY)) {
        let cause = "the loaded module holds a protection domain until the domain is closed";
        return Err(Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
            .remedy("upgrade the module"));
    }
    let mut pauses = PAUSES.into_iter();
    let orphans = loop {
        match store.change(|cache| detach(cache, &entry, nic))? {
            Some(orphans) => break orphans,
            None => sleep(pauses.next().ok_or_else(|| {
                busy(
                    "it is in use",
                    "release its leases, and end the pre-registrations, slots and teams that have it",
                )
            })?),
        }
    };
    for (mr, range) in &orphans {
        store.listeners().announce(mr, range);
        store.deregister(mr, range);
    }
    // Other threads may be destroying some of its regions.
    while entry.has_mrs() {
        store.change(|_| {});
        sleep(PAUSES[0]);
    }
    if let Some((module, number)) = in_kernel {
        // It fails only if the module has let go already, when the domain was closed.
        let _ = module.remove_nic(number);
    }
    store.nics().forget(nic);
    // The registrar must be gone on return, and other threads hold it only for a moment.
    while let Err(shared) = Arc::try_unwrap(entry) {
        entry = shared;
        sleep(PAUSES[0]);
    }
    Ok(())
}

type Orphans = Vec<(Mr, Range<usize>)>;

/// Unless the NIC is in use, closes it to new users and retires its regions. Gives the MRs that
/// were taken out of regions which other NICs' leases may keep.
fn detach(cache: &mut Locked<'_>, entry: &NicEntry, nic: u32) -> Result<Option<Orphans>> {
    // A call that is registering now could end before `try_leave`, with an MR that is not listed.
    let Some(calls) = entry.calls_if_idle() else {
        return Ok(None);
    };
    let ids = match entry.has_mrs() {
        true => cache
            .select(|record| record.mrs.involve(nic))
            .ok_or_else(Error::out_of_memory)?,
        false => Vec::new(),
    };
    let mut orphans = Orphans::new();
    orphans
        .try_reserve_exact(ids.len())
        .map_err(|_| Error::out_of_memory())?;
    let has_its_keys = |record: &Record, own: Option<u32>| {
        own.or(record.mrs.first().map(|first| first.nic)) == Some(nic) || record.mrs.is_lent(nic)
    };
    Ok(cache.while_closed(&ids, has_its_keys, |cache, is_leased| {
        if is_leased || !entry.try_leave(calls) {
            return None;
        }
        for &id in &ids {
            let mr = cache.payload(id).and_then(|record| record.mrs.remove(nic));
            orphans.extend(mr.map(|mr| (mr, cache.range(id))));
            if !cache.is_preregistered(id) {
                cache.retire(id);
            }
        }
        Some(orphans)
    }))
}
