//! The slots and segments that C callers hold. They go by numbers that are never used again, so
//! that one which is gone is an error rather than a dangling pointer.
//!
//! The table's lock never leaves this file, and nothing is dropped, registered or classified under it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, RwLock};
use std::thread;

use crate::callback::in_callback;
use crate::rma::{LocalMemory, Segment};
use crate::space::{Bytes, Slot};
use crate::sys::fork::PerProcess;
use crate::sys::sync::{read_lock, write_lock};
use crate::{Error, ErrorKind, Result};

static TABLE: PerProcess<RwLock<Table>> = PerProcess::new();

/// What a number names.
pub(super) enum Object {
    Slot(Slot),
    Segment(Segment),
}

impl Object {
    pub(super) fn slot(&self) -> &Slot {
        match self {
            Self::Slot(slot) => slot,
            Self::Segment(segment) => segment,
        }
    }

    pub(super) fn segment(&self) -> Result<&Segment> {
        match self {
            Self::Segment(segment) => Ok(segment),
            Self::Slot(_) => Err(Error::invalid("that is a slot, not a segment")
                .remedy("make one with pinfold_segment_create")),
        }
    }
}

/// An object's address, length and number.
type Position = (usize, usize, u64);

#[derive(Default)]
struct Table {
    by_number: HashMap<u64, Arc<Object>>,
    /// Objects whose memory pinfold allocated. No two overlap, and empty ones are left out.
    owned: BTreeMap<Position, Arc<Object>>,
    /// The others may nest, so they are kept by the bit length of their size. That bounds how far
    /// below an address one that holds it can start.
    borrowed: BTreeMap<u32, BTreeMap<Position, Arc<Object>>>,
    last_number: u64,
}

impl Table {
    fn get(&self, number: u64) -> Result<&Arc<Object>> {
        let found = self.by_number.get(&number);
        found.ok_or_else(|| match (1..=self.last_number).contains(&number) {
            true => {
                let cause =
                    format!("slot or segment {number} was freed, deregistered or destroyed");
                Error::new(ErrorKind::Stale, libc::ESTALE, cause).remedy("make another")
            }
            false => Error::invalid(format!("this process has made no slot or segment {number}"))
                .remedy("create it first"),
        })
    }

    fn index_of(&mut self, slot: &Slot) -> Option<&mut BTreeMap<Position, Arc<Object>>> {
        let bits = slot.len().checked_ilog2()? + 1;
        Some(match slot.is_owned() {
            true => &mut self.owned,
            false => self.borrowed.entry(bits).or_default(),
        })
    }

    /// The allocated slot that holds the byte at `addr`.
    fn owned_at(&self, addr: usize) -> Option<&Slot> {
        let (_, nearest) = self
            .owned
            .range(..=(addr, usize::MAX, u64::MAX))
            .next_back()?;
        Some(nearest.slot()).filter(|slot| slot.bytes().range().contains(&addr))
    }

    /// Of the registered slots that hold these bytes with these rights, the one that starts last.
    fn borrowed_around(&self, addr: usize, len: usize, writes: bool) -> Option<&Slot> {
        let fits = |&(&(start, size, _), object): &(&Position, &Arc<Object>)| {
            size.saturating_sub(addr - start) >= len.max(1)
                && (!writes || object.slot().arena().is_writable())
        };
        let last_of_each_size = self.borrowed.iter().filter_map(|(&bits, objects)| {
            let longest = usize::MAX >> (usize::BITS - bits);
            let lowest = addr.saturating_sub(longest.checked_sub(len)?);
            objects
                .range((lowest, 0, 0)..=(addr, usize::MAX, u64::MAX))
                .rfind(fits)
        });
        let (_, object) = last_of_each_size.max_by_key(|&(position, _)| position)?;
        Some(object.slot())
    }
}

pub(super) fn insert(object: Object) -> u64 {
    let (object, mut table) = (Arc::new(object), write_lock(TABLE.get()));
    table.last_number += 1;
    let (slot, number) = (object.slot(), table.last_number);
    if let Some(index) = table.index_of(slot) {
        index.insert((slot.addr(), slot.len(), number), Arc::clone(&object));
    }
    table.by_number.insert(number, object);
    number
}

