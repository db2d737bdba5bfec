//! The process's cache of opened IPC handles.

use std::sync::Mutex;

use super::handle::{IpcHandle, this_process};
use super::table::{Mapped, Table};
use crate::hmem::backend::gone;
use crate::hmem::exclusive::{Exclusive, Working, cannot_wait};
use crate::hmem::info::{AllocationInfo, Flags};
use crate::hmem::kind::Kind;
use crate::hmem::pointer::{PeerPtr, Span};
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
/// Covers the drivers' opens and closes, since CUDA refuses to map one allocation twice.
static MAPPING: PerProcess<Exclusive> = PerProcess::new();

/// The counters of the process's cache of opened IPC handles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpcStats {
    /// Opens that found the allocation mapped.
    pub hits: u64,
    /// Opens that asked the driver.
    pub misses: u64,
    /// Allocations now mapped, in use or idle.
    pub mappings: u64,
}

/// Reads the counters of the cache of opened IPC handles.
pub fn ipc_stats() -> IpcStats {
    let table = TABLE.lock();
    IpcStats {
        hits: table.hits,
        misses: table.misses,
        mappings: table.len() as u64,
    }
}

/// Bounds the peers' allocations that stay mapped while no [`PeerMapping`](crate::hmem::PeerMapping)
/// uses them: by default 256, and 16 GiB. The least recently used go first, and zero turns the
/// cache off.
pub fn set_ipc_limits(max_idle: usize, max_idle_bytes: u64) {
    TABLE.lock().set_limits(max_idle, max_idle_bytes);
    finish(MAPPING.get().begin());
}

/// Closes every cached mapping that is not in use, so that what its owner freed can return to
/// the device.
pub fn close_idle_mappings() {
    evict_idle(|_| true);
    finish(MAPPING.get().begin());
}

pub(in crate::hmem) fn close_idle_of(kind: Kind) {
    // Closing must work when memory has run out.
    if TABLE.existing().is_none() {
        return;
    }
    evict_idle(|mapped| mapped.whole.kind == kind);
    // System memory's driver is closed often, and has no `cleanup` that its closes must precede.
    finish(match kind {
        Kind::System => begin_if_evicted(),
        _ => MAPPING.get().begin(),
    });
}

/// The opened mapping that holds `addr`.
pub(in crate::hmem) fn opened_at(addr: usize) -> Option<(Kind, AllocationInfo)> {
    let Mapped { whole, handle } = &*lock(TABLE.existing()?).holding(addr)?;
    let info = AllocationInfo::new(whole.device, whole.addr, whole.len, handle.id, Flags::PEER);
    Some((whole.kind, info))
}

/// The mapping of the handle's whole allocation, which stays until its [`release`].
pub(in crate::hmem) fn acquire(device: u32, handle: &IpcHandle) -> Result<Span> {
    if handle.owner == this_process() {
        return Err(Error::invalid("a process cannot open its own IPC handle")
            .remedy("use the memory's own pointer"));
    }
    if !is_live(handle) {
        evict_idle(|mapped| !is_live(&mapped.handle));
        finish(begin_if_evicted());
        return Err(gone());
    }
    let cached = || TABLE.lock().acquire(handle, device);
    if let Some(whole) = cached() {
        return Ok(whole);
    }
    let working = MAPPING.get().begin();
    let working = working.ok_or_else(|| cannot_wait("an IPC handle is opened or closed"))?;
    let whole = cached().map_or_else(|| open(&working, device, handle), Ok);
    finish(Some(working));
    whole
}

pub(in crate::hmem) fn release(addr: usize) {
    TABLE.lock().release(addr);
    finish(begin_if_evicted());
}

fn open(working: &Working<'_>, device: u32, handle: &IpcHandle) -> Result<Span> {
    TABLE.lock().misses += 1;
    evict_idle(|mapped| clash(&mapped.handle, handle) || !is_live(&mapped.handle));
    let (kind, len) = (handle.kind, handle.base_len);
    let map = || {
        close_evicted(working);
        // SAFETY: only `IpcHandle::new` writes a payload, and the caller checked whose it is.
        unsafe { kind.backend().open_ipc(device, handle.payload(), len) }
    };
    let addr = map().or_else(|error| {
        if error.kind() == ErrorKind::Stale {
            return Err(error);
        }
        // Idle mappings may hold the address space or the descriptors that it needs.
        evict_idle(|mapped| mapped.whole.kind == kind);
        map()
    })?;
    let whole = Span {
        kind,
        device,
        addr,
        len,
    };
    let mut table = TABLE.lock();
    if let Some(other) = table.holding(addr) {
        table.evicted.push(whole);
        return Err(already_open(&other.handle, handle));
    }
    let handle = handle.clone();
    table.insert(Mapped { handle, whole });
    Ok(whole)
}

/// `unwanted` runs with no lock held, so it may ask a driver.
fn evict_idle(unwanted: impl Fn(&Mapped) -> bool) {
    let idle = TABLE.lock().idle();
    for mapped in idle.iter().filter(|mapped| unwanted(mapped)) {
        TABLE.lock().evict_if_idle(mapped);
    }
}

/// Closes what was evicted. With `None`, the thread that is at work does so as it finishes.
fn finish(mut working: Option<Working<'_>>) {
    while let Some(ours) = working.take() {
        close_evicted(&ours);
        drop(ours);
        working = begin_if_evicted();
    }
}

fn begin_if_evicted() -> Option<Working<'static>> {
    let any = !TABLE.lock().evicted.is_empty();
    any.then(|| MAPPING.get().try_begin())?
}

fn close_evicted(_: &Working<'_>) {
    let evicted = std::mem::take(&mut TABLE.lock().evicted);
    for whole in evicted {
        // SAFETY: it had no user, and is out of the table.
        if let Err(error) = unsafe { whole.kind.backend().close_ipc(PeerPtr::new(whole)) } {
            log::warn!("{error}");
        }
    }
}

fn is_live(handle: &IpcHandle) -> bool {
    handle.kind.backend().ipc_is_live(handle.payload())
}

/// Whether one of two allocations must have been freed to make room for the other.
fn clash(one: &IpcHandle, other: &IpcHandle) -> bool {
    (one.owner, one.kind) == (other.owner, other.kind)
        && one.id != other.id
        && one.base < other.base + other.base_len
        && other.base < one.base + one.base_len
}

/// The driver answered with a mapping that is in use under another key.
fn already_open(open: &IpcHandle, wanted: &IpcHandle) -> Error {
    let cause = match clash(open, wanted) {
        true => "the peer's earlier allocation at that address is still open here",
        false => "the peer's allocation is already open for another device",
    };
    Error::new(ErrorKind::Busy, libc::EBUSY, cause).remedy("close that mapping first")
}
