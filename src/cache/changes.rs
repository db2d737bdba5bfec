//! Which bytes have changed under regions that are still leased.

use std::collections::HashMap;
use std::ops::Range;

use super::region::{RegionId, overlap};

/// The bytes that one bit stands for. No machine has smaller pages.
const GRANULE: usize = 4096;

struct Changed {
    /// The first change, and those that joined up with it.
    run: Range<usize>,
    /// The others: a bit for each granule of the region. Empty until there is one.
    bitmap: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Changes(HashMap<RegionId, Changed>);

/// The words and masks of the bits that stand for `bytes` of `region`.
fn bits(region: &Range<usize>, bytes: &Range<usize>) -> impl Iterator<Item = (usize, u64)> + use<> {
    let [first, last] =
        [bytes.start, bytes.end - 1].map(|addr| addr / GRANULE - region.start / GRANULE);
    (first / 64..=last / 64).map(move |word| {
        let from = u64::MAX << first.saturating_sub(word * 64);
        (
            word,
            from & u64::MAX >> (word * 64 + 63).saturating_sub(last),
        )
    })
}

impl Changes {
    /// Notes a change that overlaps a region. False if all of the region now counts as changed,
    /// because it has, or because there is no memory to say which part.
    pub(super) fn add(
        &mut self,
        id: RegionId,
        region: &Range<usize>,
        change: &Range<usize>,
    ) -> bool {
        let change = change.start.max(region.start)..change.end.min(region.end);
        if change == *region || self.0.try_reserve(1).is_err() {
            return false;
        }
        let first = || Changed {
            run: change.clone(),
            bitmap: Vec::new(),
        };
        let Changed { run, bitmap } = self.0.entry(id).or_insert_with(first);
        if run.start <= change.end && change.start <= run.end {
            *run = run.start.min(change.start)..run.end.max(change.end);
            return run != region;
        }
        let words = region.len() / GRANULE / 64 + 2;
        if bitmap.try_reserve_exact(words - bitmap.len()).is_err() {
            return false;
        }
        bitmap.resize(words, 0);
        bits(region, &change).for_each(|(word, mask)| bitmap[word] |= mask);
        true
    }

    pub(super) fn touch(&self, id: RegionId, region: &Range<usize>, bytes: &Range<usize>) -> bool {
        self.0.get(&id).is_some_and(|Changed { run, bitmap }| {
            overlap(run, bytes)
                || !bitmap.is_empty()
                    && bits(region, bytes).any(|(word, mask)| bitmap[word] & mask != 0)
        })
    }

    pub(super) fn forget(&mut self, id: RegionId) {
        if !self.0.is_empty() {
            self.0.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_changes_touch_only_their_own_granules() {
        let mut random = fastrand::Rng::with_seed(13);
        let granules = |span: &Range<usize>| (7 + span.start) * GRANULE..(7 + span.end) * GRANULE;
        let (region, mut changes, mut model) =
            (granules(&(0..1000)), Changes::default(), [false; 1000]);
        let mut any_span = |longest| {
            let start = random.usize(0..1000);
            start..1000.min(start + random.usize(1..longest))
        };
        for round in 0..60 {
            let span = any_span(if round % 20 == 0 { 150 } else { 4 });
            assert!(changes.add(1, &region, &granules(&span)));
            model[span].fill(true);
            for span in (0..100).map(|_| any_span(80)) {
                assert_eq!(
                    changes.touch(1, &region, &granules(&span)),
                    model[span].contains(&true)
                );
            }
        }
    }
}
