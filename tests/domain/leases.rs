use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use pinfold::{Access, Keys};

use crate::support::*;

const WRITE: Access = Access::LOCAL_WRITE;

#[test]
fn a_second_acquire_hits_and_its_key_moves_the_bytes() {
    for watch in ["manual", "uffd", "uffd uffd_probe=off"] {
        let domain = open(&format!("watch={watch}"));
        let (ring, pages) = (Ring::add(&domain, 4), Pages::new(4));
        for byte in 1..=3 {
            pages.fill(0..4, byte);
            let inner = pages.at(0) + usize::from(byte)..pages.at(4) - 7;
            let lease = acquire(&domain, ring.nic, inner.clone(), WRITE).unwrap();
            ring.assert_sees(lease.keys(), inner, byte);
            assert_eq!(lease.range(), pages.all());
            ring.assert_sees(lease.keys(), lease.range(), byte);
        }
        let stats = domain.stats();
        assert_eq!(
            (stats.hits, stats.misses, stats.registrations),
            (2, 1, 1),
            "{watch}"
        );
        assert_eq!(
            (stats.regions, stats.pinned_bytes),
            (1, pages.all().len() as u64)
        );
    }
}

#[test]
fn with_no_watch_nothing_outlasts_its_lease() {
    let domain = open("watch=none");
    let (ring, pages) = (Ring::add(&domain, 4), Pages::new(1));
    for byte in 1..=3 {
        pages.renew(0..1, byte);
        let lease = acquire(&domain, ring.nic, pages.all(), WRITE).unwrap();
        ring.assert_sees(lease.keys(), pages.all(), byte);
    }
    let stats = domain.stats();
    assert_eq!((stats.hits, stats.uncached, stats.pinned_bytes), (0, 3, 0));
}

#[test]
fn held_keys_outlast_invalidation_a_flush_and_the_domain() {
    let domain = open("watch=manual");
    let (ring, pages) = (Ring::add(&domain, 4), Pages::new(2));
    pages.fill(0..2, 1);
    let old = acquire(&domain, ring.nic, pages.all(), WRITE).unwrap();
    pages.renew(0..2, 2);
    domain.invalidate(pages.at(1) as _, 1).unwrap();
    let new = acquire(&domain, ring.nic, pages.all(), WRITE).unwrap();
    domain.flush().unwrap();
    assert_eq!(domain.close().unwrap_err().errno(), libc::EBUSY);
    drop(domain);
    ring.assert_sees(old.keys(), pages.all(), 1);
    ring.assert_sees(new.keys(), pages.all(), 2);
    let keys = old.keys();
    drop(old);
    assert_eq!(ring.read(keys, pages.all()), Err(libc::EFAULT));
}

#[test]
fn an_exact_lease_has_byte_bounds_and_dies_at_release() {
    let domain = open("watch=manual");
    let (ring, pages) = (Ring::add(&domain, 4), Pages::new(1));
    pages.fill(0..1, 9);
    drop(acquire(&domain, ring.nic, pages.all(), WRITE));
    let bytes = pages.at(0) + 10..pages.at(0) + 30;
    // SAFETY: no remote right is asked for.
    let lease = unsafe { domain.acquire_exact(ring.nic, bytes.start as _, 20, WRITE) }.unwrap();
    let keys = lease.keys();
    assert_eq!(lease.range(), bytes);
    ring.assert_sees(keys, bytes.clone(), 9);
    assert_eq!(
        ring.read(keys, bytes.start..bytes.end + 1),
        Err(libc::EFAULT)
    );
    assert_ne!(
        acquire(&domain, ring.nic, bytes.clone(), WRITE)
            .unwrap()
            .keys(),
        keys
    );
    drop(lease);
    assert_eq!(ring.read(keys, bytes), Err(libc::EFAULT));
}

#[test]
fn leases_outlive_the_threads_that_took_them() {
    let domain = open("watch=manual");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(1));
    let take_many = || {
        (0..300)
            .map(|_| acquire(&domain, nic, pages.all(), WRITE).unwrap())
            .collect::<Vec<_>>()
    };
    let leases: Vec<_> = (0..20)
        .flat_map(|_| thread::scope(|scope| scope.spawn(take_many).join().unwrap()))
        .collect();
    assert_eq!((domain.stats().leases, domain.stats().hits), (6000, 5999));
    domain.invalidate(pages.at(0) as _, 1).unwrap();
    assert_eq!(books.live().len(), 1);
    drop(leases);
    assert_eq!(books.live(), []);
    domain.close().unwrap();
}

