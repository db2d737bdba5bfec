use std::os::fd::{AsFd, AsRawFd};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use pinfold::{Access, Error, ErrorKind};

use crate::support::*;

const WRITE: Access = Access::LOCAL_WRITE;

#[test]
fn a_nic_is_paid_for_on_first_use_and_one_change_retires_all() {
    let domain = open("watch=uffd");
    let pages = Pages::new(2);
    let rings: Vec<_> = (0..10).map(|_| Ring::add(&domain, 4)).collect();
    for byte in [1, 2] {
        pages.renew(0..2, byte);
        let lease = acquire(&domain, rings[3].nic, pages.all(), WRITE).unwrap();
        let keys = lease.keys_for(rings[9].nic).unwrap();
        rings[9].assert_sees(keys, pages.all(), byte);
        assert_eq!(
            acquire(&domain, rings[9].nic, pages.span(1..2), WRITE)
                .unwrap()
                .keys(),
            keys
        );
        let lease = acquire(&domain, rings[0].nic, pages.span(1..2), WRITE).unwrap();
        rings[0].assert_sees(lease.keys(), pages.all(), byte);
    }
    let made: Vec<_> = domain
        .nics()
        .map(|nic| domain.registrations(nic).unwrap())
        .collect();
    assert_eq!(made, [2, 0, 0, 2, 0, 0, 0, 0, 0, 2]);
    eventually("one region on three NICs", || {
        domain.stats().registered_bytes == 6 * page() as u64
    });
}

#[test]
fn only_a_change_to_its_own_bytes_makes_a_lease_stale() {
    for watch in ["auto", "manual"] {
        let domain = open(&format!("watch={watch}"));
        let (first, pages) = (Ring::add(&domain, 8), Pages::new(5));
        pages.fill(0..5, 1);
        drop(acquire(&domain, first.nic, pages.all(), WRITE).unwrap());
        let [left, middle] =
            [0, 2].map(|at| acquire(&domain, first.nic, pages.span(at..at + 1), WRITE).unwrap());
        for at in [0, 4] {
            pages.renew(at..at + 1, 2);
            if watch == "manual" {
                domain.invalidate(pages.at(at) as _, page()).unwrap();
            }
        }
        let second = Ring::add(&domain, 8);
        let error = left.keys_for(second.nic).unwrap_err();
        assert_eq!(
            (error.kind(), error.errno()),
            (ErrorKind::Stale, libc::ESTALE),
            "{watch}"
        );
        assert_eq!(left.keys_for(first.nic).unwrap(), left.keys());
        let keys = middle.keys_for(second.nic).unwrap();
        second.assert_sees(keys, pages.span(2..3), 1);
        assert_eq!(middle.keys_for(second.nic).unwrap(), keys);
        assert_eq!(second.read(keys, pages.span(0..1)), Err(libc::EFAULT));
        drop((left, middle));
        eventually("all is deregistered", || {
            domain.stats().registered_bytes == 0
        });
    }
}

#[test]
fn threads_that_ask_at_once_share_each_registration() {
    let domain = open("watch=manual");
    let slow = || {
        Books::default().hook(|_| {
            thread::sleep(Duration::from_millis(20));
            Ok(())
        })
    };
    let (nics, pages, start) = (
        [slow().add_to(&domain), slow().add_to(&domain)],
        Pages::new(1),
        Barrier::new(8),
    );
    thread::scope(|scope| {
        for turn in 0..8 {
            let (domain, nics, pages, start) = (&domain, &nics, &pages, &start);
            scope.spawn(move || {
                start.wait();
                let lease = acquire(domain, nics[turn % 2].1, pages.all(), WRITE).unwrap();
                assert_eq!(lease.keys_for(nics[1 - turn % 2].1).unwrap().lkey, 1);
            });
        }
    });
    assert_eq!(nics.map(|(books, _)| books.made()), [1, 1]);
}

#[test]
fn a_failing_or_small_nic_affects_only_itself() {
    let domain = open("watch=manual");
    let (_, good) = Books::default().add_to(&domain);
    let fail = |_: &pinfold::Request<'_>| Err(Error::new(ErrorKind::System, libc::EIO, "gone"));
    let (_, broken) = Books::default().hook(fail).add_to(&domain);
    let ((books, small), pages) = (
        Books::default().max_len(page()).add_to(&domain),
        Pages::new(4),
    );
    let lease = acquire(&domain, good, pages.all(), WRITE).unwrap();
    assert_eq!(lease.keys_for(broken).unwrap_err().errno(), libc::EIO);
    assert_eq!(
        acquire(&domain, broken, pages.all(), WRITE)
            .unwrap_err()
            .errno(),
        libc::EIO
    );
    assert_eq!(lease.keys_for(small).unwrap_err().errno(), libc::E2BIG);
    let part = acquire(&domain, good, pages.span(1..2), WRITE).unwrap();
    assert_eq!(part.keys(), lease.keys());
    assert_eq!(
        books.lookup(part.keys_for(small).unwrap()),
        Some((pages.span(1..2), WRITE))
    );
}

#[test]
fn a_dmabuf_is_known_by_what_it_is_and_not_by_its_descriptor() {
    let domain = open("watch=none");
    let offsets_agree = |request: &pinfold::Request<'_>| {
        assert_eq!(request.dmabuf.unwrap().offset, request.addr as u64);
        Ok(())
    };
    let (books, nic) = Books::default().hook(offsets_agree).add_to(&domain);
    let buffer = || {
        tempfile::tempfile()
            .inspect(|file| file.set_len(4 * page() as u64).unwrap())
            .unwrap()
    };
    // SAFETY: no remote right is asked for.
    let lease = |file: &std::fs::File, offset, len| unsafe {
        domain.acquire_dmabuf(nic, file.as_fd(), offset, len, WRITE)
    };
    let key = |file: &std::fs::File, offset, len| lease(file, offset, len).unwrap().keys().lkey;

    let (first, second) = (buffer(), buffer());
    let copy = first.try_clone().unwrap();
    assert_eq!(
        [key(&first, 0, 2 * page()), key(&copy, 100, page())],
        [1, 1]
    );
    // SAFETY: both descriptors are this test's.
    unsafe { libc::dup2(second.as_raw_fd(), first.as_raw_fd()) };
    assert_eq!([key(&first, 0, page()), key(&copy, 0, page())], [2, 1]);
    assert_eq!(
        lease(&copy, page(), 4 * page()).unwrap_err().errno(),
        libc::EINVAL
    );
    domain.invalidate_dmabuf(copy.as_fd()).unwrap();
    assert_eq!(books.live(), [(0..page(), WRITE)]);
}
