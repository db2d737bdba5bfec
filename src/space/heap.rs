//! Cutting slots from arenas.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Arena, Bytes, FreeList, Space};
use crate::sys::sync::lock;
use crate::{Access, Domain, ErrorKind, Result};

/// A new arena is twice as long as its like together, within these bounds.
const FIRST_ARENA: usize = 1 << 20;
const LARGEST_ARENA: usize = 64 << 20;

struct Shelf {
    arena: Arc<Arena>,
    free: FreeList,
}

impl Shelf {
    fn take(&mut self, len: usize) -> Option<(Arc<Arena>, Bytes)> {
        let whole = self.arena.bytes;
        let bytes = whole.part(self.free.take(len)? - whole.addr, len).ok()?;
        Some((Arc::clone(&self.arena), bytes))
    }

    fn is_empty(&self) -> bool {
        self.free.used() == 0
    }
}

pub(super) struct Heap {
    /// Apart by rights, since a key reaches all of its arena.
    shelves: Mutex<HashMap<(Space, Access), Vec<Shelf>>>,
    pub(super) domain: Domain,
}

impl Heap {
    pub(super) fn new(domain: &Domain) -> Self {
        Self {
            shelves: Mutex::default(),
            domain: domain.clone(),
        }
    }

    pub(super) fn allocate(
        &self,
        space: Space,
        len: usize,
        access: Access,
    ) -> Result<(Arc<Arena>, Bytes)> {
        let mut all = lock(&self.shelves);
        let shelves = all.entry((space, access)).or_default();
        if let Some(found) = shelves.iter_mut().rev().find_map(|shelf| shelf.take(len)) {
            return Ok(found);
        }
        shelves.retain(|shelf| !shelf.is_empty());
        let reserved: usize = shelves.iter().map(|shelf| shelf.arena.bytes.len).sum();
        let mut size = reserved
            .saturating_mul(2)
            .clamp(FIRST_ARENA, LARGEST_ARENA)
            .max(len);
        let nics: Vec<_> = self.domain.nics().collect();
        let arena = loop {
            match Arena::allocate(&self.domain, space, size, access, &nics) {
                // Room for later slots must not be why this one is refused.
                Err(error) if error.kind() == ErrorKind::Limit && size > len => {
                    size = len.max(size / 4)
                }
                made => break Arc::new(made?),
            }
        };
        let granule = if space.device().is_some() { 256 } else { 64 };
        let free = FreeList::new(arena.bytes.range(), granule);
        let mut shelf = Shelf { arena, free };
        let found = shelf.take(len).expect("the arena was made to hold it");
        shelves.push(shelf);
        Ok(found)
    }

    pub(super) fn release(&self, arena: &Arc<Arena>, bytes: Bytes) {
        let mut all = lock(&self.shelves);
        let shelves = all.entry((arena.space, arena.access)).or_default();
        let Some(at) = shelves
            .iter()
            .rposition(|shelf| Arc::ptr_eq(&shelf.arena, arena))
        else {
            return;
        };
        shelves[at].free.give(bytes.addr, bytes.len);
        // One empty arena stays, so that allocating and freeing in a loop registers nothing.
        let spares = || shelves.iter().filter(|shelf| shelf.is_empty()).count();
        if shelves[at].is_empty() && (arena.bytes.len > LARGEST_ARENA || spares() > 1) {
            shelves.remove(at);
        }
    }

    pub(super) fn trim(&self) {
        for shelves in lock(&self.shelves).values_mut() {
            shelves.retain(|shelf| !shelf.is_empty());
        }
    }

    /// The bytes in slots, and in arenas.
    pub(super) fn usage(&self, space: Space) -> (u64, u64) {
        let all = lock(&self.shelves);
        let shelves = all
            .values()
            .flatten()
            .filter(|shelf| shelf.arena.space == space);
        shelves.fold((0, 0), |(used, reserved), shelf| {
            (
                used + shelf.free.used() as u64,
                reserved + shelf.arena.bytes.len as u64,
            )
        })
    }
}
