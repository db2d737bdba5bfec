//! The team's registered memory: bounce buffers that links share, and some for each link alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::rma::area::Area;
use crate::space::{Arena, FreeList};
use crate::sys::sync::lock;
use crate::{Domain, Error, Nic, Result};

/// The most that goes through one buffer.
pub(super) const CHUNK: usize = 64 << 10;
const GRANULE: usize = 64;
pub(super) const LINK_BYTES: usize = 32 << 10;
/// For each NIC, this many links need no registration of their own.
const RESERVED_LINKS: usize = 8;

/// One link's memory. Dropping it may deregister, so no lock may be held.
pub(super) struct LinkMemory {
    pub(super) area: Area,
    /// If it is of the reserve: where it goes back to, and its offset.
    reserve: Option<(Arc<Reserve>, usize)>,
    _own: Option<Arena>,
}

impl Drop for LinkMemory {
    fn drop(&mut self) {
        if let Some((reserve, offset)) = &self.reserve {
            lock(&reserve.free).push(*offset);
        }
    }
}

/// The pool's arena, and those parts of it that are kept for links.
pub(super) struct Reserve {
    free: Mutex<Vec<usize>>,
    areas: BTreeMap<Nic, Area>,
    arena: Arena,
}

impl Reserve {
    /// It may register, so no lock may be held.
    pub(super) fn link_memory(self: &Arc<Self>, nic: Nic) -> Result<LinkMemory> {
        let free = lock(&self.free).pop();
        if let Some(offset) = free {
            return Ok(LinkMemory {
                area: self.areas[&nic].part(offset, LINK_BYTES),
                reserve: Some((Arc::clone(self), offset)),
                _own: None,
            });
        }
        let arena = Area::allocate(&self.arena.domain, &[nic], LINK_BYTES)?;
        Ok(LinkMemory {
            area: Area::of(&arena, nic)?,
            reserve: None,
            _own: Some(arena),
        })
    }
}

pub(super) struct Buffer {
    pub(super) area: Area,
    home: Home,
}

enum Home {
    /// At this offset.
    Pool(usize),
    Link(Arc<LinkMemory>),
}

impl Buffer {
    pub(super) fn of_link(area: Area, memory: &Arc<LinkMemory>) -> Self {
        let home = Home::Link(Arc::clone(memory));
        Self { area, home }
    }

    /// How many of the pool's bytes it has.
    pub(super) fn borrowed(&self) -> usize {
        match self.home {
            Home::Pool(_) => self.area.len(),
            Home::Link(_) => 0,
        }
    }
}

pub(super) struct Pool {
    free: FreeList,
    capacity: usize,
    reserve: Arc<Reserve>,
}

impl Pool {
    pub(super) fn new(domain: &Domain, nics: &[Nic], bounce_bytes: usize) -> Result<Self> {
        if bounce_bytes < 4 * CHUNK {
            return Err(Error::invalid(format!(
                "{bounce_bytes} bytes of bounce buffers are too few"
            ))
            .remedy(format!("give at least {}", 4 * CHUNK)));
        }
        let (capacity, links) = (
            bounce_bytes / GRANULE * GRANULE,
            nics.len() * RESERVED_LINKS,
        );
        let arena = Area::allocate(domain, nics, capacity.saturating_add(links * LINK_BYTES))
            .map_err(|error| error.context("cannot make the bounce buffers"))?;
        let area = |&nic: &Nic| Ok((nic, Area::of(&arena, nic)?));
        let reserve = Reserve {
            free: Mutex::new(
                (0..links)
                    .map(|link| capacity + link * LINK_BYTES)
                    .collect(),
            ),
            areas: nics.iter().map(area).collect::<Result<_>>()?,
            arena,
        };
        Ok(Self {
            free: FreeList::new(0..capacity, GRANULE),
            capacity,
            reserve: Arc::new(reserve),
        })
    }

    pub(super) fn reserve(&self) -> Arc<Reserve> {
        Arc::clone(&self.reserve)
    }

    /// A link that has `borrowed` bytes gets more only while as many are left for the others.
    pub(super) fn take(&mut self, nic: Nic, len: usize, borrowed: usize) -> Option<Buffer> {
        let is_fair = borrowed + len <= self.capacity - self.free.used();
        let offset = is_fair.then(|| self.free.take(len)).flatten()?;
        Some(Buffer {
            area: self.reserve.areas[&nic].part(offset, len),
            home: Home::Pool(offset),
        })
    }

    /// Gives the memory of a link that has been closed, if this was the last of it.
    pub(super) fn give(&mut self, buffer: Buffer) -> Option<LinkMemory> {
        match buffer.home {
            Home::Pool(offset) => {
                self.free.give(offset, buffer.area.len());
                None
            }
            Home::Link(memory) => Arc::into_inner(memory),
        }
    }
}
