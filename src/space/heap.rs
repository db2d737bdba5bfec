//! Cutting slots from arenas. Making or dropping an arena runs callbacks, so neither is done under
//! the lock.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::arena::Arena;
use super::bytes::Bytes;
use super::name::Space;
use super::pool::Pool;
use crate::hmem::Driver;
use crate::hmem::exclusive::Exclusive;
use crate::sys::sync::lock;
use crate::{Access, Domain, ErrorKind, Result};

type Arenas = Pool<Arc<Arena>>;

pub(super) struct Heap {
    /// Apart by rights, since a key reaches all of its arena.
    pools: Mutex<HashMap<(Space, Access), Arenas>>,
    /// So that threads which run out together add one arena, not one each.
    growth: Exclusive,
    pub(super) domain: Domain,
}

impl Heap {
    pub(super) fn new(domain: &Domain) -> Self {
        Self {
            pools: Mutex::default(),
            growth: Exclusive::default(),
            domain: domain.clone(),
        }
    }

    pub(super) fn allocate(
        &self,
        space: Space,
        len: usize,
        access: Access,
    ) -> Result<(Arc<Arena>, Bytes)> {
        let (arena, addr) = match self.with_pool(space, access, |pool| pool.take(len)) {
            Some(found) => found,
            None => self.grow(space, len, access)?,
        };
        let bytes = arena.bytes.part(addr - arena.bytes.addr, len)?;
        Ok((arena, bytes))
    }

    fn grow(&self, space: Space, len: usize, access: Access) -> Result<(Arc<Arena>, usize)> {
        // Opening a driver may wait for the dynamic loader, which other threads must not wait for.
        let device = space.device();
        let _driver = device.map(|device| Driver::open(device.kind)).transpose()?;
        // A callback cannot wait for the arena that is being made, and makes its own.
        let _growing = self.growth.begin();
        if let Some(found) = self.with_pool(space, access, |pool| pool.take(len)) {
            return Ok(found);
        }
        let (too_short, usual_len) = self.with_pool(space, access, |pool| {
            (pool.remove_spare(), pool.next_arena_len())
        });
        drop(too_short);
        let (mut arena_len, nics) = (usual_len.max(len), Vec::from_iter(self.domain.nics()));
        let arena = loop {
            match Arena::allocate(&self.domain, space, arena_len, access, &nics) {
                // Room for later slots must not be why this one is refused.
                Err(error) if error.kind() == ErrorKind::Limit && arena_len > len => {
                    arena_len = len.max(arena_len / 4)
                }
                made => break Arc::new(made?),
            }
        };
        let addr = self.with_pool(space, access, |pool| {
            pool.add(Arc::clone(&arena), arena.bytes.range(), len)
        });
        Ok((arena, addr))
    }

    pub(super) fn release(&self, arena: &Arena, bytes: Bytes) {
        let unwanted = self.with_pool(arena.space, arena.access, |pool| {
            pool.give(arena.bytes.addr, bytes.range())
        });
        drop(unwanted);
    }

    pub(super) fn trim(&self) {
        let spares: Vec<_> = (lock(&self.pools).values_mut())
            .filter_map(Pool::remove_spare)
            .collect();
        drop(spares);
    }

    /// The bytes in slots, and in arenas.
    pub(super) fn usage(&self, space: Space) -> (u64, u64) {
        let pools = lock(&self.pools);
        let of_space = pools.iter().filter(|((of, _), _)| *of == space);
        (of_space.map(|(_, pool)| pool.usage())).fold((0, 0), |sum, (used, reserved)| {
            (sum.0 + used as u64, sum.1 + reserved as u64)
        })
    }

    /// Runs `work` under the lock.
    fn with_pool<R>(&self, space: Space, access: Access, work: impl FnOnce(&mut Arenas) -> R) -> R {
        let granule = if space.device().is_some() { 256 } else { 64 };
        let mut pools = lock(&self.pools);
        let pool = pools.entry((space, access.with_implied()));
        work(pool.or_insert_with(|| Pool::new(granule)))
    }
}