/// For a short query, which [`remove`] waits for.
pub(super) fn get(number: u64) -> Result<Arc<Object>> {
    read_lock(TABLE.get()).get(number).cloned()
}

/// For longer work, during which the object is busy.
pub(super) fn share(number: u64) -> Result<Slot> {
    Ok(read_lock(TABLE.get()).get(number)?.slot().share())
}

/// Ends an object, if `check` lets it. `check` runs under the lock, so it only reads the object.
pub(super) fn remove(number: u64, check: impl FnOnce(&Object) -> Result<()>) -> Result<()> {
    let mut table = write_lock(TABLE.get());
    check(table.get(number)?)?;
    let object = table.by_number.remove(&number).expect("it was just found");
    let slot = object.slot();
    if let Some(index) = table.index_of(slot) {
        index.remove(&(slot.addr(), slot.len(), number));
    }
    drop(table);
    // Its keys must be dead on return, so this thread has to be the last that holds it.
    while Arc::strong_count(&object) > 1 && !in_callback() {
        thread::yield_now();
    }
    Ok(())
}

/// The local side of a transfer. Within a slot or a segment, it has their keys and makes them busy.
///
/// # Safety
/// As for [`Source::from_raw`](crate::rma::Source::from_raw).
pub(super) unsafe fn local_memory(addr: usize, len: usize, writes: bool) -> Result<LocalMemory> {
    let table = read_lock(TABLE.get());
    let owned = table.owned_at(addr).map(Slot::share);
    let borrowed = table.borrowed_around(addr, len, writes).map(Slot::share);
    drop(table);
    let part = |slot: &Slot| slot.bytes().part(addr - slot.addr(), len);
    let bytes = match owned.as_ref().or(borrowed.as_ref()) {
        Some(slot) => part(slot).map_err(|error| error.context("in the local slot or segment"))?,
        None => Bytes::locate(addr, len)?,
    };
    let (slot, owner) = match borrowed {
        Some(_) => (borrowed, owned),
        None => (owned, None),
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { LocalMemory::promised(bytes, slot, owner) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rma::MemoryKind;
    use crate::space::{Space, Spaces};
    use crate::{Access, Config, Domain};

    #[test]
    fn a_slot_inside_a_segment_does_not_hide_it_from_a_transfer() {
        let domain = Domain::open(&Config::default()).unwrap();
        let kind = MemoryKind::new(&domain, Space::Host).unwrap();
        let mut own = vec![0u8; 8192];
        // SAFETY: the memory outlives the segment, and is never touched.
        let borrowing = unsafe { kind.at(own.as_mut_ptr(), own.len()) };
        for segment in [kind.allocate(8192), borrowing].map(Result::unwrap) {
            let (start, is_owned) = (segment.addr(), segment.is_owned());
            // SAFETY: as above.
            let inner = unsafe {
                Spaces::new(&domain).register((start + 64) as _, 64, Access::LOCAL_WRITE)
            };
            let [segment, inner] =
                [Object::Segment(segment), Object::Slot(inner.unwrap())].map(insert);
            let destroy = || remove(segment, |object| object.segment()?.check_idle());
            let deregister = || remove(inner, |object| object.slot().check_release(false, 1));
            // SAFETY: no transfer is started.
            let side = |offset, len| unsafe { local_memory(start + offset, len, true) }.unwrap();

            let within = side(64, 8);
            assert_eq!(deregister().unwrap_err().errno(), libc::EBUSY);
            if is_owned {
                assert_eq!(destroy().unwrap_err().errno(), libc::EBUSY);
            }
            drop(within);
            for (offset, len) in [(4096, 100), (100, 100), (8191, 1)] {
                let _beyond = side(offset, len);
                assert_eq!(destroy().unwrap_err().errno(), libc::EBUSY);
            }
            deregister().and_then(|()| destroy()).unwrap();
        }
    }
}
