//! Opened IPC handles, and the cache of them.
//!
//! A mapping is found by its owner and the allocation's address *and identity*, never by the
//! driver's handle, whose bytes may repeat after a free.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::IpcHandle;
use super::handle::this_process;
use super::peer_file::gone;
use crate::hmem::pointer::Span;
use crate::hmem::{AllocationInfo, Driver, Flags, Kind, PeerPtr};
use crate::sys::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

const DEFAULT_MAX_IDLE: usize = 256;
const DEFAULT_MAX_IDLE_BYTES: u64 = 16 << 30;

/// Held across the drivers' open and close, since CUDA refuses to map one allocation twice.
static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();

/// A range of a peer's memory, mapped here. It cannot be freed, exported or shared again.
///
/// Dropping it closes it. The driver's mapping may stay in a bounded cache: see [`set_ipc_limits`].
#[derive(Debug)]
pub struct PeerMapping {
    range: Span,
    /// The key of its entry.
    base: usize,
    driver: Driver,
}

impl PeerMapping {
    /// The range that the peer shared.
    pub fn ptr(&self) -> PeerPtr<'_> {
        PeerPtr::new(self.range)
    }
}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        if !self.driver.is_inherited() {
            CACHE.lock().release(self.base);
        }
    }
}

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
    let cache = CACHE.lock();
    IpcStats {
        mappings: cache.entries.len() as u64,
        ..cache.stats
    }
}

/// Bounds the peers' allocations that stay mapped while no [`PeerMapping`] uses them: by default
/// 256, and 16 GiB. The least recently used go first, and zero turns the cache off.
pub fn set_ipc_limits(max_idle: usize, max_idle_bytes: u64) {
    let mut cache = CACHE.lock();
    cache.limits = Some((max_idle, max_idle_bytes));
    cache.trim();
}

/// Closes every cached mapping that is not in use, so that what its owner freed can return to
/// the device.
pub fn close_idle_mappings() {
    CACHE.lock().close_idle(|_| true);
}

pub(in crate::hmem) fn close_idle_of(kind: Kind) {
    CACHE.lock().close_idle(|entry| entry.whole.kind == kind);
}

/// The opened mapping that holds `addr`.
pub(in crate::hmem) fn opened_at(addr: usize) -> Option<(Kind, AllocationInfo)> {
    let cache = CACHE.lock();
    let (_, Entry { whole, handle, .. }) = cache.entries.range(..=addr).next_back()?;
    let info = AllocationInfo::new(whole.device, whole.addr, whole.len, handle.id, Flags::PEER);
    (addr < info.end()).then_some((whole.kind, info))
}

pub(in crate::hmem) fn open(
    driver: &Driver,
    device: u32,
    handle: &IpcHandle,
) -> Result<PeerMapping> {
    let kind = driver.kind();
    if handle.kind != kind {
        let cause = format!("the {kind} driver cannot open {} memory", handle.kind);
        return Err(Error::invalid(cause).remedy("open the driver of the handle's kind"));
    }
    if handle.owner == this_process() {
        return Err(Error::invalid("a process cannot open its own IPC handle")
            .remedy("use the memory's own pointer"));
    }
    let whole = CACHE.lock().acquire(device, handle)?;
    let mut mapping = PeerMapping {
        range: whole,
        base: whole.addr,
        driver: driver.clone(),
    };
    mapping.range = whole.slice(handle.range())?;
    Ok(mapping)
}

#[derive(Default)]
struct Cache {
    /// By their address in this process.
    entries: BTreeMap<usize, Entry>,
    /// The same addresses, by what the handle says.
    index: BTreeMap<Key, usize>,
    limits: Option<(usize, u64)>,
    stats: IpcStats,
    clock: u64,
}

/// Owner, base address, identity, kind, and the device that it is open for.
type Key = (u64, usize, u64, u32, u32);

fn key(handle: &IpcHandle, device: u32) -> Key {
    let kind = handle.kind.to_raw();
    (handle.owner, handle.base, handle.id, kind, device)
}

