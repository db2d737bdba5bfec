//! A forked child touches nothing of its parent's.

use pinfold::{Access, ErrorKind};

use crate::kit::selftest::Child;
use crate::rig::{ALL_WATCHES, Rig, WATCHING, in_child};
use crate::support::{Books, Pages, acquire, eventually, kernel_pinned};

isolated! {
    fn a_child_is_refused_and_harms_nothing(watch in ALL_WATCHES) {
        let (mut rig, pages) = (Rig::new(&format!("{watch} keep_on_fork=on")), Pages::new(4));
        let (_, other) = Books::default().add_to(&rig.domain);
        pages.fill(0..4, 1);
        drop(rig.lease(pages.span(3..4)));
        let mut held = Some(rig.lease(pages.span(0..2)));
        let before = (rig.domain.stats(), kernel_pinned());

        in_child(|| {
            for cached in [0..2, 3..4] {
                let error = acquire(&rig.domain, rig.nic, pages.span(cached), Access::LOCAL_WRITE).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Forked);
                assert!(error.to_string().contains("open a new domain in the child"), "{error}");
            }
            let lease = held.take().unwrap();
            assert_eq!(lease.keys_for(other).unwrap_err().kind(), ErrorKind::Forked);
            assert!(rig.domain.flush().is_err() && rig.domain.invalidate(pages.at(0) as _, 1).is_err());
            rig.domain.invalidate_deferred(pages.at(0) as _, 1);
            drop(lease);
            rig.domain.close().unwrap();
            // SAFETY: the child never returns to where the original is dropped.
            drop(unsafe { std::ptr::read(&rig.domain) });

            let mut own = Rig::new(watch);
            for byte in [2, 3] {
                pages.renew(0..4, byte);
                own.report(pages.all());
                own.assert_fresh(pages.all(), byte);
                own.assert_fresh(pages.all(), byte);
            }
            assert_eq!(own.domain.stats().hits, if watch == "none" { 0 } else { 2 });
        });

        assert_eq!((rig.domain.stats(), kernel_pinned()), before);
        pages.fill(0..4, 4);
        rig.assert_sees(held.as_ref().unwrap(), pages.span(0..2), 4);
        rig.assert_fresh(pages.span(3..4), 4);
        assert_eq!(rig.domain.stats().misses - before.0.misses, u64::from(watch == "none"));
    }

    fn a_living_child_holds_up_no_unmap_and_keeps_nothing_pinned(watch in WATCHING) {
        let (rig, [first, second]) = (Rig::new(&format!("{watch} keep_on_fork=on")), [Pages::new(4), Pages::new(4)]);
        let at_rest = kernel_pinned();
        drop((rig.lease(first.all()), rig.lease(second.all())));
        let _child = Child::idle().unwrap();
        let both = kernel_pinned();
        assert!(both > at_rest);
        drop(first);
        eventually("the first is unpinned", || kernel_pinned() == (at_rest + both) / 2);
        rig.domain.close().unwrap();
        assert_eq!(kernel_pinned(), at_rest);
        drop((rig, second));
    }
}
