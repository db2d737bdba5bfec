//! The books of the opened IPC handles. They live under a lock, and so call no driver.
//!
//! A mapping is found by its owner and the allocation's address *and identity*, never by the
//! driver's handle, whose bytes may repeat after a free.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::handle::IpcHandle;
use crate::hmem::pointer::Span;

/// The most mappings, and bytes, that stay idle.
const DEFAULT_LIMITS: (usize, u64) = (256, 16 << 30);

/// Owner, base address, identity, kind, and the device that it is open for.
type Key = (u64, usize, u64, u32, u32);

fn key(handle: &IpcHandle, device: u32) -> Key {
    let kind = handle.kind.to_raw();
    (handle.owner, handle.base, handle.id, kind, device)
}

/// A peer's whole allocation, as a driver mapped it.
pub(super) struct Mapped {
    pub handle: IpcHandle,
    pub whole: Span,
}

struct Entry {
    mapped: Arc<Mapped>,
    users: usize,
    /// Its key in `idle`, while it has no user.
    idle_since: u64,
}

#[derive(Default)]
pub(super) struct Table {
    /// By their address in this process.
    entries: BTreeMap<usize, Entry>,
    /// The same addresses, by what the handle says.
    by_handle: BTreeMap<Key, usize>,
    /// Those with no user, oldest first.
    idle: BTreeMap<u64, Arc<Mapped>>,
    idle_bytes: u64,
    clock: u64,
    limits: Option<(usize, u64)>,
    /// Evicted, and still to be closed.
    pub evicted: Vec<Span>,
    pub hits: u64,
    pub misses: u64,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn holding(&self, addr: usize) -> Option<Arc<Mapped>> {
        let (start, entry) = self.entries.range(..=addr).next_back()?;
        (addr - start < entry.mapped.whole.len).then(|| Arc::clone(&entry.mapped))
    }

    pub(super) fn idle(&self) -> Vec<Arc<Mapped>> {
        self.idle.values().cloned().collect()
    }

    /// Adds a user to the handle's mapping, if it has one.
    pub(super) fn acquire(&mut self, handle: &IpcHandle, device: u32) -> Option<Span> {
        let addr = self.by_handle.get(&key(handle, device))?;
        let entry = self.entries.get_mut(addr)?;
        if self.idle.remove(&entry.idle_since).is_some() {
            self.idle_bytes -= entry.mapped.whole.len as u64;
        }
        entry.users += 1;
        self.hits += 1;
        Some(entry.mapped.whole)
    }

    /// Adds a mapping that has one user.
    pub(super) fn insert(&mut self, mapped: Mapped) {
        let Span { addr, device, .. } = mapped.whole;
        self.by_handle.insert(key(&mapped.handle, device), addr);
        let entry = Entry {
            mapped: Arc::new(mapped),
            users: 1,
            idle_since: 0,
        };
        self.entries.insert(addr, entry);
    }

    pub(super) fn release(&mut self, addr: usize) {
        let Some(entry) = self.entries.get_mut(&addr) else {
            return;
        };
        entry.users -= 1;
        if entry.users == 0 {
            self.clock += 1;
            entry.idle_since = self.clock;
            self.idle.insert(self.clock, Arc::clone(&entry.mapped));
            self.idle_bytes += entry.mapped.whole.len as u64;
            self.trim();
        }
    }

    pub(super) fn set_limits(&mut self, max_idle: usize, max_idle_bytes: u64) {
        self.limits = Some((max_idle, max_idle_bytes));
        self.trim();
    }

    fn trim(&mut self) {
        let (max_idle, max_bytes) = self.limits.unwrap_or(DEFAULT_LIMITS);
        while (self.idle.len() > max_idle || self.idle_bytes > max_bytes)
            && let Some(oldest) = self.idle.values().next().cloned()
        {
            self.evict_if_idle(&oldest);
        }
    }

    pub(super) fn evict_if_idle(&mut self, mapped: &Arc<Mapped>) {
        let whole = mapped.whole;
        if let Some(entry) = self.entries.get(&whole.addr)
            && Arc::ptr_eq(&entry.mapped, mapped)
            && self.idle.remove(&entry.idle_since).is_some()
        {
            self.idle_bytes -= whole.len as u64;
            self.entries.remove(&whole.addr);
            self.by_handle.remove(&key(&mapped.handle, whole.device));
            self.evicted.push(whole);
        }
    }
}
