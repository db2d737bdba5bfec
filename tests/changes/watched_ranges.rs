//! Ranges that are only watched. `table.rs` tries them on each change of memory.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pinfold::{Domain, ErrorKind, WatchedRange};

use crate::rig::{Rig, WATCHING, in_child, limit_memlock, must};
use crate::setting::{in_guest, module_in_guest};
use crate::support::{Pages, kernel_pinned, open};

const KNOWING: [&str; 3] = ["module", "uffd", "manual"];

fn watched(domain: &Domain, bytes: Range<usize>) -> WatchedRange {
    domain.watch_range(bytes.start as _, bytes.len()).unwrap()
}

isolated! {
    fn nothing_is_pinned_and_no_nic_is_needed(watch in module_in_guest(&KNOWING)) {
        limit_memlock(0);
        let (domain, pages) = (open(&format!("watch={watch}")), Pages::new(1 << 16));
        let range = watched(&domain, pages.all());
        assert!(range.is_unchanged());
        assert_eq!((kernel_pinned(), domain.stats().regions), (0, 0));
        assert_eq!(domain.close().unwrap_err().errno(), libc::EBUSY);
        drop(domain);
        assert!(range.is_unchanged());
    }

    fn a_change_reaches_only_its_ranges_and_is_final(watch in module_in_guest(&KNOWING)) {
        let count = if in_guest() { 300 } else { 30_000 };
        let (rig, pages) = (Rig::new(watch), Pages::new(count));
        let each: Vec<_> = (0..count).map(|page| watched(&rig.domain, pages.span(page..page + 1))).collect();
        for page in (0..count).step_by(3) {
            must!(madvise(pages.at(page), 1, libc::MADV_DONTNEED));
            rig.report(pages.span(page..page + 1));
        }
        let later = watched(&rig.domain, pages.all());
        rig.domain.flush().unwrap();
        assert!(later.is_unchanged());
        for (page, range) in each.iter().enumerate() {
            assert_eq!(range.is_unchanged(), page % 3 != 0, "page {page}");
        }
        // New ranges take the numbers of the old, and none of their marks.
        drop(each);
        assert!(watched(&rig.domain, pages.span(0..1)).is_unchanged());
    }

    fn a_reported_change_counts_under_every_watch(watch in module_in_guest(&KNOWING)) {
        let (domain, pages) = (open(&format!("watch={watch}")), Pages::new(3));
        let ranges = [0, 1, 2].map(|page| watched(&domain, pages.span(page..page + 1)));
        domain.invalidate(pages.at(0) as _, 1).unwrap();
        domain.invalidate_deferred(pages.at(1) as _, 1);
        assert_eq!(ranges.map(|range| range.is_unchanged()), [false, false, true]);
    }

    fn no_remap_is_missed_while_others_unmap(watch in WATCHING) {
        let (domain, is_done) = (open(&format!("watch={watch}")), AtomicBool::new(false));
        let remap = |pages: &Pages| {
            let range = domain.watch_range(pages.at(0) as _, 1).ok();
            pages.renew(0..1, 1);
            range.map(|range| range.is_unchanged())
        };
        let answers: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    remap(&Pages::new(1));
                }
            });
            let (pages, rounds) = (Pages::new(1), if in_guest() { 100 } else { 3000 });
            let answers = std::iter::repeat_with(|| remap(&pages)).flatten().take(rounds).collect();
            is_done.store(true, Relaxed);
            answers
        });
        assert!(!answers.contains(&true));
    }

    fn a_forked_child_gets_a_no_and_leaves_the_parent_alone(watch in module_in_guest(&KNOWING)) {
        let (rig, pages) = (Rig::new(watch), Pages::new(1));
        let own = rig.lease(pages.all());
        let mut range = Some(watched(&rig.domain, pages.all()));
        in_child(|| {
            assert!(!range.take().unwrap().is_unchanged());
            let refused = rig.domain.watch_range(pages.at(0) as _, 1).unwrap_err();
            assert_eq!(refused.errno(), libc::EPERM);
            assert!(watched(&open(&format!("watch={watch}")), pages.all()).is_unchanged());
        });
        let range = range.unwrap();
        assert!(range.is_unchanged());
        pages.renew(0..1, 1);
        rig.report(pages.all());
        assert!(!range.is_unchanged());
        drop(own);
    }

    fn what_cannot_be_watched_is_an_error(watch in WATCHING) {
        let (domain, pages) = (open(&format!("watch={watch}")), Pages::new(3));
        let kind = |domain: &Domain, addr: usize, len| domain.watch_range(addr as _, len).unwrap_err().kind();
        assert_eq!(kind(&open("watch=none"), pages.at(0), 1), ErrorKind::Unavailable);
        assert_eq!(kind(&domain, pages.at(0), 0), ErrorKind::InvalidInput);
        assert_eq!(kind(&domain, pages.at(0), usize::MAX), ErrorKind::InvalidInput);
        assert_eq!(kind(&domain, usize::MAX - 1, 1), ErrorKind::InvalidInput);
        assert_eq!(kind(&domain, 0, 1), ErrorKind::BadMemory);
        must!(munmap(pages.at(1), 1));
        assert_eq!(kind(&domain, pages.at(0), pages.all().len()), ErrorKind::BadMemory);
    }

    fn the_number_of_ranges_has_a_limit() {
        let (domain, pages) = (open("watch=manual"), Pages::new(1));
        let watch = || domain.watch_range(pages.at(0) as _, 1);
        let mut ranges: Vec<_> = std::iter::from_fn(|| watch().ok()).collect();
        assert_eq!((ranges.len(), watch().unwrap_err().kind()), (1 << 18, ErrorKind::Limit));
        ranges.pop();
        assert!(watch().unwrap().is_unchanged());
    }
}
