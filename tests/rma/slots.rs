//! Spaces and slots, with io_uring as the NIC.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pinfold::space::{Slot, Space, Spaces};
use pinfold::{Access, Error, ErrorKind};

use crate::assert_fails;
use crate::support::{Books, Pages, Ring, acquire, open, page};

fn range(slot: &Slot) -> std::ops::Range<usize> {
    slot.addr()..slot.addr() + slot.len()
}

#[test]
fn spaces_parse_as_people_type_them() {
    for (typed, printed) in [
        (" HOST ", "host"),
        ("system:0", "host"),
        ("NUMA: 1", "numa:1"),
        ("huge:2 MiB", "huge:2M"),
        ("huge:1048576k", "huge:1G"),
        ("Cuda", "cuda:0"),
    ] {
        assert_eq!(typed.parse::<Space>().unwrap().to_string(), printed);
    }
    for typed in ["", "numa", "numa:-1", "huge:big", "gpu"] {
        assert_fails(typed.parse::<Space>(), libc::EINVAL, "as in host, numa:0");
    }
}

#[test]
fn the_list_has_capacity_and_use() {
    let spaces = Spaces::new(&open(""));
    let slot = spaces.allocate(Space::Host, 1000, Access::empty()).unwrap();
    let host = spaces.list().unwrap().remove(0);
    assert_eq!(
        (host.space, host.used, host.reserved),
        (Space::Host, 1024, 1 << 20)
    );
    assert!(
        host.free
            .is_some_and(|free| 0 < free && free < host.capacity)
    );
    slot.free().unwrap();
    spaces.trim().unwrap();
    let host = spaces.info(Space::Host).unwrap();
    assert_eq!((host.used, host.reserved), (0, 0));

    let refusal = |space, len| spaces.allocate(space, len, Access::empty());
    assert_fails(
        refusal(Space::Numa(9999), 1),
        libc::ENODEV,
        "no space numa:9999",
    );
    assert_fails(
        refusal(Space::HugePages(12345), 1),
        libc::ENODEV,
        "no space huge:12345",
    );
    assert_fails(
        refusal(Space::Host, usize::MAX),
        libc::ENOMEM,
        "bytes in all",
    );
    assert_fails(refusal(Space::Host, 1 << 50), libc::ENOMEM, "bytes in all");
    assert_fails(
        spaces.allocate(Space::Host, 1, Access::from_bits_retain(64)),
        libc::EINVAL,
        "0x40",
    );
}

#[test]
fn ten_thousand_slots_cost_a_few_registrations_and_hit_under_every_watch() {
    for watch in ["none", "manual", "auto"] {
        let domain = open(&format!("watch={watch}"));
        let (ring, spaces) = (Ring::add(&domain, 16), Spaces::new(&domain));
        let allocate = |n: usize| {
            spaces
                .allocate(Space::Host, 1 + n % 200, Access::empty())
                .unwrap()
        };
        let slots: Vec<_> = (0..10_000).map(allocate).collect();
        slots
            .iter()
            .zip(0..)
            .for_each(|(slot, n)| slot.memset(.., n as u8).unwrap());
        for (slot, n) in slots.iter().zip(0..) {
            let lease = acquire(&domain, ring.nic, range(slot), Access::LOCAL_WRITE).unwrap();
            assert_eq!(lease.keys(), slot.keys(ring.nic).unwrap());
            ring.assert_sees(lease.keys(), range(slot), n as u8);
        }
        let stats = domain.stats();
        assert_eq!(
            (stats.registrations, stats.hits, stats.misses),
            (2, 10_000, 0)
        );
        drop((slots, spaces));
        assert_eq!(domain.stats().pinned_bytes, 0);
        domain.close().unwrap();
    }
}

#[test]
fn allocating_and_freeing_in_a_loop_registers_once() {
    let domain = open("watch=none");
    let ((books, _), spaces) = (Books::default().add_to(&domain), Spaces::new(&domain));
    for len in (0..1000).map(|n| n * 1000) {
        spaces
            .allocate(Space::Host, len, Access::empty())
            .unwrap()
            .free()
            .unwrap();
    }
    assert_eq!(books.made(), 1);
}

