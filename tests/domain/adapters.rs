//! What an adapter under another stack needs: removing NICs, evicting, ordering, and more of leases.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use pinfold::{Access, PreregisterOptions};

use crate::support::*;

const WRITE: Access = Access::LOCAL_WRITE;
const RELAXED: Access = WRITE.union(Access::RELAXED_ORDERING);

#[test]
fn nics_come_and_go_for_ever_and_leave_nothing() {
    let (domain, pages) = (open("watch=uffd"), Pages::new(2));
    for _ in 0..100 {
        let (books, nic) = Books::default().add_to(&domain);
        assert_eq!(nic.index(), 0);
        drop(acquire(&domain, nic, pages.all(), WRITE).unwrap());
        domain.remove_nic(nic).unwrap();
        assert_eq!((books.made(), books.live().len()), (1, 0));
        assert_eq!(domain.remove_nic(nic).unwrap_err().errno(), libc::EINVAL);
        assert_eq!(
            acquire(&domain, nic, pages.all(), WRITE)
                .unwrap_err()
                .errno(),
            libc::EINVAL
        );
    }
    assert_eq!(
        (domain.nics().len(), domain.stats().registered_bytes),
        (0, 0)
    );
}

#[test]
fn a_nic_is_busy_only_for_the_leases_that_have_its_keys() {
    for (watch, gone) in [
        ("watch=manual", 0),
        ("watch=manual", 1),
        ("watch=uffd", 0),
        ("watch=uffd", 1),
    ] {
        let (domain, pages) = (open(watch), Pages::new(2));
        pages.fill(0..2, 1);
        let rings = [Ring::add(&domain, 4), Ring::add(&domain, 4)];
        let lease = |nic| acquire(&domain, nic, pages.all(), WRITE).unwrap();
        rings.iter().for_each(|ring| drop(lease(ring.nic)));
        let (gone, kept) = (rings[gone].nic, &rings[1 - gone]);
        let (held, blocking) = (lease(kept.nic), lease(gone));
        let clone = blocking.try_clone().unwrap();
        drop(blocking);
        assert_eq!(domain.remove_nic(gone).unwrap_err().errno(), libc::EBUSY);
        drop((clone, lease(gone)));
        assert_eq!(
            domain.stats().registrations,
            2,
            "the refusal cost a registration"
        );

        domain.remove_nic(gone).unwrap();
        assert_eq!(domain.nics().collect::<Vec<_>>(), [kept.nic]);
        assert_eq!(domain.stats().registered_bytes, 2 * page() as u64);
        kept.assert_sees(held.keys(), pages.all(), 1);

        // The heir to the number gets none of the old keys.
        let heir = Ring::add(&domain, 4);
        assert_eq!(heir.nic, gone);
        heir.assert_sees(held.keys_for(gone).unwrap(), pages.all(), 1);
        heir.assert_sees(lease(gone).keys(), pages.all(), 1);
        assert_eq!(domain.remove_nic(gone).unwrap_err().errno(), libc::EBUSY);
        drop(held);
        domain.remove_nic(gone).unwrap();
    }
}

#[test]
fn a_preregistered_region_holds_only_the_nics_that_it_was_made_for() {
    let (domain, pages) = (open("watch=manual"), Pages::new(1));
    let [(_, a), (_, b), (late, c)] = [(); 3].map(|()| Books::default().add_to(&domain));
    let nics = [a, b];
    let options = PreregisterOptions::default().nics(&nics);
    // SAFETY: the NICs have no peers.
    let region = unsafe { domain.preregister(pages.at(0) as _, page(), WRITE, &options) }.unwrap();
    drop(acquire(&domain, c, pages.all(), WRITE).unwrap());
    for nic in nics {
        assert_eq!(domain.remove_nic(nic).unwrap_err().errno(), libc::EBUSY);
    }
    domain.remove_nic(c).unwrap();
    assert_eq!(late.live(), []);
    let hit = acquire(&domain, b, pages.all(), WRITE).unwrap();
    assert_eq!(hit.keys(), region.pieces(b).next().unwrap().1);
    let (heir, c) = Books::default().add_to(&domain);
    let lease = acquire(&domain, c, pages.all(), WRITE).unwrap();
    assert_eq!(heir.lookup(lease.keys()), Some((pages.all(), WRITE)));
}

