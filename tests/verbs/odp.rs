//! On-demand paging: on the double, and on Soft-RoCE, which has it for ranges in newer kernels.

use std::ptr;

use pinfold::{
    Access, Config, Domain, Nic, NicOptions, OdpLease, OdpOperations, OdpOptions, OdpPolicy,
    OdpScope, Prefetch, Result, Transport,
};

use crate::double::{count, on_double};
use crate::kit::loopback::Device;
use crate::rig::{MIB, Memory, PAGES, REMOTE, Rig, assert_refused, pattern};
use crate::support::kernel_pinned;

const CAPABLE: &str = "full,odp=3,rc=0x3f,ud=1,prefetch=1";

fn acquire(
    rig: &Rig,
    nic: usize,
    memory: &Memory,
    access: Access,
    options: OdpOptions,
) -> Result<OdpLease> {
    // SAFETY: the memory is only used through raw pointers, and the only peer is the test.
    unsafe {
        rig.domain
            .acquire_on_demand(rig.nics[nic], memory.as_ptr(), memory.len, access, &options)
    }
}

fn whole(domain: &Domain, access: Access, scope: OdpScope) -> Result<OdpLease> {
    // SAFETY: the only peer is the test.
    unsafe {
        domain.acquire_on_demand(
            Nic::new(0),
            ptr::null(),
            0,
            access,
            &OdpOptions::default().scope(scope),
        )
    }
}

fn prefer() -> OdpOptions {
    OdpOptions::default().policy(OdpPolicy::Prefer)
}

#[test]
fn capabilities_are_asked_once_and_only_when_needed() {
    on_double(&format!("{CAPABLE} idle,odp=3"), || {
        let (rig, memory) = (Rig::manual(), Memory::new(PAGES));
        drop(memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap());
        assert_eq!(count("capability_queries"), 0);
        std::thread::scope(|scope| {
            let (domain, nic) = (&rig.domain, rig.nics[0]);
            (0..4).for_each(|_| drop(scope.spawn(move || domain.odp_capabilities(nic).unwrap())));
        });
        drop(acquire(&rig, 0, &memory, REMOTE, OdpOptions::default()).unwrap());
        let found = rig.domain.odp_capabilities(rig.nics[0]).unwrap();
        assert_eq!(count("capability_queries"), 1);
        assert!(found.ranges && found.whole_address_space);
        assert_eq!(found.operations(Transport::Reliable), OdpOperations::all());
        assert_eq!(found.operations(Transport::Datagram), OdpOperations::SEND);
        assert_eq!(
            found.operations(Transport::Unreliable),
            OdpOperations::empty()
        );
    });
}

#[test]
fn a_range_has_byte_bounds_and_ends_with_its_lease() {
    on_double(CAPABLE, || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(1000));
        let lease = acquire(&rig, 0, &memory, REMOTE, OdpOptions::default()).unwrap();
        let rkey = lease.keys().rkey;
        assert!(lease.fallback().is_none());
        assert_eq!((count("odp_mrs"), rig.domain.stats().pinned_bytes), (1, 0));
        rig.prove(0, &memory, rkey);
        assert!(
            rig.wires[0]
                .read_with_rkey(memory.addr + 1000, 1, rkey)
                .is_err()
        );
        assert_refused(rig.domain.close(), libc::EBUSY, "in use");
        drop(lease);
        assert!(rig.wires[0].read_with_rkey(memory.addr, 1, rkey).is_err());
    });
}

#[test]
fn the_whole_address_space_is_registered_once_per_pd_and_rights() {
    on_double(CAPABLE, || {
        let device = Device::open("full").unwrap();
        let domains = [(); 2].map(|()| Domain::open(&Config::default()).unwrap());
        for domain in &domains {
            // SAFETY: the device outlives the domains' use of it.
            unsafe { domain.add_pd(device.pd(), &NicOptions::default()) }.unwrap();
        }
        let keys = |domain, access| {
            whole(domain, access, OdpScope::WholeAddressSpace)
                .unwrap()
                .keys()
        };
        let writable = keys(&domains[0], Access::LOCAL_WRITE);
        assert_eq!(keys(&domains[0], Access::LOCAL_WRITE), writable);
        assert_eq!(keys(&domains[1], Access::LOCAL_WRITE), writable);
        assert_ne!(keys(&domains[1], Access::LOCAL_READ), writable);
        assert_eq!(count("implicit_mrs"), 2);

        domains[0].close().unwrap();
        let (mut wire, later) = (device.loopback().unwrap(), Memory::new(PAGES));
        let bytes = later.fill(1);
        assert_eq!(
            wire.read_with_lkey(later.addr, later.len, writable.lkey)
                .unwrap(),
            bytes
        );
        assert!(wire.read_with_rkey(later.addr, 1, writable.rkey).is_err());

        domains[1].close().unwrap();
        // The double aborts if a region is left on it.
        drop((wire, device));
    });
}