#[test]
fn slots_with_other_rights_share_no_page_and_no_key() {
    let domain = open("watch=manual");
    let ((books, nic), spaces) = (Books::default().add_to(&domain), Spaces::new(&domain));
    let rights = [Access::empty(), Access::REMOTE_WRITE, Access::REMOTE_READ];
    let allocate = |n: usize| spaces.allocate(Space::Host, 100, rights[n % 3]).unwrap();
    let slots: Vec<_> = (0..60).map(allocate).collect();
    for (n, slot) in slots.iter().enumerate() {
        let (reach, access) = books.lookup(slot.keys(nic).unwrap()).unwrap();
        assert_eq!(access, rights[n % 3] | Access::LOCAL_WRITE);
        assert_eq!((reach.start % page(), reach.end % page()), (0, 0));
        for other in &slots {
            assert_eq!(reach.contains(&other.addr()), other.access() == access);
        }
    }
}

#[test]
fn a_borrowed_slot_exposes_its_own_bytes_only_and_while_it_lives() {
    let (domain, pages) = (open("watch=manual"), Pages::new(3));
    let nics = [(); 2].map(|()| Books::default().max_len(2 * page()).add_to(&domain));
    let bytes = pages.at(0) + 10..pages.at(2) + 20;
    // SAFETY: the pages outlive the slot, and nothing borrows them.
    let slot = unsafe {
        Spaces::new(&domain).register(bytes.start as _, bytes.len(), Access::REMOTE_WRITE)
    }
    .unwrap();
    let rights = Access::REMOTE_WRITE | Access::LOCAL_WRITE;
    for (books, _) in &nics {
        assert_eq!(
            books.live(),
            [
                (bytes.start..pages.at(2), rights),
                (pages.at(2)..bytes.end, rights)
            ]
        );
    }
    assert_fails(slot.keys(nics[0].1), libc::E2BIG, "reaches only");
    // A lease from the cache must not keep the slot's keys alive.
    let _lease = acquire(&domain, nics[0].1, pages.span(1..2), Access::empty()).unwrap();
    slot.deregister().unwrap();
    assert_eq!(nics[0].0.live(), [(pages.span(1..2), Access::empty())]);
    assert_eq!(nics[1].0.live(), []);
}

#[test]
fn a_slot_knows_who_owns_its_memory() {
    static CONSTANT: [u8; 5] = *b"fixed";
    let (domain, pages) = (open("watch=none"), Pages::new(1));
    let (ring, spaces) = (Ring::add(&domain, 4), Spaces::new(&domain));
    // SAFETY: the memory outlives the slots, and they only write what nothing borrows.
    let register = |addr: usize, len, access| unsafe { spaces.register(addr as _, len, access) };
    let borrowed = register(pages.at(0), 100, Access::LOCAL_WRITE).unwrap();
    let refused = borrowed.free().unwrap_err();
    assert_fails::<(), _>(Err(refused.error), libc::EPERM, "deregister it");
    let borrowed = refused.value;
    borrowed.memset(.., 9).unwrap();
    ring.assert_sees(borrowed.keys(ring.nic).unwrap(), range(&borrowed), 9);
    assert_fails(borrowed.memset(50..=100, 0), libc::ERANGE, "out of bounds");
    assert_fails(
        borrowed.read(usize::MAX, &mut [0; 2]),
        libc::ERANGE,
        "out of bounds",
    );
    borrowed.deregister().unwrap();

    let owned = spaces.allocate(Space::Host, 0, Access::empty()).unwrap();
    assert_fails(owned.deregister(), libc::EPERM, "free it");
    assert_fails(
        register(pages.at(0), page() + 1, Access::empty()),
        libc::EFAULT,
        "no access",
    );
    assert_fails(register(0, 1, Access::empty()), libc::EINVAL, "not memory");
    let constant = CONSTANT.as_ptr() as usize;
    assert_fails(
        register(constant, 5, Access::LOCAL_WRITE),
        libc::EFAULT,
        "read-only",
    );
    assert_fails(
        register(constant, 5, Access::empty())
            .unwrap()
            .write(0, b"x"),
        libc::EACCES,
        "read-only",
    );
}

#[test]
fn an_arena_shrinks_to_fit_a_limit() {
    let domain = open("watch=none");
    let small_only = |request: &pinfold::Request<'_>| match request.len <= 1 << 17 {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Limit, libc::ENOMEM, "too much")),
    };
    let ((_, nic), spaces) = (
        Books::default().hook(small_only).add_to(&domain),
        Spaces::new(&domain),
    );
    spaces
        .allocate(Space::Host, 100, Access::empty())
        .unwrap()
        .keys(nic)
        .unwrap();
    assert_fails(
        spaces.allocate(Space::Host, 1 << 18, Access::empty()),
        libc::ENOMEM,
        "too much",
    );
}

