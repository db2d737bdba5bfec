//! One region on four Soft-RoCE devices. tests/guest/verbs.sh runs these on each registration path.

use std::process::Command;

use pinfold::{
    Access, Config, Descriptor, DescriptorTable, Nic, NicOptions, PreregisterOptions, Watch,
};

use crate::double::{count, on_double};
use crate::kit::loopback::{Device, Loopback};
use crate::kit::verbs::{Verbs, ffi::ibv_pd};
use crate::rig::{Memory, PAGES, REMOTE, Rig, assert_refused};
use crate::support::eventually;

/// Checks that the path is the one that the script set up.
pub fn guest_rig() -> Rig {
    let rig = Rig::new(&Config::default());
    let expected = match std::env::var("EXPECTED_PATH").unwrap().as_str() {
        "kernel" => (Watch::Module, true),
        "watched" => (Watch::Module, false),
        _ => (Watch::Uffd, false),
    };
    for &nic in &rig.nics {
        assert_eq!(
            (
                rig.domain.watch(),
                rig.domain.registers_in_kernel(nic).unwrap()
            ),
            expected
        );
    }
    rig
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_buffer_is_written_through_each_nic_and_one_unmap_retires_all() {
    let (mut rig, memory) = (guest_rig(), Memory::new(PAGES));
    for generation in 0..2 {
        for nic in 0..4 {
            for _ in 0..2 {
                let lease = memory.acquire(&rig.domain, rig.nics[nic], REMOTE).unwrap();
                rig.prove(nic, &memory, lease.keys().rkey);
            }
            let paid: Vec<_> = (0..4)
                .map(|other| generation + u64::from(other <= nic))
                .collect();
            assert_eq!(rig.registrations(), paid);
        }
        let stats = rig.domain.stats();
        assert_eq!((stats.regions, stats.invalidations), (1, generation));
        memory.remap();
    }
    let in_kernel = rig.domain.registers_in_kernel(rig.nics[0]).unwrap();
    assert_eq!(
        rig.domain.stats().kernel_registrations,
        if in_kernel { 8 } else { 0 }
    );
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_key_of_one_nic_is_not_offered_for_another() {
    let (mut rig, memory) = (guest_rig(), Memory::new(PAGES));
    let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
    assert!(
        rig.wires[2]
            .read_with_rkey(memory.addr, 1, lease.keys().rkey)
            .is_err()
    );
    // SAFETY: the memory is only used through raw pointers.
    let cached = unsafe {
        rig.domain
            .try_acquire(rig.nics[2], memory.as_ptr(), PAGES, REMOTE)
    };
    assert!(cached.is_none());
    let keys = lease.keys_for(rig.nics[2]).unwrap();
    rig.prove(2, &memory, keys.rkey);
    assert_eq!(
        memory
            .acquire(&rig.domain, rig.nics[2], REMOTE)
            .unwrap()
            .keys(),
        keys
    );
    assert_eq!(rig.registrations(), [1, 0, 1, 0]);
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_lease_on_remapped_memory_keeps_its_keys_and_refuses_a_new_nic() {
    let (mut rig, memory) = (guest_rig(), Memory::new(PAGES));
    let old = memory.fill(1);
    let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
    let second = lease.keys_for(rig.nics[1]).unwrap();
    memory.remap();
    memory.fill(2);
    assert_refused(lease.keys_for(rig.nics[2]), libc::ESTALE, "changed");
    for (nic, keys) in [lease.keys(), second].into_iter().enumerate() {
        assert!(
            rig.wires[nic]
                .read_with_rkey(memory.addr, PAGES, keys.rkey)
                .unwrap()
                == old
        );
    }
    assert_eq!(rig.registrations(), [1, 1, 0, 0]);
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_callers_second_pd_on_a_device_is_added_under_a_lease() {
    let device = Device::open("rxe0").unwrap();
    let (mut rig, memory) = (guest_rig(), Memory::new(PAGES));
    let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
    // SAFETY: the device outlives the rig.
    let nic = unsafe {
        rig.wires.push(Loopback::new(device.pd()).unwrap());
        rig.domain
            .add_pd(device.pd(), &NicOptions::default().relaxed_ordering(true))
            .unwrap()
    };
    assert_eq!(
        rig.domain.registers_in_kernel(nic).unwrap(),
        rig.domain.registers_in_kernel(rig.nics[0]).unwrap()
    );
    let rkey = lease.keys_for(nic).unwrap().rkey;
    rig.prove(4, &memory, rkey);
    assert!(rig.wires[0].read_with_rkey(memory.addr, 1, rkey).is_err());
}

/// Makes protection domains, uses each with a cached key and a window, and frees it.
fn give_back_pds(rig: &Rig, name: &str, rounds: u64, mut check: impl FnMut(Nic)) {
    let (device, memory) = (Device::open(name).unwrap(), Memory::new(PAGES));
    let (raw, verbs) = (device.pd().cast::<ibv_pd>(), Verbs::system().unwrap());
    for round in 0..rounds {
        // SAFETY: each protection domain is freed once its connection and its NIC are gone.
        unsafe {
            let pd = (verbs.ibv_alloc_pd)((*raw).context);
            let nic = rig.domain.add_pd(pd.cast(), &NicOptions::default());
            let nic = nic.unwrap();
            let access = REMOTE | Access::RELAXED_ORDERING;
            let lease = memory.acquire(&rig.domain, nic, access).unwrap();
            if round % 32 == 0 {
                let (mut wire, bytes) = (Loopback::new(pd.cast()).unwrap(), memory.fill(round));
                let seen = wire.read_with_rkey(memory.addr, PAGES, lease.keys().rkey);
                assert!(seen.unwrap() == bytes);
                assert_refused(rig.domain.remove_nic(nic), libc::EBUSY, "in use");
                check(nic);
            }
            let window = rig
                .domain
                .acquire_revocable(nic, memory.as_ptr(), PAGES, REMOTE);
            drop((lease, window.unwrap()));
            rig.domain.remove_nic(nic).unwrap();
            assert_eq!((verbs.ibv_dealloc_pd)(pd), 0);
        }
    }
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_pd_that_was_given_back_can_be_freed() {
    let rig = guest_rig();
    let in_kernel = |nic| rig.domain.registers_in_kernel(nic).unwrap();
    give_back_pds(&rig, "rxe0", 3, |nic| {
        assert_eq!(in_kernel(nic), in_kernel(rig.nics[0]))
    });
}

#[test]
fn a_pd_that_was_given_back_has_no_mr() {
    on_double("a,windows=1", || {
        // More than a domain has NIC numbers.
        give_back_pds(&Rig::manual(), "a", 70, |nic| assert_eq!(nic.index(), 1));
        assert_eq!(count("relaxed_mrs"), 70);
    });
}

/// Reads a pre-registered region as a peer would, with nothing but its key and packed descriptor.
fn read_by_descriptor(rig: &mut Rig, used: [usize; 2]) -> usize {
    const KEY: u64 = 42;
    let (memory, skipped) = (Memory::new(5 * PAGES), 123);
    let bytes = &memory.fill(7)[skipped..];
    let nics = used.map(|nic| rig.nics[nic]);
    let options = PreregisterOptions::default().nics(&nics).key(KEY);
    // SAFETY: the memory is only used through raw pointers, and outlives the region.
    let region = unsafe {
        rig.domain
            .preregister(memory.as_ptr().add(skipped), bytes.len(), REMOTE, &options)
    }
    .unwrap();

    let mut peer = DescriptorTable::new();
    peer.insert(Descriptor::from_bytes(&region.descriptor().unwrap().to_bytes()).unwrap())
        .unwrap();
    assert_refused(peer.resolve(KEY, 1, 0, 1), libc::ENODEV, "no key for NIC 1");
    let mut transfers = 0;
    for nic in used {
        let mut seen = Vec::new();
        while seen.len() < bytes.len() {
            let at = peer.resolve(KEY, nic as u32, seen.len() as u64, 1).unwrap();
            seen.extend(
                rig.wires[nic]
                    .read_with_rkey(at.addr as usize, at.reach as usize, at.rkey)
                    .unwrap(),
            );
            transfers += 1;
        }
        assert!(seen == bytes);
    }
    transfers
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn one_key_reaches_a_region_through_its_nics() {
    let mut rig = guest_rig();
    assert_eq!(read_by_descriptor(&mut rig, [0, 3]), 2);
    assert_eq!(rig.registrations(), [1, 0, 0, 1]);
}

#[test]
fn one_key_reaches_a_region_that_is_in_pieces() {
    on_double("a b c,max_mr_size=0x20000", || {
        let mut rig = Rig::manual();
        assert_eq!(read_by_descriptor(&mut rig, [0, 2]), 6);
        assert_eq!(rig.registrations(), [3, 0, 3]);
    });
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn removal_under_live_leases_fails_one_nic_alone() {
    let (mut rig, held, idle, fresh) = (
        guest_rig(),
        Memory::new(PAGES),
        Memory::new(PAGES),
        Memory::new(PAGES),
    );
    let lease = held.acquire(&rig.domain, rig.nics[3], REMOTE).unwrap();
    let survivor = lease.keys_for(rig.nics[0]).unwrap();
    drop(idle.acquire(&rig.domain, rig.nics[3], REMOTE).unwrap());

    // Soft-RoCE cannot cut off an open context. Its removal tells the module, takes the device
    // file away, and then waits for the context to be closed.
    let files = || {
        std::fs::read_dir("/sys/class/infiniband_verbs")
            .unwrap()
            .count()
    };
    let before = files();
    let mut deletion = Command::new("rdma")
        .args(["link", "delete", "rxe3"])
        .spawn()
        .unwrap();
    eventually("the device file went", || files() < before);

    if rig.domain.registers_in_kernel(rig.nics[3]).unwrap() {
        assert_refused(
            fresh.acquire(&rig.domain, rig.nics[3], REMOTE),
            libc::ENODEV,
            "use another NIC",
        );
    }
    assert_refused(
        rig.domain.add_device("rxe3", &NicOptions::default()),
        libc::ENODEV,
        "rxe0, rxe1, rxe2",
    );
    rig.prove(0, &held, survivor.rkey);
    rig.prove(1, &held, lease.keys_for(rig.nics[1]).unwrap().rkey);
    for memory in [&idle, &fresh] {
        let lease = memory.acquire(&rig.domain, rig.nics[2], REMOTE).unwrap();
        rig.prove(2, memory, lease.keys().rkey);
    }
    drop(lease);
    drop(rig);
    assert!(deletion.wait().unwrap().success());
}
