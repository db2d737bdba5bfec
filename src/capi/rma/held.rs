//! The slots and segments that C callers hold. They go by numbers that are never used again, so
//! that one which is gone is an error rather than a dangling pointer.

use std::collections::{BTreeMap, HashMap};
use std::sync::RwLock;

use crate::rma::{Memory, Segment};
use crate::space::{Bytes, Slot};
use crate::sys::fork::PerProcess;
use crate::sys::sync::{read_lock, write_lock};
use crate::{Error, ErrorKind, Result};

static HELD: PerProcess<RwLock<Held>> = PerProcess::new();

pub(super) enum Thing {
    Slot(Slot),
    Segment(Segment),
}

/// Address, length and number.
type Place = (usize, usize, u64);

#[derive(Default)]
pub(super) struct Held {
    by_place: BTreeMap<Place, Thing>,
    places: HashMap<u64, Place>,
    made: u64,
}

impl Thing {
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

pub(super) fn read() -> crate::sys::sync::ReadGuard<'static, Held> {
    read_lock(HELD.get())
}

pub(super) fn keep(thing: Thing) -> u64 {
    let mut held = write_lock(HELD.get());
    held.made += 1;
    let place @ (.., number) = (thing.slot().addr(), thing.slot().len(), held.made);
    held.places.insert(number, place);
    held.by_place.insert(place, thing);
    number
}

/// Ends a thing, if `check` lets it.
pub(super) fn end(number: u64, check: impl FnOnce(&Thing) -> Result<()>) -> Result<()> {
    let mut held = write_lock(HELD.get());
    check(held.get(number)?)?;
    let thing = held
        .places
        .remove(&number)
        .and_then(|place| held.by_place.remove(&place));
    // Deregistering is slow, and transfers need the table.
    drop(held);
    drop(thing);
    Ok(())
}

impl Held {
    pub(super) fn get(&self, number: u64) -> Result<&Thing> {
        let found = self
            .places
            .get(&number)
            .and_then(|place| self.by_place.get(place));
        found.ok_or_else(|| match (1..=self.made).contains(&number) {
            true => {
                let cause =
                    format!("slot or segment {number} was freed, deregistered or destroyed");
                Error::new(ErrorKind::Stale, libc::ESTALE, cause).remedy("make another")
            }
            false => Error::invalid(format!("this process has made no slot or segment {number}"))
                .remedy("create it first"),
        })
    }

    /// The local side of a transfer. Within a slot or a segment, it has their keys and makes them busy.
    pub(super) fn memory(&self, addr: usize, len: usize, writes: bool) -> Result<Memory> {
        let nearest = self
            .by_place
            .range(..=(addr, usize::MAX, u64::MAX))
            .next_back();
        if let Some(slot) = nearest.map(|(_, thing)| thing.slot())
            && slot.bytes().range().contains(&addr)
        {
            match slot.bytes().part(addr - slot.addr(), len) {
                Ok(bytes) if !writes || slot.arena().is_writable() => {
                    return Ok(Memory {
                        bytes,
                        slot: Some(slot.share()),
                    });
                }
                Err(error) if slot.is_owned() => {
                    return Err(error.context("in the local slot or segment"));
                }
                // The caller's own memory may go on past its slot, and allow more.
                _ => {}
            }
        }
        Bytes::locate(addr, len).map(Memory::from)
    }
}