/// Runs `test` on a thread, so that a deadlock fails it.
fn without_hanging(test: impl FnOnce() + Send + 'static) {
    let (done, is_done) = mpsc::channel();
    std::thread::spawn(move || {
        test();
        done.send(())
    });
    is_done.recv_timeout(Duration::from_secs(60)).unwrap();
}

/// What a callback might do with the allocator that is calling it.
fn use_every_call(spaces: &Spaces) -> Slot {
    spaces.info(Space::Host).unwrap();
    spaces.trim().unwrap();
    drop(spaces.allocate(Space::Host, 64, Access::empty()).unwrap());
    spaces.allocate(Space::Host, 64, Access::empty()).unwrap()
}

#[test]
fn a_registrar_may_use_the_allocator_that_is_growing() {
    without_hanging(|| {
        let domain = open("watch=manual");
        let (spaces, made) = (Spaces::new(&domain), Arc::new(Mutex::new(None)));
        let (inner, inner_made, entered) = (spaces.clone(), made.clone(), AtomicBool::new(false));
        let hook = move |_: &pinfold::Request<'_>| {
            if !entered.swap(true, SeqCst) {
                *inner_made.lock().unwrap() = Some(use_every_call(&inner));
            }
            Ok(())
        };
        let (books, nic) = Books::default().hook(hook).add_to(&domain);
        let outer = spaces.allocate(Space::Host, 64, Access::empty()).unwrap();
        let inner = made.lock().unwrap().take().unwrap();
        for slot in [&outer, &inner] {
            let (reach, _) = books.lookup(slot.keys(nic).unwrap()).unwrap();
            assert!(reach.contains(&slot.addr()));
        }
        drop((outer, inner));
        spaces.trim().unwrap();
        assert_eq!(books.live(), []);
    });
}

#[test]
fn a_key_death_callback_may_use_the_allocator_that_drops_an_arena() {
    let ways_to_drop: [fn(&Spaces); 3] = [
        |spaces| spaces.trim().unwrap(),
        // The spare arena is too short for this.
        |spaces| drop(spaces.allocate(Space::Host, 2 << 20, Access::empty())),
        // An arena of this length is never kept.
        |spaces| drop(spaces.allocate(Space::Host, 65 << 20, Access::REMOTE_READ)),
    ];
    for drop_an_arena in ways_to_drop {
        without_hanging(move || {
            let domain = open("watch=manual");
            Books::default().add_to(&domain);
            let (spaces, (done, is_done)) = (Spaces::new(&domain), mpsc::channel());
            let (inner, entered) = (spaces.clone(), AtomicBool::new(false));
            let callback = domain.on_key_death(move |_| {
                if !entered.swap(true, SeqCst) {
                    drop(use_every_call(&inner));
                    done.send(()).unwrap();
                }
            });
            callback.unwrap();
            drop(spaces.allocate(Space::Host, 64, Access::empty()).unwrap());
            drop_an_arena(&spaces);
            is_done.recv().unwrap();
        });
    }
}

#[test]
fn threads_that_run_out_together_add_one_arena() {
    let domain = open("watch=none");
    let slow = |_: &pinfold::Request<'_>| {
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    };
    let (books, _) = Books::default().hook(slow).add_to(&domain);
    let spaces = Spaces::new(&domain);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| drop(spaces.allocate(Space::Host, 64, Access::empty()).unwrap()));
        }
    });
    assert_eq!(books.made(), 1);
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn slots_lie_on_their_node_and_in_huge_pages() {
    let domain = open("");
    let (ring, spaces) = (Ring::add(&domain, 4), Spaces::new(&domain));
    let listed: Vec<_> = spaces
        .list()
        .unwrap()
        .iter()
        .map(|info| info.space)
        .collect();
    for (space, mark) in [
        (Space::Numa(0), "bind:0"),
        (Space::HugePages(2 << 20), "kernelpagesize_kB=2048"),
    ] {
        assert!(listed.contains(&space));
        let slot = spaces.allocate(space, 5000, Access::empty()).unwrap();
        slot.memset(.., 3).unwrap();
        ring.assert_sees(slot.keys(ring.nic).unwrap(), range(&slot), 3);
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let line = maps
            .lines()
            .find(|line| line.starts_with(&format!("{:x} ", slot.addr())));
        assert!(line.unwrap().contains(mark), "{line:?}");
    }
    let too_much = spaces.allocate(Space::HugePages(2 << 20), 1 << 30, Access::empty());
    assert_fails(too_much, libc::ENOMEM, "reserve more");
}