struct Entry {
    handle: IpcHandle,
    whole: Span,
    users: usize,
    last_used: u64,
}

impl Entry {
    /// Whether one of the two must have been freed to make room for the other.
    fn clashes_with(&self, other: &IpcHandle) -> bool {
        let own = &self.handle;
        (own.owner, own.kind) == (other.owner, other.kind)
            && own.id != other.id
            && own.base < other.base + other.base_len
            && other.base < own.base + own.base_len
    }
}

impl Cache {
    fn acquire(&mut self, device: u32, handle: &IpcHandle) -> Result<Span> {
        if !is_live(handle) {
            self.close_idle(|entry| !is_live(&entry.handle));
            return Err(gone());
        }
        let known = self.index.get(&key(handle, device));
        if let Some(entry) = known.and_then(|addr| self.entries.get_mut(addr)) {
            self.stats.hits += 1;
            entry.users += 1;
            return Ok(entry.whole);
        }

        self.stats.misses += 1;
        self.close_idle(|entry| entry.clashes_with(handle) || !is_live(&entry.handle));
        let (kind, len) = (handle.kind, handle.base_len);
        // SAFETY: only `IpcHandle::new` writes a payload, and the caller checked whose it is.
        let map = || unsafe { kind.backend().open_ipc(device, handle.payload(), len) };
        let addr = map().or_else(|error| {
            if error.kind() == ErrorKind::Stale {
                return Err(error);
            }
            // Idle mappings may hold the address space or the descriptors that it needs.
            self.close_idle(|entry| entry.whole.kind == kind);
            map()
        })?;
        let whole = Span {
            kind,
            device,
            addr,
            len,
        };
        if let Some(held) = self.entries.get(&addr) {
            let error = already_open(held, handle);
            close(whole);
            return Err(error);
        }
        self.index.insert(key(handle, device), addr);
        let entry = Entry {
            handle: handle.clone(),
            whole,
            users: 1,
            last_used: 0,
        };
        self.entries.insert(addr, entry);
        Ok(whole)
    }

    fn release(&mut self, addr: usize) {
        self.clock += 1;
        if let Some(entry) = self.entries.get_mut(&addr) {
            entry.users -= 1;
            entry.last_used = self.clock;
            if entry.users == 0 {
                self.trim();
            }
        }
    }

    fn trim(&mut self) {
        let defaults = (DEFAULT_MAX_IDLE, DEFAULT_MAX_IDLE_BYTES);
        let (max_idle, max_bytes) = self.limits.unwrap_or(defaults);
        loop {
            let idle = self.entries.values().filter(|entry| entry.users == 0);
            let (count, bytes) = idle.clone().fold((0, 0), |(count, bytes), entry| {
                (count + 1, bytes + entry.whole.len as u64)
            });
            if count <= max_idle && bytes <= max_bytes {
                return;
            }
            let oldest = idle.map(|entry| entry.last_used).min();
            self.close_idle(|entry| Some(entry.last_used) == oldest);
        }
    }

    fn close_idle(&mut self, doomed: impl Fn(&Entry) -> bool) {
        self.entries.retain(|_, entry| {
            let keep = entry.users > 0 || !doomed(entry);
            if !keep {
                self.index.remove(&key(&entry.handle, entry.whole.device));
                close(entry.whole);
            }
            keep
        });
    }
}

fn is_live(handle: &IpcHandle) -> bool {
    handle.kind.backend().ipc_is_live(handle.payload())
}

fn close(whole: Span) {
    // SAFETY: no `PeerMapping` holds this reference to the mapping.
    if let Err(error) = unsafe { whole.kind.backend().close_ipc(PeerPtr::new(whole)) } {
        log::warn!("{error}");
    }
}

/// The driver answered with a mapping that is in use under another key.
fn already_open(held: &Entry, wanted: &IpcHandle) -> Error {
    let cause = match held.clashes_with(wanted) {
        true => "the peer's earlier allocation at that address is still open here",
        false => "the peer's allocation is already open for another device",
    };
    Error::new(ErrorKind::Busy, libc::EBUSY, cause).remedy("close that mapping first")
}
