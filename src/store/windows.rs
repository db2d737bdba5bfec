//! Acquiring a revocable lease: a window over a cached region, or else an exact registration.

use std::sync::Arc;

use super::explain::explain;
use super::hit::{hit, search};
use super::lease::Lease;
use super::miss::miss;
use super::request::{Miss, Purpose};
use super::state::Store;
use crate::cache::Query;
use crate::nic::verbs::Pd;
use crate::sys::thread::NoCancel;
use crate::{Access, Result};

/// # Safety
/// Until the lease is released, peers may use the rights asked for.
pub(crate) unsafe fn acquire_revocable(store: &Store, query: Query) -> Result<Lease> {
    let _no_cancel = NoCancel::new();
    let exact = Miss::new(query, Purpose::Exact);
    let nic = exact.check(store);
    let nic = nic.map_err(|error| explain(error, &exact, "acquire"))?;
    let access = Access::from_bits_retain(exact.query.rights);
    if query.len == 0 {
        return Ok(Lease::empty());
    }
    if !access.intersects(Access::REMOTE) {
        return cached(store, Miss::new(query, Purpose::Cache))?.into_revocable(None, access);
    }
    // SAFETY: the caller's promise.
    let windowed = (nic.pd()).and_then(|pd| unsafe { with_window(store, pd, query, access) });
    windowed.unwrap_or_else(|| miss(store, exact)?.into_revocable(None, access))
}

fn cached(store: &Store, request: Miss) -> Result<Lease> {
    // A hit takes any region that covers the bytes.
    let found = (!request.is_exact())
        .then(|| hit(store, request.query).or_else(|| search(store, request.query)));
    found.flatten().map_or_else(|| miss(store, request), Ok)
}

/// None if this is a job for an exact lease, which also names whatever is wrong with the memory.
///
/// # Safety
/// As for [`acquire_revocable`].
unsafe fn with_window(
    store: &Store,
    pd: &Arc<Pd>,
    query: Query,
    access: Access,
) -> Option<Result<Lease>> {
    let request = Miss::new(query, Purpose::Cache).for_window(pd.windows().bounds(query.len)?);
    let bytes = request.bytes();
    let pin = cached(store, request).ok()?;
    if pin.region()?.rights() & Access::BINDABLE.bits() == 0 {
        return Some(pin.into_revocable(None, access));
    }
    // SAFETY: a bindable region's MR is libibverbs' own, and the pin outlasts the binding.
    let window = unsafe { pd.windows().bind(pin.cookie(), bytes, access) }?;
    Some(pin.into_revocable(Some((Arc::clone(pd), window)), access))
}
