//! The cache beside a plain model: for each page, when it last changed and which rights were asked.

use std::ops::Range;

use pinfold::{Access, Domain, Keys, Lease, Nic};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

const PAGES: usize = 48;

#[derive(Clone, Debug)]
enum Step {
    Acquire {
        nic: usize,
        pages: Range<usize>,
        rights: u32,
        keep: bool,
    },
    OtherNic(usize),
    Release(usize),
    Change {
        pages: Range<usize>,
        deferred: bool,
    },
    Flush,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let pages = || (0..PAGES, 1..12usize).prop_map(|(start, len)| start..PAGES.min(start + len));
    let rights = prop::sample::select(vec![0, 1, 1, 1, 3, 4, 15]);
    let step = prop_oneof![
        12 => (0..2usize, pages(), rights, prop::bool::weighted(0.3))
            .prop_map(|(nic, pages, rights, keep)| Step::Acquire { nic, pages, rights, keep }),
        3 => any::<usize>().prop_map(Step::OtherNic),
        3 => any::<usize>().prop_map(Step::Release),
        2 => (pages(), any::<bool>()).prop_map(|(pages, deferred)| Step::Change { pages, deferred }),
        1 => Just(Step::Flush),
    ];
    prop::collection::vec(step, 1..150)
}

struct Held {
    lease: Lease,
    nic: usize,
    pages: Range<usize>,
    changed: bool,
    given: Vec<(usize, Keys)>,
}

struct Model {
    domain: Domain,
    nics: [(Books, Nic); 2],
    memory: Pages,
    /// For each page, each NIC's newest key when it last changed. Those keys are stale for it.
    stale_up_to: [[u64; 2]; PAGES],
    asked: [Access; PAGES],
    held: Vec<Held>,
}

impl Model {
    fn check_new_key(&self, nic: usize, keys: Keys, pages: &Range<usize>, rights: Access) {
        let (range, granted) = self.nics[nic].0.lookup(keys).expect("the key is dead");
        let wanted = self.memory.span(pages.clone());
        assert!(range.start <= wanted.start && wanted.end <= range.end && granted.contains(rights));
        assert!(
            pages
                .clone()
                .all(|page| keys.lkey > self.stale_up_to[page][nic]),
            "stale"
        );
        // Whatever new pages the key reaches, someone has asked for its rights on them.
        for page in (0..PAGES).filter(|&page| range.contains(&self.memory.at(page))) {
            let is_current = keys.lkey > self.stale_up_to[page][nic];
            assert!(!is_current || self.asked[page].contains(granted), "widened");
        }
    }

    fn acquire(&mut self, nic: usize, pages: Range<usize>, rights: Access, keep: bool) {
        self.asked[pages.clone()]
            .iter_mut()
            .for_each(|asked| *asked |= rights);
        let take = || {
            acquire(
                &self.domain,
                self.nics[nic].1,
                self.memory.span(pages.clone()),
                rights,
            )
            .unwrap()
        };
        let lease = take();
        self.check_new_key(nic, lease.keys(), &pages, rights);
        let made = self.nics[nic].0.made();
        self.check_new_key(nic, take().keys(), &pages, rights);
        assert_eq!(self.nics[nic].0.made(), made, "a held range did not hit");
        let given = vec![(nic, lease.keys())];
        self.held.extend(keep.then_some(Held {
            lease,
            nic,
            pages,
            changed: false,
            given,
        }));
    }

    fn other_nic(&mut self, index: usize) {
        let held = &self.held[index];
        let other = 1 - held.nic;
        match held.lease.keys_for(self.nics[other].1) {
            Ok(keys) => {
                assert!(!held.changed);
                self.check_new_key(other, keys, &held.pages, held.lease.access());
                self.held[index].given.push((other, keys));
            }
            Err(error) => assert_eq!((held.changed, error.errno()), (true, libc::ESTALE)),
        }
    }

    fn change(&mut self, pages: Range<usize>, deferred: bool) {
        self.stale_up_to[pages.clone()].fill([0, 1].map(|nic| self.nics[nic].0.made()));
        self.asked[pages.clone()].fill(Access::empty());
        for held in &mut self.held {
            held.changed |= held.pages.start < pages.end && pages.start < held.pages.end;
        }
        let span = self.memory.span(pages);
        match deferred {
            true => self.domain.invalidate_deferred(span.start as _, span.len()),
            false => self.domain.invalidate(span.start as _, span.len()).unwrap(),
        }
    }

    fn apply(&mut self, step: Step) {
        match (step, self.held.len()) {
            (
                Step::Acquire {
                    nic,
                    pages,
                    rights,
                    keep,
                },
                _,
            ) => self.acquire(nic, pages, Access::from_bits_retain(rights), keep),
            (Step::Change { pages, deferred }, _) => self.change(pages, deferred),
            (Step::Flush, _) => self.domain.flush().unwrap(),
            (_, 0) => {}
            (Step::OtherNic(index), len) => self.other_nic(index % len),
            (Step::Release(index), len) => drop(self.held.swap_remove(index % len)),
        }
        for &(nic, keys) in self.held.iter().flat_map(|held| &held.given) {
            assert!(self.nics[nic].0.lookup(keys).is_some(), "a held key died");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_cache_agrees_with_the_model(steps in steps(), max_regions in 0..20u64) {
        let domain = open(&format!("watch=manual max_regions={max_regions}"));
        let nics = [(); 2].map(|()| Books::default().add_to(&domain));
        let mut model = Model {
            domain,
            nics,
            memory: Pages::new(PAGES),
            stale_up_to: [[0; 2]; PAGES],
            asked: [Access::empty(); PAGES],
            held: Vec::new(),
        };
        steps.into_iter().for_each(|step| model.apply(step));
        model.held.clear();
        eventually("idle regions are under the limit", || model.domain.stats().regions <= max_regions);
        model.domain.close().unwrap();
        prop_assert!(model.nics.iter().all(|(books, _)| books.live().is_empty()));
        let stats = model.domain.stats();
        prop_assert_eq!((stats.regions, stats.pinned_bytes, stats.registered_bytes), (0, 0, 0));
    }
}
