//! Which addresses are watched, and by which descriptor.
//!
//! A watched mapping does not merge with its neighbours, so each range here can cost the process
//! two mappings. The list never grows past its capacity, which bounds that cost, and lets the
//! reader change it without allocating.

use std::collections::TryReserveError;
use std::ops::Range;

use super::descriptors::DescriptorSet;

/// The ranges cost at most a tenth of `vm.max_map_count`.
const SHARE: usize = 2 * 10;
/// Inserting moves the rest of the list.
const MOST: usize = 1 << 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) range: Range<usize>,
    /// None once it has been given up. Its ends may still not merge, so it still counts.
    pub(super) descriptor: Option<u8>,
    /// A hole was cut beside it. What replaces it may not merge with what has filled the hole.
    is_fragment: bool,
}

/// In order of address, and disjoint.
#[derive(Default)]
pub(super) struct Ranges {
    entries: Vec<Entry>,
    capacity: usize,
    /// Where the search for a range that was given up, and has no seam left, goes on.
    next_to_check: usize,
}

impl Ranges {
    pub(super) fn new(most_mappings: usize) -> Result<Self, TryReserveError> {
        let (mut entries, capacity) = (Vec::new(), MOST.min(most_mappings / SHARE));
        entries.try_reserve_exact(capacity)?;
        Ok(Self {
            entries,
            capacity,
            next_to_check: 0,
        })
    }

    /// Whether the mapping at `addr` may be watched. One that is listed may take the last of the room.
    pub(super) fn has_room_at(&self, addr: usize) -> bool {
        self.has_room() || self.can_set() && !self.overlapping(&(addr..addr + 1)).is_empty()
    }

    fn can_set(&self) -> bool {
        self.entries.len() + 2 <= self.capacity
    }