#[test]
fn a_domain_can_be_closed_while_another_thread_releases() {
    for _ in 0..100 {
        let domain = open("watch=manual");
        let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(1));
        let lease = acquire(&domain, nic, pages.all(), WRITE).unwrap();
        domain.flush().unwrap();
        let releaser = thread::spawn(move || drop(lease));
        while domain.close().is_err() {
            thread::yield_now();
        }
        assert_eq!(books.live(), []);
        drop(domain);
        releaser.join().unwrap();
    }
}

#[test]
fn hits_go_on_while_a_registration_is_stuck() {
    let domain = open("watch=manual");
    let (pages, (entered, stuck), (proceed, gate)) =
        (Pages::new(2), mpsc::channel(), mpsc::channel::<()>());
    let (slow, gate) = (pages.at(1), Mutex::new(gate));
    let (_, nic) = Books::default()
        .hook(move |request| {
            if request.addr == slow {
                entered.send(()).unwrap();
                gate.lock().unwrap().recv().unwrap();
            }
            Ok(())
        })
        .add_to(&domain);
    // SAFETY: no remote right is asked for.
    let try_page = |index| unsafe { domain.try_acquire(nic, pages.at(index) as _, 1, WRITE) };
    assert!(try_page(0).is_none());
    let keys = acquire(&domain, nic, pages.span(0..1), WRITE)
        .unwrap()
        .keys();
    thread::scope(|scope| {
        scope.spawn(|| acquire(&domain, nic, pages.span(1..2), WRITE).unwrap());
        stuck.recv().unwrap();
        let fresh_thread =
            scope.spawn(|| (try_page(0).map(|lease| lease.keys()), try_page(1).is_none()));
        assert_eq!(fresh_thread.join().unwrap(), (Some(keys), true));
        proceed.send(()).unwrap();
    });
    assert!(try_page(1).is_some());
}

#[test]
fn a_change_during_registration_discards_it() {
    let domain = open("watch=uffd");
    let pages = Arc::new(Pages::new(1));
    let changed = Arc::clone(&pages);
    let (books, nic) = Books::default()
        .hook(move |_| {
            changed.renew(0..1, 1);
            Ok(())
        })
        .add_to(&domain);
    let lease = acquire(&domain, nic, pages.all(), WRITE).unwrap();
    assert_eq!((lease.keys().lkey, domain.stats().uncached), (4, 1));
    drop(lease);
    eventually("all is deregistered", || books.live().is_empty());
}

#[test]
fn callbacks_may_call_back_in_or_panic() {
    let domain = open("watch=manual");
    let (_, inner_nic) = Books::default().add_to(&domain);
    let (pages, handle) = (Pages::new(2), domain.clone());
    let (_, nic) = Books::default()
        .hook(move |request| {
            assert_eq!(request.len, page());
            handle.invalidate(std::ptr::dangling(), 1)?;
            acquire(&handle, inner_nic, request.addr..request.addr + 1, WRITE).map(drop)
        })
        .add_to(&domain);
    drop(acquire(&domain, nic, pages.span(0..1), WRITE).unwrap());
    let error = acquire(&domain, nic, pages.all(), WRITE).unwrap_err();
    assert!(error.to_string().contains("a callback panicked"), "{error}");
}

#[test]
fn deferred_invalidation_is_at_once_and_unpins_by_itself() {
    let domain = open("watch=manual");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(1));
    for key in 1..=50 {
        assert_eq!(
            acquire(&domain, nic, pages.all(), WRITE)
                .unwrap()
                .keys()
                .lkey,
            key
        );
        domain.invalidate_deferred(pages.at(0) as _, 1);
    }
    eventually("all is deregistered", || books.live().is_empty());
}

#[test]
fn a_key_is_announced_while_it_still_works() {
    let domain = open("watch=manual");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(1));
    let (announce, deaths) = mpsc::channel();
    let witness = books.clone();
    let report = move |dead: &pinfold::DeadKey| {
        announce
            .send((dead.clone(), witness.lookup(dead.keys)))
            .unwrap()
    };
    domain.on_key_death(report).unwrap();
    let lease = acquire(&domain, nic, pages.all(), WRITE).unwrap();
    assert_eq!(
        (lease.cookie(), lease.nic(), lease.access()),
        (1, Some(nic), WRITE)
    );
    domain.flush().unwrap();
    assert!(deaths.try_recv().is_err());
    drop(lease);
    let (dead, registered) = deaths.try_recv().unwrap();
    assert_eq!(
        (dead.nic, dead.keys, dead.range),
        (nic, Keys { lkey: 1, rkey: !1 }, pages.all())
    );
    assert_eq!((registered.is_some(), books.live()), (true, vec![]));
}
