use std::sync::{Arc, Barrier, Mutex};

use pinfold::{Access, Domain, PreregisterOptions, Preregistered, Result};

use crate::support::*;

const WRITE: Access = Access::LOCAL_WRITE;

fn preregister(
    domain: &Domain,
    pages: &Pages,
    options: PreregisterOptions<'_>,
) -> Result<Preregistered> {
    // SAFETY: no remote right is asked for.
    unsafe { domain.preregister(pages.at(0) as _, pages.all().len(), WRITE, &options) }
}

#[test]
fn it_hits_under_every_watch_whatever_the_limits() {
    for watch in ["auto", "uffd", "manual", "none"] {
        let domain = open(&format!("watch={watch} max_regions=0"));
        let (rings, pages) = (
            [Ring::add(&domain, 4), Ring::add(&domain, 4)],
            Pages::new(8),
        );
        pages.fill(0..8, 5);
        let region = preregister(&domain, &pages, PreregisterOptions::default()).unwrap();
        domain.flush().unwrap();
        for (ring, at) in rings.iter().cycle().zip(0..8) {
            let lease = acquire(&domain, ring.nic, pages.span(at..at + 1), WRITE).unwrap();
            ring.assert_sees(lease.keys(), pages.span(at..at + 1), 5);
        }
        assert_eq!(
            (domain.stats().hits, domain.stats().registrations),
            (8, 2),
            "{watch}"
        );
        let held = acquire(&domain, rings[0].nic, pages.all(), WRITE).unwrap();
        drop(region);
        pages.renew(0..8, 6);
        rings[0].assert_sees(held.keys(), pages.all(), 5);
        rings[0].assert_sees(
            acquire(&domain, rings[0].nic, pages.all(), WRITE)
                .unwrap()
                .keys(),
            pages.all(),
            6,
        );
    }
}

#[test]
fn a_watch_that_sees_the_promise_broken_retires_it() {
    let domain = open("watch=auto");
    let (ring, pages) = (Ring::add(&domain, 4), Pages::new(2));
    let _region = preregister(&domain, &pages, PreregisterOptions::default()).unwrap();
    pages.renew(0..2, 7);
    ring.assert_sees(
        acquire(&domain, ring.nic, pages.all(), WRITE)
            .unwrap()
            .keys(),
        pages.all(),
        7,
    );
}

#[test]
fn a_region_that_has_lost_its_memory_says_so() {
    for watch in ["auto", "uffd", "manual"] {
        let domain = open(&format!("watch={watch}"));
        let (_ring, pages, other) = (Ring::add(&domain, 4), Pages::new(2), Pages::new(2));
        let [region, intact] = [&pages, &other]
            .map(|pages| preregister(&domain, pages, PreregisterOptions::default()).unwrap());
        region.check().unwrap();
        pages.renew(1..2, 7);
        match watch {
            "manual" => domain.invalidate(pages.at(1) as _, page()).unwrap(),
            // A watch knows better than a caller who names too much.
            _ => domain.invalidate(other.at(0) as _, page()).unwrap(),
        }
        let error = region.check().expect_err(watch);
        assert!(error.errno() == libc::ESTALE && error.to_string().contains("unmapped"));
        // A caller may name too much, so only a watch can take a descriptor away.
        let expected = (watch != "manual").then_some(libc::ESTALE);
        assert_eq!(
            region.descriptor().err().map(|error| error.errno()),
            expected
        );
        intact.check().unwrap();

        // Memory may go once its region has ended, even under a lease.
        let _held = acquire(&domain, intact.nics()[0], other.all(), WRITE).unwrap();
        drop((region, intact));
        other.renew(0..2, 7);
        domain.invalidate(other.at(0) as _, page()).unwrap();
        assert_eq!(domain.stats().stale_regions, 1, "{watch}");
    }
}