#[test]
fn remote_rights_on_the_whole_address_space_need_their_opt_in() {
    on_double(CAPABLE, || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        for right in [
            Access::REMOTE_READ,
            Access::REMOTE_WRITE,
            Access::REMOTE_ATOMIC,
        ] {
            let options = prefer().scope(OdpScope::WholeAddressSpace);
            assert_refused(
                acquire(&rig, 0, &memory, right, options),
                libc::EACCES,
                "opt in",
            );
        }
        assert_eq!(count("implicit_mrs"), 0);
        let exposed = whole(&rig.domain, REMOTE, OdpScope::ExposeWholeAddressSpace).unwrap();
        rig.prove(0, &memory, exposed.keys().rkey);
        // An exposed region never stands in for one that was asked for without the rights.
        let local = whole(
            &rig.domain,
            Access::LOCAL_WRITE,
            OdpScope::WholeAddressSpace,
        )
        .unwrap();
        assert!(
            rig.wires[0]
                .read_with_rkey(memory.addr, 1, local.keys().rkey)
                .is_err()
        );
    });
}

#[test]
fn require_names_what_is_missing_and_prefer_pins() {
    on_double("none some,odp=1,rc=0x7,ud=1", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let (plain, write) = (OdpOptions::default(), Access::REMOTE_WRITE);
        for (nic, access, options, missing) in [
            (0, write, plain, "none has no on-demand paging: "),
            (
                1,
                write,
                plain.scope(OdpScope::ExposeWholeAddressSpace),
                "of the whole address space",
            ),
            (
                1,
                Access::all(),
                plain,
                "for read, atomic on reliable connections",
            ),
            (
                1,
                write,
                plain.operations(OdpOperations::SHARED_RECEIVE),
                "for shared receive on",
            ),
            (
                1,
                write,
                plain.transport(Transport::Datagram),
                "for write on datagrams",
            ),
        ] {
            assert_refused(
                acquire(&rig, nic, &memory, access, options),
                libc::EOPNOTSUPP,
                missing,
            );
            let pinned = acquire(
                &rig,
                nic,
                &memory,
                access,
                options.policy(OdpPolicy::Prefer),
            )
            .unwrap();
            assert!(pinned.fallback().unwrap().to_string().contains(missing));
            rig.prove(nic, &memory, pinned.keys().rkey);
        }
        let datagram = plain.transport(Transport::Datagram);
        assert_refused(
            acquire(&rig, 1, &memory, Access::LOCAL_WRITE, datagram),
            libc::EOPNOTSUPP,
            "for receive",
        );
        assert_eq!(count("odp_mrs"), 0);
        assert!(
            acquire(&rig, 1, &memory, Access::LOCAL_READ, datagram)
                .unwrap()
                .fallback()
                .is_none()
        );
    });
}

#[test]
fn bad_ranges_are_refused_and_an_empty_one_registers_nothing() {
    on_double(CAPABLE, || {
        let rig = Rig::manual();
        // SAFETY: nothing is registered.
        let acquire = |nic, addr, len, access| unsafe {
            rig.domain.acquire_on_demand(
                Nic::new(nic),
                ptr::without_provenance(addr),
                len,
                access,
                &prefer(),
            )
        };
        // To verbs, this one would mean the whole address space.
        assert_refused(
            acquire(0, 0, usize::MAX, REMOTE),
            libc::EINVAL,
            "null or wraps",
        );
        assert_refused(
            acquire(0, 4096, usize::MAX, REMOTE),
            libc::EINVAL,
            "null or wraps",
        );
        assert_refused(
            acquire(0, 4096, 1, Access::from_bits_retain(64)),
            libc::EINVAL,
            "unknown flags",
        );
        assert_refused(acquire(9, 4096, 1, REMOTE), libc::EINVAL, "no NIC 9");
        drop(acquire(0, 0, 0, REMOTE).unwrap());
        assert_eq!(count("odp_mrs"), 0);
    });
}

