//! The remote keys that must not be given out again at their old addresses, in order of address.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Weak};

/// A released key is guarded until this many more have been released over its bytes. Each one that
/// is guarded costs a registration, since mlx5 gives out the key that was freed last.
const RELEASES_IN_PLACE: u8 = 4;
/// Or until this many have been released anywhere.
const RELEASES_IN_ALL: u64 = 4096;

/// A remote key, and the bytes that it was made for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    /// The logarithm of its length, which bounds how far before an address its start can lie.
    class: u32,
    start: usize,
    end: usize,
    pub(super) rkey: u64,
}

impl Key {
    pub(super) fn new(bytes: &Range<usize>, rkey: u64) -> Self {
        Self {
            class: bytes.len().checked_ilog2().unwrap_or(0),
            start: bytes.start,
            end: bytes.end,
            rkey,
        }
    }

    pub(super) fn overlaps(&self, bytes: &Range<usize>) -> bool {
        self.start < bytes.end && bytes.start < self.end
    }
}

/// While this lives, no new registration with remote rights on its bytes gets its key.
pub(crate) struct PublishedKey(());

/// Which keys a registration keeps clear of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Avoid {
    /// Those of segments that peers may still use.
    Published,
    /// Those too that were released lately.
    Released,
}

#[derive(Default)]
struct Guard {
    published: Weak<PublishedKey>,
    /// How many more releases over its bytes it is guarded for.
    releases_left: u8,
    /// The count of all releases at which that ends anyway.
    expires: u64,
}

impl Guard {
    fn holds(&self, avoid: Avoid, releases: u64) -> bool {
        self.published.strong_count() > 0
            || avoid == Avoid::Released && self.releases_left > 0 && releases < self.expires
    }
}

#[derive(Default)]
pub(super) struct GuardedKeys {
    guards: BTreeMap<Key, Guard>,
    /// A bit for each class that may have a key.
    classes: u64,
    releases: u64,
    /// The length at which guards that no longer hold are next cleared out.
    purge_at: usize,
}

/// For each of these classes, where its keys that overlap `bytes` can lie.
fn spans(mut classes: u64, bytes: &Range<usize>) -> impl Iterator<Item = RangeInclusive<Key>> {
    std::iter::from_fn(move || {
        let class = (classes != 0).then(|| classes.trailing_zeros())?;
        classes &= classes - 1;
        let longest = usize::MAX >> (usize::BITS - 1 - class);
        let at = |start| Key {
            class,
            start,
            end: 0,
            rkey: 0,
        };
        Some(at(bytes.start.saturating_sub(longest))..=at(bytes.end))
    })
}

impl GuardedKeys {
    fn overlapping(&self, bytes: &Range<usize>) -> impl Iterator<Item = (&Key, &Guard)> {
        spans(self.classes, bytes)
            .flat_map(|span| self.guards.range(span))
            .filter(|(key, _)| key.overlaps(bytes))
    }

    pub(super) fn over(&self, bytes: &Range<usize>, avoid: Avoid) -> impl Iterator<Item = &Key> {
        self.overlapping(bytes)
            .filter_map(move |(key, guard)| guard.holds(avoid, self.releases).then_some(key))
    }

    pub(super) fn is_published(&self, key: &Key) -> bool {
        (self.guards.get(key)).is_some_and(|guard| guard.holds(Avoid::Published, self.releases))
    }

    pub(super) fn publish(&mut self, key: Key) -> Arc<PublishedKey> {
        let guard = self.guard(key);
        guard.published.upgrade().unwrap_or_else(|| {
            let published = Arc::new(PublishedKey(()));
            guard.published = Arc::downgrade(&published);
            published
        })
    }

    pub(super) fn release(&mut self, key: Key) {
        self.releases += 1;
        let (bytes, releases, mut spent) = (key.start..key.end, self.releases, Vec::new());
        for span in spans(self.classes, &bytes) {
            for (older, guard) in self.guards.range_mut(span) {
                if older.overlaps(&bytes) {
                    guard.releases_left = guard.releases_left.saturating_sub(1);
                }
                if !guard.holds(Avoid::Released, releases) && spent.try_reserve(1).is_ok() {
                    spent.push(*older);
                }
            }
        }
        for older in spent {
            self.guards.remove(&older);
        }
        let guard = self.guard(key);
        (guard.releases_left, guard.expires) = (RELEASES_IN_PLACE, releases + RELEASES_IN_ALL);
    }

    fn guard(&mut self, key: Key) -> &mut Guard {
        if self.guards.len() >= self.purge_at {
            let releases = self.releases;
            (self.guards).retain(|_, guard| guard.holds(Avoid::Released, releases));
            self.classes = (self.guards.keys()).fold(0, |bits, key| bits | 1 << key.class);
            self.purge_at = 2 * self.guards.len();
        }
        self.classes |= 1 << key.class;
        self.guards.entry(key).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_over(keys: &GuardedKeys, bytes: Range<usize>) -> Vec<u64> {
        let found = keys.over(&bytes, Avoid::Released);
        let mut found: Vec<_> = found.map(|key| key.rkey).collect();
        found.sort_unstable();
        found
    }

    #[test]
    fn the_lookup_finds_what_a_scan_does() {
        let (mut keys, mut random) = (GuardedKeys::default(), fastrand::Rng::with_seed(1));
        let mut range = || {
            let (start, class) = (random.usize(..2000), random.u32(..11));
            start..start + random.usize(1..=1 << class)
        };
        let mut all: Vec<_> = (0..500).map(|rkey| Key::new(&range(), rkey)).collect();
        all.push(Key::new(&(0..usize::MAX), 500));
        let mut published: Vec<_> = all.iter().map(|&key| Some(keys.publish(key))).collect();
        published
            .iter_mut()
            .skip(1)
            .step_by(3)
            .for_each(|key| *key = None);
        for bytes in (0..2000).map(|_| range()) {
            let scanned = (all.iter())
                .filter(|key| key.overlaps(&bytes) && published[key.rkey as usize].is_some());
            let scanned: Vec<_> = scanned.map(|key| key.rkey).collect();
            assert_eq!(keys_over(&keys, bytes), scanned);
        }
    }

    #[test]
    fn a_released_key_is_forgotten_after_four_in_its_place_or_4096_in_all() {
        let mut keys = GuardedKeys::default();
        (0..6).for_each(|rkey| keys.release(Key::new(&(0..100), rkey)));
        assert_eq!(keys_over(&keys, 99..200), [2, 3, 4, 5]);
        assert_eq!(keys.over(&(0..100), Avoid::Published).count(), 0);
        for n in 1..100_000 {
            keys.release(Key::new(&(n * 100..n * 100 + 100), 6));
            assert_eq!(keys_over(&keys, 0..1).contains(&5), n < 4096);
        }
        assert!(keys.guards.len() <= 2 * 4096);
    }
}