#[test]
fn a_region_gives_no_key_of_a_nic_that_came_later() {
    let (domain, pages) = (open("watch=manual"), Pages::new(2));
    let (_books, first) = Books::default().add_to(&domain);
    let region = preregister(&domain, &pages, PreregisterOptions::default()).unwrap();
    let (_books, later) = Books::default().add_to(&domain);
    drop(acquire(&domain, later, pages.all(), WRITE).unwrap());
    assert_eq!([first, later].map(|nic| region.pieces(nic).count()), [1, 0]);
}

#[test]
fn a_range_beyond_the_largest_mr_is_registered_in_pieces() {
    let domain = open("watch=none");
    let ((books, nic), pages) = (
        Books::default().max_len(4 * page()).add_to(&domain),
        Pages::new(10),
    );
    let steps = Mutex::new(Vec::new());
    let progress = |done, total| {
        steps
            .lock()
            .unwrap()
            .push((done as usize / page(), total as usize / page()))
    };
    let region = preregister(
        &domain,
        &pages,
        PreregisterOptions::default().progress(&progress),
    )
    .unwrap();
    assert_eq!(*steps.lock().unwrap(), [(4, 10), (8, 10), (10, 10)]);
    let pieces: Vec<_> = region.pieces(nic).map(|(range, _)| range).collect();
    assert_eq!(pieces, [0..4, 4..8, 8..10].map(|piece| pages.span(piece)));
    assert_eq!(
        acquire(&domain, nic, pages.span(5..8), WRITE)
            .unwrap()
            .keys()
            .lkey,
        2
    );
    let across = acquire(&domain, nic, pages.span(3..5), WRITE).unwrap();
    assert_eq!(books.lookup(across.keys()), Some((pages.span(3..5), WRITE)));
    let error = acquire(&domain, nic, pages.span(0..5), WRITE).unwrap_err();
    assert!(
        error
            .to_string()
            .contains(&format!("at most {} bytes", 4 * page())),
        "{error}"
    );
}

#[test]
fn only_the_chosen_nics_register_and_they_do_so_together() {
    let domain = open("watch=manual");
    // Registering one after the other would never pass this.
    let together = Arc::new(Barrier::new(3));
    let meet = move |_: &pinfold::Request<'_>| {
        together.wait();
        Ok(())
    };
    let nics: Vec<_> = (0..4)
        .map(|_| Books::default().hook(meet.clone()).add_to(&domain))
        .collect();
    let (pages, chosen) = (Pages::new(1), [nics[3].1, nics[0].1, nics[2].1]);
    let _region =
        preregister(&domain, &pages, PreregisterOptions::default().nics(&chosen)).unwrap();
    assert_eq!(
        nics.iter()
            .map(|(books, _)| books.made())
            .collect::<Vec<_>>(),
        [1, 0, 1, 1]
    );
}

#[test]
fn it_is_all_or_nothing_and_keys_are_unique_in_a_domain() {
    let (domain, other, pages) = (open("watch=manual"), open("watch=manual"), Pages::new(4));
    let (good, nic) = Books::default().max_len(page()).add_to(&domain);
    let (short, _) = Books::default().max_keys(3).add_to(&domain);
    Books::default().add_to(&other);
    let keyed = PreregisterOptions::default().key(42);
    assert_eq!(
        preregister(&domain, &pages, keyed).unwrap_err().errno(),
        libc::ENOSPC
    );
    assert_eq!(
        (good.live(), short.live(), domain.stats().pinned_bytes),
        (vec![], vec![], 0)
    );

    let nics = [nic];
    let region = preregister(&domain, &pages, keyed.nics(&nics)).unwrap();
    assert_eq!(
        preregister(&domain, &pages, keyed.nics(&nics))
            .unwrap_err()
            .errno(),
        libc::EEXIST
    );
    assert_eq!(
        preregister(&other, &pages, keyed).unwrap().key(),
        region.key()
    );
    assert_eq!(domain.close().unwrap_err().errno(), libc::EBUSY);
}
