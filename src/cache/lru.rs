//! The order of eviction, with a second chance: a region that was hit since its last turn goes to
//! the back.

use std::io;

use super::region::{NO_REGION, RegionId};

#[derive(Clone, Copy, Default)]
struct Node {
    older: RegionId,
    newer: RegionId,
    was_hit: bool,
}

/// The cached regions that are not known to be held.
pub(super) struct Lru {
    nodes: Vec<Node>,
    oldest: RegionId,
    newest: RegionId,
    len: usize,
}

impl Lru {
    pub(super) fn new() -> Self {
        Self {
            nodes: Vec::new(),
            oldest: NO_REGION,
            newest: NO_REGION,
            len: 0,
        }
    }

    /// Makes room for regions with numbers below `bound`.
    pub(super) fn reserve(&mut self, bound: usize) -> io::Result<()> {
        self.nodes.try_reserve(bound - self.nodes.len())?;
        self.nodes.resize(bound, Node::default());
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push_newest(&mut self, id: RegionId) {
        self.insert(self.newest, id, NO_REGION);
    }

    pub(super) fn push_oldest(&mut self, id: RegionId) {
        self.insert(NO_REGION, id, self.oldest);
    }

    fn insert(&mut self, older: RegionId, id: RegionId, newer: RegionId) {
        self.join(older, id);
        self.join(id, newer);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, id: RegionId) {
        let Node { older, newer, .. } = self.nodes[id as usize];
        self.join(older, newer);
        self.len -= 1;
    }

    fn join(&mut self, older: RegionId, newer: RegionId) {
        match older {
            NO_REGION => self.oldest = newer,
            _ => self.nodes[older as usize].newer = newer,
        }
        match newer {
            NO_REGION => self.newest = older,
            _ => self.nodes[newer as usize].older = older,
        }
    }

    pub(super) fn set_was_hit(&mut self, id: RegionId, was_hit: bool) {
        self.nodes[id as usize].was_hit = was_hit;
    }

    /// The region to evict next, which stays in the list. Those that `may_stay` get their second chance.
    pub(super) fn victim(&mut self, may_stay: impl Fn(RegionId) -> bool) -> Option<RegionId> {
        while self.len > 0 {
            let id = self.oldest;
            if !(std::mem::take(&mut self.nodes[id as usize].was_hit) && may_stay(id)) {
                return Some(id);
            }
            self.remove(id);
            self.push_newest(id);
        }
        None
    }
}