#[test]
fn prefetch_reaches_the_nic_in_parts_that_fit() {
    on_double(&format!("{CAPABLE} plain,odp=1,rc=0x3f"), || {
        let (rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let (start, read, write) = (
            memory.as_ptr(),
            Prefetch::default(),
            Prefetch::default().write(true).wait(true),
        );
        let lease = acquire(&rig, 0, &memory, Access::LOCAL_READ, OdpOptions::default()).unwrap();
        lease.prefetch(start, PAGES, read).unwrap();
        lease.prefetch(start, 0, read).unwrap();
        assert_refused(
            lease.prefetch(start, PAGES + 1, read),
            libc::EINVAL,
            "stay within",
        );
        assert_refused(lease.prefetch(start, 1, write), libc::EACCES, "read-only");

        let all = whole(
            &rig.domain,
            Access::LOCAL_WRITE,
            OdpScope::WholeAddressSpace,
        )
        .unwrap();
        all.prefetch(start, 5 << 30, write).unwrap();
        assert_eq!(
            ["prefetches", "write_prefetches", "waited_prefetches"].map(count),
            [6, 5, 5]
        );
        assert_eq!(count("prefetched_bytes") as usize, PAGES + (5 << 30));

        let lease = acquire(&rig, 1, &memory, REMOTE, OdpOptions::default()).unwrap();
        assert_refused(
            lease.prefetch(start, 1, read),
            libc::EOPNOTSUPP,
            "go on without",
        );
    });
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn soft_roce_without_it_refuses_and_prefer_uses_the_cache() {
    let (mut rig, memory) = (Rig::new(&Config::default()), Memory::new(PAGES));
    assert!(!rig.domain.odp_capabilities(rig.nics[0]).unwrap().ranges);
    for scope in [OdpScope::Range, OdpScope::ExposeWholeAddressSpace] {
        let required = acquire(&rig, 0, &memory, REMOTE, OdpOptions::default().scope(scope));
        assert_refused(required, libc::EOPNOTSUPP, "rxe0 has no on-demand paging");
        memory.remap();
        for _ in 0..2 {
            let pinned = acquire(&rig, 0, &memory, REMOTE, prefer().scope(scope)).unwrap();
            pinned
                .prefetch(memory.as_ptr(), PAGES, Prefetch::default())
                .unwrap();
            rig.prove(0, &memory, pinned.keys().rkey);
        }
    }
    assert_eq!((rig.domain.stats().misses, rig.domain.stats().hits), (2, 2));
}

#[test]
#[ignore = "skipped: needs a guest whose Soft-RoCE pages on demand (tools/source-kernel)"]
fn soft_roce_with_it_pins_nothing_and_follows_the_mapping() {
    // More than the guest's memlock limit.
    let (mut rig, memory) = (Rig::new(&Config::default()), Memory::new(64 * MIB));
    let before = kernel_pinned();
    let lease = acquire(&rig, 0, &memory, REMOTE, OdpOptions::default()).unwrap();
    let keys = lease.keys();
    for seed in 0..3 {
        rig.prove(0, &memory, keys.rkey);
        assert_eq!(kernel_pinned(), before);
        memory.remap();
        let bytes = pattern(seed, PAGES);
        // SAFETY: the mapping is longer than that, and nothing borrows it.
        unsafe { memory.as_ptr().copy_from(bytes.as_ptr(), PAGES) };
        let sent = rig.wires[0].read_with_lkey(memory.addr, PAGES, keys.lkey);
        assert!(sent.unwrap() == bytes, "the key reads the old pages");
    }
    let past_the_end = rig.wires[0].read_with_rkey(memory.addr + memory.len, 1, keys.rkey);
    assert!(past_the_end.is_err());
    drop(lease);
    assert!(
        rig.wires[0]
            .read_with_rkey(memory.addr, 1, keys.rkey)
            .is_err()
    );
    assert_eq!(rig.domain.stats().misses, 0);
}

#[test]
#[ignore = "skipped: needs a guest whose Soft-RoCE pages on demand (tools/source-kernel)"]
fn soft_roce_with_it_still_lacks_the_whole_address_space() {
    let (mut rig, memory) = (Rig::new(&Config::default()), Memory::new(PAGES));
    let whole = OdpOptions::default().scope(OdpScope::ExposeWholeAddressSpace);
    let required = acquire(&rig, 0, &memory, REMOTE, whole);
    assert_refused(required, libc::EOPNOTSUPP, "of the whole address space");
    let pinned = acquire(&rig, 0, &memory, REMOTE, whole.policy(OdpPolicy::Prefer)).unwrap();
    assert!(pinned.fallback().is_some());
    rig.prove(0, &memory, pinned.keys().rkey);
}