    /// Whether a new mapping may be watched. The rest of the capacity is for holes in old ones.
    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.capacity - self.capacity / 8
    }

    fn positions(&self, range: &Range<usize>) -> Range<usize> {
        let first = self
            .entries
            .partition_point(|entry| entry.range.end <= range.start);
        first..first + self.entries[first..].partition_point(|entry| entry.range.start < range.end)
    }

    pub(super) fn overlapping(&self, range: &Range<usize>) -> &[Entry] {
        &self.entries[self.positions(range)]
    }

    pub(super) fn descriptor_at(&self, addr: usize) -> Option<u8> {
        self.overlapping(&(addr..addr.saturating_add(1)))
            .first()?
            .descriptor
    }

    pub(super) fn descriptors_under(&self, range: &Range<usize>) -> DescriptorSet {
        let numbers = self
            .overlapping(range)
            .iter()
            .filter_map(|entry| entry.descriptor);
        numbers.fold(0, |set, number| set | 1 << number)
    }

    /// Takes from `rest` the next part that an event of this descriptor can concern.
    ///
    /// What another descriptor watches has events of its own. It may also be a new mapping, since
    /// `munmap` frees an address before it raises its event.
    pub(super) fn next_part_for(
        &self,
        descriptor: u8,
        rest: &mut Range<usize>,
    ) -> Option<Range<usize>> {
        while rest.start < rest.end {
            let is_others = |entry: &&Entry| entry.descriptor.is_some_and(|own| own != descriptor);
            let other = self.overlapping(rest).iter().find(is_others);
            let other = other.map_or(rest.end..rest.end, |entry| entry.range.clone());
            let part = std::mem::replace(&mut rest.start, other.end)..other.start;
            if !part.is_empty() {
                return Some(part);
            }
        }
        None
    }

    pub(super) fn give_up_all(&mut self) {
        self.entries
            .iter_mut()
            .for_each(|entry| entry.descriptor = None);
    }

    /// As [`Self::remove`], but the last of a watched fragment is given up, and so still counts.
    pub(super) fn note_unmapped(&mut self, range: &Range<usize>) -> Option<Entry> {
        let positions = self.positions(range);
        match &mut self.entries[positions] {
            [only] if only.is_fragment && only.range == *range && only.descriptor.is_some() => {
                only.descriptor = None;
                None
            }
            _ => self.remove(range),
        }
    }

    /// The entries under `range`, if they leave no gap in it.
    pub(super) fn covering(&self, range: &Range<usize>) -> Option<&[Entry]> {
        let entries = self.overlapping(range);
        let is_whole = entries.first()?.range.start <= range.start
            && range.end <= entries.last()?.range.end
            && entries
                .windows(2)
                .all(|pair| pair[0].range.end == pair[1].range.start);
        is_whole.then_some(entries)
    }

    /// Takes `range` out. If that would split an entry and there is no room, the entry is given
    /// up instead, and returned as it was.
    fn remove(&mut self, range: &Range<usize>) -> Option<Entry> {
        let positions = self.positions(range);
        let entries = &self.entries[positions.clone()];
        let (first, last) = (entries.first()?, entries.last()?);
        let below = Entry {
            range: first.range.start..range.start,
            ..*first
        };
        let above = Entry {
            range: range.end..last.range.end,
            ..*last
        };
        let is_split = entries.len() == 1 && !below.range.is_empty() && !above.range.is_empty();
        if is_split && (self.entries.len() == self.capacity || first.descriptor.is_none()) {
            let was = first.clone();
            self.entries[positions.start].descriptor = None;
            return Some(was);
        }
        self.entries.drain(positions.clone());
        for mut rest in [above, below]
            .into_iter()
            .filter(|rest| !rest.range.is_empty())
        {
            rest.is_fragment |= is_split;
            self.entries.insert(positions.start, rest);
        }
        None
    }

    /// Records one mapping, in place of whatever was there. False if there is no room.
    pub(super) fn set(&mut self, range: &Range<usize>, descriptor: u8) -> bool {
        if !self.can_set() {
            return false;
        }
        if let Some(around) = self.remove(range) {
            // It had been given up already, and so was not split.
            self.remove(&(range.start..around.range.end));
            let above = range.end..around.range.end;
            self.entries.insert(
                self.positions(&above).start,
                Entry {
                    range: above,
                    ..around
                },
            );
        }
        let entry = Entry {
            range: range.clone(),
            descriptor: Some(descriptor),
            is_fragment: false,
        };
        self.entries.insert(self.positions(range).start, entry);
        true
    }

    /// Makes one entry of the two that meet at `addr`, whose mappings have merged.
    pub(super) fn join_at(&mut self, addr: usize) {
        let positions = self.positions(&(addr - 1..addr + 1));
        if let [below, above] = &mut self.entries[positions.clone()]
            && below.descriptor == above.descriptor
        {
            below.range.end = above.range.end;
            self.entries.remove(positions.end - 1);
        }
    }

    /// The next range in turn, of a few, that was given up.
    pub(super) fn next_given_up(&mut self) -> Option<Range<usize>> {
        (0..self.entries.len().min(64)).find_map(|_| {
            self.next_to_check = (self.next_to_check + 1) % self.entries.len();
            let entry = &self.entries[self.next_to_check];
            entry.descriptor.is_none().then(|| entry.range.clone())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_passes_over_what_other_descriptors_watch() {
        let mut ranges = Ranges::new(12 * SHARE).unwrap();
        for (range, descriptor) in [(1..3, 1), (4..5, 0), (6..7, 1), (7..8, 2), (9..20, 1)] {
            ranges.set(&range, descriptor);
        }
        let mut rest = 2..10;
        let parts = std::iter::from_fn(|| ranges.next_part_for(0, &mut rest));
        assert_eq!(Vec::from_iter(parts), [3..6, 8..9]);
    }

    #[test]
    fn it_agrees_with_a_map_of_pages_and_never_grows() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut ranges, mut model) = (Ranges::new(12 * SHARE).unwrap(), [None; 200]);
        let (buffer, mut given_up) = (ranges.entries.as_ptr(), 0);
        for _ in 0..20_000 {
            let (start, descriptor) = (random.usize(1..199), random.u8(0..2));
            let range = start..200.min(start + 1 + random.usize(0..6).pow(2));
            match random.u8(0..4) {
                0 => ranges.join_at(start),
                1 if ranges.set(&range, descriptor) => model[range].fill(Some(descriptor)),
                1 => {}
                _ => {
                    let lost = ranges
                        .note_unmapped(&range)
                        .inspect(|entry| given_up += u32::from(entry.descriptor.is_some()));
                    model[lost.map_or(range, |entry| entry.range)].fill(None);
                }
            }
            assert!((0..200).map(|page| ranges.descriptor_at(page)).eq(model));
            assert!(ranges.entries.len() <= 12 && ranges.entries.as_ptr() == buffer);
        }
        assert!(given_up > 0);
    }
}