#[test]
fn removing_a_nic_spares_the_keys_of_a_thread_that_uses_another() {
    let (domain, pages, done) = (open("watch=manual"), Pages::new(1), AtomicBool::new(false));
    let (steady, nic) = Books::default().add_to(&domain);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let lease = acquire(&domain, nic, pages.all(), WRITE).unwrap();
                assert!(steady.lookup(lease.keys()).is_some());
            }
        });
        for _ in 0..50 {
            let (books, nic) = Books::default().add_to(&domain);
            drop(acquire(&domain, nic, pages.all(), WRITE).unwrap());
            eventually("the removal", || domain.remove_nic(nic).is_ok());
            assert_eq!(books.live(), []);
        }
        done.store(true, Relaxed);
    });
}

#[test]
fn evicting_takes_the_oldest_idle_regions_and_says_how_much() {
    let (domain, pages) = (open("watch=manual"), Pages::new(8));
    let (books, nic) = Books::default().add_to(&domain);
    let lease = |at: usize| acquire(&domain, nic, pages.span(2 * at..2 * at + 2), WRITE).unwrap();
    let _held = lease(0);
    (1..4).for_each(|at| drop(lease(at)));
    let two_pages = 2 * page() as u64;
    assert_eq!(domain.evict(0).unwrap(), 0);
    assert_eq!(domain.evict(1).unwrap(), two_pages);
    assert!(!books.live().contains(&(pages.span(2..4), WRITE)));
    assert_eq!(domain.evict(u64::MAX).unwrap(), 2 * two_pages);
    assert_eq!(books.live(), [(pages.span(0..2), WRITE)]);
}

#[test]
fn a_key_serves_only_leases_of_its_own_ordering() {
    for watch in ["watch=manual", "watch=uffd"] {
        for order in [[WRITE, RELAXED], [RELAXED, WRITE]] {
            let (domain, pages) = (open(watch), Pages::new(2));
            pages.fill(0..2, 1);
            let nics = [(); 2].map(|()| Books::default().add_to(&domain));
            for (books, nic) in nics.iter().cycle().take(6) {
                for access in order.into_iter().flat_map(|access| [access; 2]) {
                    let lease = acquire(&domain, *nic, pages.all(), access).unwrap();
                    assert_eq!(books.lookup(lease.keys()), Some((pages.all(), access)));
                    assert_eq!(lease.access(), access);
                }
            }
            assert_eq!(domain.stats().registrations, 4);
        }
    }
    assert!(!Access::all().contains(Access::RELAXED_ORDERING));
}

#[test]
fn a_clone_keeps_the_keys_of_a_cached_a_retired_and_an_exact_lease() {
    for kind in ["cached", "retired", "exact", "closed"] {
        let (domain, pages) = (open("watch=manual"), Pages::new(1));
        let (books, nic) = Books::default().add_to(&domain);
        let lease = match kind {
            // SAFETY: the NIC has no peers.
            "exact" => unsafe { domain.acquire_exact(nic, pages.at(0) as _, 9, WRITE) },
            _ => acquire(&domain, nic, pages.all(), WRITE),
        };
        let lease = lease.unwrap();
        if kind == "retired" {
            domain.flush().unwrap();
        }
        let domain = Some(domain).filter(|_| kind != "closed");
        let clone =
            thread::scope(|scope| scope.spawn(|| lease.try_clone()).join().unwrap()).unwrap();
        assert_eq!(
            (clone.keys(), clone.range(), clone.nic()),
            (lease.keys(), lease.range(), Some(nic))
        );
        drop(lease);
        domain.iter().for_each(|domain| domain.flush().unwrap());
        assert!(books.lookup(clone.keys()).is_some(), "{kind}");
        drop(clone);
        assert_eq!((books.made(), books.live()), (1, vec![]), "{kind}");
    }
}

#[test]
fn a_lease_is_current_until_its_own_bytes_change() {
    let (domain, pages) = (open("watch=uffd"), Pages::new(2));
    pages.fill(0..2, 1);
    let ring = Ring::add(&domain, 4);
    let [whole, first] =
        [0..2, 0..1].map(|span| acquire(&domain, ring.nic, pages.span(span), WRITE).unwrap());
    assert!(whole.is_current() && first.is_current());
    pages.renew(1..2, 2);
    assert!(!whole.is_current() && first.is_current());
    ring.assert_sees(first.keys(), pages.span(0..1), 1);

    let unwatched = open("watch=none");
    let (_, nic) = Books::default().add_to(&unwatched);
    assert!(
        !acquire(&unwatched, nic, pages.all(), WRITE)
            .unwrap()
            .is_current()
    );
}
