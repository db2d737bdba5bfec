//! An interval tree of regions that never allocates once it has reserved: a treap in one vector.
//!
//! It holds the retired regions that are still leased. In the index, any number of them at one
//! address would share a bucket, and slow every lookup there.

use std::io;
use std::ops::Range;

use super::region::{RegionId, overlap};

const NIL: u32 = u32::MAX;

struct Node {
    range: Range<usize>,
    /// The highest end in its subtree.
    reach: usize,
    id: RegionId,
    children: [u32; 2],
}

impl Node {
    fn key(&self) -> (usize, RegionId) {
        (self.range.start, self.id)
    }
}

fn priority(node: u32) -> u64 {
    let mixed = (u64::from(node) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

pub(crate) struct IntervalTree {
    nodes: Vec<Node>,
    root: u32,
    /// Unused nodes, linked through their first child.
    free: u32,
}

impl IntervalTree {
    pub(crate) fn new() -> Self {
        Self {
            nodes: Vec::new(),
            root: NIL,
            free: NIL,
        }
    }

    /// Makes room for this many regions at once.
    pub(crate) fn reserve(&mut self, regions: usize) -> io::Result<()> {
        Ok(self.nodes.try_reserve(regions - self.nodes.len())?)
    }

    pub(crate) fn insert(&mut self, id: RegionId, range: Range<usize>) {
        let node = Node {
            reach: range.end,
            range,
            id,
            children: [NIL; 2],
        };
        let (key, mut number) = (node.key(), self.free);
        if number == NIL {
            number = self.nodes.len() as u32;
            self.nodes.push(node);
        } else {
            self.free = std::mem::replace(&mut self.nodes[number as usize], node).children[0];
        }
        let [lower, higher] = self.split(self.root, key);
        let lower = self.join(lower, number);
        self.root = self.join(lower, higher);
    }

    /// Removes a region that is in the tree.
    pub(crate) fn remove(&mut self, id: RegionId, start: usize) {
        let [lower, rest] = self.split(self.root, (start, id));
        let [number, higher] = self.split(rest, (start, id + 1));
        self.nodes[number as usize].children[0] = std::mem::replace(&mut self.free, number);
        self.root = self.join(lower, higher);
    }

    pub(crate) fn overlapping(&self, range: &Range<usize>, visit: &mut impl FnMut(RegionId)) {
        self.search(self.root, range, visit);
    }

    fn search(&self, tree: u32, range: &Range<usize>, visit: &mut impl FnMut(RegionId)) {
        let Some(node) = self
            .nodes
            .get(tree as usize)
            .filter(|node| node.reach > range.start)
        else {
            return;
        };
        self.search(node.children[0], range, visit);
        if overlap(&node.range, range) {
            visit(node.id);
        }
        if node.range.start < range.end {
            self.search(node.children[1], range, visit);
        }
    }

    /// The trees of the keys below `key`, and of the rest.
    fn split(&mut self, tree: u32, key: (usize, RegionId)) -> [u32; 2] {
        let Some(node) = self.nodes.get(tree as usize) else {
            return [NIL; 2];
        };
        let side = usize::from(node.key() < key);
        let mut halves = self.split(node.children[side], key);
        halves[1 - side] = self.set_child(tree, side, halves[1 - side]);
        halves
    }

    fn join(&mut self, lower: u32, higher: u32) -> u32 {
        if lower == NIL || higher == NIL {
            lower.min(higher)
        } else if priority(lower) > priority(higher) {
            let child = self.join(self.nodes[lower as usize].children[1], higher);
            self.set_child(lower, 1, child)
        } else {
            let child = self.join(lower, self.nodes[higher as usize].children[0]);
            self.set_child(higher, 0, child)
        }
    }

    fn set_child(&mut self, parent: u32, side: usize, child: u32) -> u32 {
        self.nodes[parent as usize].children[side] = child;
        let node = &self.nodes[parent as usize];
        let children = node
            .children
            .iter()
            .filter_map(|&child| self.nodes.get(child as usize));
        let reach = children.fold(node.range.end, |reach, child| reach.max(child.reach));
        self.nodes[parent as usize].reach = reach;
        parent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_plain_list_finds() {
        let mut random = fastrand::Rng::with_seed(12);
        let (mut tree, mut list) = (IntervalTree::new(), vec![None::<Range<usize>>; 300]);
        for _ in 0..5_000 {
            let (id, start) = (random.u32(0..300), random.usize(0..200));
            let range = start..start + random.usize(1..40);
            match list[id as usize].take() {
                Some(old) => tree.remove(id, old.start),
                None => tree.insert(id, list[id as usize].insert(range.clone()).clone()),
            }
            let mut found = Vec::new();
            tree.overlapping(&range, &mut |id| found.push(id));
            found.sort_unstable();
            let overlaps = |&id: &u32| {
                list[id as usize]
                    .as_ref()
                    .is_some_and(|own| overlap(own, &range))
            };
            assert_eq!(found, Vec::from_iter((0..300).filter(overlaps)));
        }
        assert!(tree.nodes.len() <= 300);
    }
}
