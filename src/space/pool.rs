//! The books of the arenas that have one space and one set of rights.
//!
//! A pool lives under the heap's lock, so it never makes or drops an arena. It is generic over the
//! arena so that it cannot reach the domain, and hands back each one that it gives up.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::free_list::FreeList;

/// A new arena is twice as long as the pool's others together, within these bounds.
const FIRST_ARENA: usize = 1 << 20;
const LARGEST_ARENA: usize = 64 << 20;

struct Entry<A> {
    arena: A,
    len: usize,
    free: FreeList,
}

pub(super) struct Pool<A> {
    by_start: HashMap<usize, Entry<A>>,
    /// Each arena's longest gap, and its start.
    by_gap: BTreeSet<(usize, usize)>,
    /// The one empty arena, kept so that allocating and freeing in a loop registers nothing.
    spare: Option<usize>,
    granule: usize,
    used: usize,
    reserved: usize,
}

impl<A: Clone> Pool<A> {
    pub(super) fn new(granule: usize) -> Self {
        Self {
            by_start: HashMap::new(),
            by_gap: BTreeSet::new(),
            spare: None,
            granule,
            used: 0,
            reserved: 0,
        }
    }

    /// The bytes in slots, and in arenas.
    pub(super) fn usage(&self) -> (usize, usize) {
        (self.used, self.reserved)
    }

    pub(super) fn next_arena_len(&self) -> usize {
        (self.reserved.saturating_mul(2)).clamp(FIRST_ARENA, LARGEST_ARENA)
    }

    /// An arena that has room, and the address of `len` bytes in it.
    pub(super) fn take(&mut self, len: usize) -> Option<(A, usize)> {
        let rounded = len.max(1).checked_next_multiple_of(self.granule)?;
        let &(_, start) = self.by_gap.range((rounded, 0)..).next()?;
        self.spare.take_if(|spare| *spare == start);
        self.change(start, |entry| {
            (entry.free.take(len)).map(|addr| (entry.arena.clone(), addr))
        })
    }

    /// Adds an arena, and gives the address of its first slot, of `len` bytes.
    pub(super) fn add(&mut self, arena: A, range: Range<usize>, len: usize) -> usize {
        let (start, arena_len) = (range.start, range.len());
        let entry = Entry {
            arena,
            len: arena_len,
            free: FreeList::new(range, self.granule),
        };
        self.reserved += arena_len;
        self.by_start.insert(start, entry);
        (self.change(start, |entry| entry.free.take(len))).expect("the arena was made to hold it")
    }

    /// Frees a slot of the arena at `start`, and gives up that arena if it is no longer wanted.
    #[must_use = "drop the arena after unlocking"]
    pub(super) fn give(&mut self, start: usize, slot: Range<usize>) -> Option<A> {
        let (used, len) = self.change(start, |entry| {
            entry.free.give(slot.start, slot.len());
            (entry.free.used(), entry.len)
        });
        if used > 0 {
            return None;
        }
        if len > LARGEST_ARENA || self.spare.is_some() {
            return self.remove(start);
        }
        self.spare = Some(start);
        None
    }

    #[must_use = "drop the arena after unlocking"]
    pub(super) fn remove_spare(&mut self) -> Option<A> {
        self.spare.take().and_then(|start| self.remove(start))
    }

    fn remove(&mut self, start: usize) -> Option<A> {
        let entry = self.by_start.remove(&start)?;
        self.by_gap.remove(&(entry.free.longest_gap(), start));
        self.reserved -= entry.len;
        Some(entry.arena)
    }

    /// Changes one arena's free list, and keeps the index and the total true.
    fn change<R>(&mut self, start: usize, change: impl FnOnce(&mut Entry<A>) -> R) -> R {
        let entry = (self.by_start.get_mut(&start)).expect("an arena stays while it has slots");
        self.by_gap.remove(&(entry.free.longest_gap(), start));
        self.used -= entry.free.used();
        let result = change(entry);
        self.used += entry.free.used();
        self.by_gap.insert((entry.free.longest_gap(), start));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_arena_is_handed_back_once_it_is_empty() {
        const ARENA: usize = 4096;
        let (mut pool, mut random) = (Pool::new(64), fastrand::Rng::with_seed(3));
        let (mut slots, mut arenas, mut next) = (Vec::new(), BTreeSet::new(), 0);
        for step in 0..6000 {
            if step < 3000 && random.u8(..3) > 0 {
                let len = random.usize(1..=ARENA);
                let (start, addr) = pool.take(len).unwrap_or_else(|| {
                    next += ARENA;
                    arenas.insert(next);
                    (next, pool.add(next, next..next + ARENA, len))
                });
                assert!(arenas.contains(&start) && start <= addr && addr + len <= start + ARENA);
                slots.push((start, addr..addr + len));
            } else if !slots.is_empty() {
                let (start, slot) = slots.swap_remove(random.usize(..slots.len()));
                if let Some(gone) = pool.give(start, slot) {
                    assert!(arenas.remove(&gone) && slots.iter().all(|slot| slot.0 != gone));
                }
            }
            let used = slots.iter().map(|slot| slot.1.len().next_multiple_of(64));
            assert_eq!(pool.usage(), (used.sum(), arenas.len() * ARENA));
        }
        assert_eq!(Vec::from_iter(pool.remove_spare()), Vec::from_iter(arenas));
    }
}
