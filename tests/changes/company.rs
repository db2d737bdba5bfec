//! Being watched changes nothing for the application, or for its other libraries.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use pinfold::Access;

use crate::kit::selftest::ForeignUffd;
use crate::rig::{READ_WRITE, Rig, WATCHING, in_child, must};
use crate::support::{Books, Pages, acquire, open, page};

const PAGES: usize = 16;

/// What some memory calls give, and what they leave in the mapping, with `between` ahead of each.
fn transcript(between: impl Fn(usize)) -> Vec<String> {
    let (page, plot) = (page(), Pages::new(4 * PAGES));
    let (at, len, elsewhere) = (plot.at(0), PAGES * page, plot.at(2 * PAGES));
    let zeros = std::fs::File::open("/dev/zero").unwrap();
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    macro_rules! calls {
        ($($($function:ident($($argument:expr),*)),+;)*) => {
            // SAFETY: each call stays within the plot, into which no reference points.
            [$((stringify!($($function)+), &(|| unsafe {
                [$(libc::$function($($argument as _),*) as isize),+].contains(&-1)
            }) as &dyn Fn() -> bool)),*]
        };
    }
    let calls = calls! {
        read(zeros.as_raw_fd(), at + 9 * page, 2 * page);
        madvise(at + page, page, libc::MADV_DONTNEED), read(zeros.as_raw_fd(), at + page, 1);
        madvise(at, len, libc::MADV_POPULATE_WRITE);
        madvise(at, len, libc::MADV_REMOVE);
        madvise(at, len, libc::MADV_WIPEONFORK);
        mprotect(at + page, page, libc::PROT_READ), mprotect(at + page, page, READ_WRITE);
        mlock(at, len), munlock(at, len);
        munmap(at + len, page), mremap(at, len, len + page, 0);
        mremap(at, len, len - page, 0), mremap(at, len - page, len, 0);
        munmap(at + 5 * page, page), mremap(at, 5 * page, len, 0), mremap(at, 5 * page, 6 * page, 0);
    };
    // SAFETY: as above.
    let there_and_back = || unsafe {
        libc::mremap(at as _, len, len, flags, elsewhere) == libc::MAP_FAILED
            || libc::mremap(elsewhere as _, len, len, flags, at) == libc::MAP_FAILED
    };
    let calls = calls
        .into_iter()
        .chain([("mremap there and back", &there_and_back as _)]);
    let outcome = |(name, failed): (&str, &dyn Fn() -> bool)| {
        plot.replace(0..4 * PAGES, libc::PROT_NONE);
        plot.replace(0..PAGES, READ_WRITE);
        plot.fill(0..8, 1);
        between(at);
        let errno = failed().then(Errno::last);
        let mut resident = [0u8; PAGES];
        must!(mincore(at, len, resident.as_mut_ptr()));
        // SAFETY: the pages are mapped.
        let bytes: Vec<_> = (0..PAGES)
            .map(|index| unsafe { *(plot.at(index) as *const u8) })
            .collect();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let starts = maps
            .lines()
            .map(|line| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap());
        let mappings = starts
            .filter(|start| (at..at + len).contains(start))
            .count();
        format!("{name}: {errno:?}, resident {resident:?}, bytes {bytes:?}, in {mappings} mappings")
    };
    calls.map(outcome).collect()
}

isolated! {
    fn memory_calls_behave_the_same_when_watched(watch in WATCHING) {
        let rig = Rig::new(watch);
        let unwatched = transcript(|_| {});
        let watched = transcript(|at| drop(rig.lease(at + page()..at + 3 * page())));
        assert_eq!(watched, unwatched);
        assert_eq!((rig.domain.stats().misses, rig.domain.stats().uncached), (watched.len() as u64, 0));
    }

    fn a_child_can_use_memory_that_its_parent_watches(watch in WATCHING) {
        let (rig, pages) = (Rig::new(watch), Pages::new(4));
        drop(rig.lease(pages.span(0..1)));
        in_child(|| {
            pages.fill(0..4, 1);
            ForeignUffd::on(pages.at(0), 4 * page()).unwrap();
            pages.renew(0..4, 2);
        });
    }

    fn a_later_userfaultfd_is_refused_only_under_uffd(watch in WATCHING) {
        let (rig, pages) = (Rig::new(watch), Pages::new(4));
        drop(rig.lease(pages.all()));
        let refusal = ForeignUffd::on(pages.at(0), 4 * page()).err();
        assert_eq!(format!("{refusal:?}").contains("EBUSY"), watch == "uffd", "{refusal:?}");
    }

    fn pages_that_another_userfaultfd_holds_back_are_not_mapped() {
        let domain = open("watch=uffd");
        let (_, nic) = Books::default().add_to(&domain);
        let file = std::fs::File::from(memfd_create(c"gated", MFdFlags::empty()).unwrap());
        file.write_all_at(&vec![1; page()], 0).unwrap();
        let at = must!(mmap(0, page(), READ_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0));
        let gate = ForeignUffd::on_minor_faults(at, page()).unwrap();
        drop(acquire(&domain, nic, at..at + page(), Access::LOCAL_WRITE).unwrap());
        gate.continue_pages(at, page()).unwrap();
    }

    fn two_domains_both_see_a_change(watch in WATCHING) {
        let (mut rigs, pages) = ([Rig::new(watch), Rig::new(watch)], Pages::new(4));
        for byte in 1..4 {
            pages.renew(0..4, byte);
            for index in [0, 1, 0, 1] {
                rigs[index].assert_fresh(pages.all(), byte);
            }
        }
        assert_eq!(rigs.map(|rig| rig.domain.stats().hits), [3, 3]);
    }
}
