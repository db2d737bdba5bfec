//! Evicting when a NIC, the kernel or the heap runs out of keys or memory.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::state::{STORES, Store};
use super::sweep::sweep_host;
use crate::cache::{Owner, RECHECK, Usage};
use crate::callback::in_callback;
use crate::sys::memlock;
use crate::{Error, ErrorKind, Result};

/// Each round evicts twice as many regions, so the last ones evict all.
const EVICTION_ROUNDS: u32 = 40;

fn is_shortage(error: &Error) -> bool {
    matches!(
        error.errno(),
        libc::ENOMEM | libc::ENOSPC | libc::EAGAIN | libc::EDQUOT
    )
}

/// Runs `attempt`, which locks `len` bytes, and evicts for as long as that can help it.
pub(crate) fn with_room<R>(
    store: &Store,
    len: usize,
    mut attempt: impl FnMut() -> Result<R>,
) -> Result<R> {
    let mut rounds = 0..EVICTION_ROUNDS;
    loop {
        let error = match attempt() {
            Err(error) if is_shortage(&error) => error,
            done => return done,
        };
        let memlock = (error.errno() == libc::ENOMEM && len > 0)
            .then(memlock::limit)
            .flatten();
        let hopeless = memlock.is_some_and(|limit| len as u64 > limit);
        if hopeless
            || !rounds
                .next()
                .is_some_and(|round| free_some(store, round, memlock.is_some()))
        {
            return Err(explain(store, error, memlock));
        }
    }
}

/// Runs `attempt`, and evicts for as long as it lacks memory for pinfold's own records.
pub(super) fn with_memory<R>(store: &Store, mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
    let mut rounds = 0..EVICTION_ROUNDS;
    loop {
        match attempt() {
            Err(error)
                if error.is_out_of_memory()
                    && rounds
                        .next()
                        .is_some_and(|round| free_some(store, round, true)) => {}
            done => return done,
        }
    }
}

/// Says whether another attempt could do better. The first needs no reason: other threads may have
/// deregistered since the failure.
fn free_some(store: &Store, round: u32, in_any_domain: bool) -> bool {
    let amount = Usage {
        regions: 1 << round,
        ..Usage::default()
    };
    // A sweep reads every region's status word, so a NIC that is always full must not cause one.
    if round == 1 {
        sweep_host(store);
    }
    if store.change(|cache| cache.evict(amount)) || round <= 1 {
        return true;
    }
    let cache = store.cache().lock();
    if cache.dying() > 0 && !in_callback() {
        drop(cache.wait(RECHECK));
        return true;
    }
    drop(cache);
    if store.nics().release_idle_windows() {
        return true;
    }
    // The limit is the process's, so other domains' idle regions are in the way too.
    in_any_domain
        && STORES.iter().any(|other| {
            let other = (*other).as_ref();
            !ptr::eq(other, store) && other.change(|cache| cache.evict(amount))
        })
}

fn explain(store: &Store, error: Error, memlock: Option<u64>) -> Error {
    let regions = store.counters().regions.load(Relaxed);
    let bytes = store.counters().registered_bytes.load(Relaxed);
    let error = error.with_kind(ErrorKind::Limit);
    match memlock {
        Some(limit) => error.remedy(format_args!(
            "RLIMIT_MEMLOCK is {limit} bytes, and this domain has {bytes} registered: release leases, or raise \
             it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or `docker run --ulimit memlock=-1`"
        )),
        None => error.remedy(format_args!(
            "the limit is the NIC's own or the rdma cgroup's, and was reached with {regions} regions of {bytes} \
             bytes held: release leases, lease fewer and larger ranges, or raise that limit"
        )),
    }
}
