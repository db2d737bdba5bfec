//! Revocable leases. Each check runs on the double, as several kinds of NIC, and on Soft-RoCE.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use pinfold::{Access, Config, Domain, Lease, Nic, NicOptions, Result, Watch};

use crate::double::{count, on_double};
use crate::kit::loopback::Loopback;
use crate::nics::guest_rig;
use crate::rig::{Memory, PAGES, REMOTE, Rig, assert_refused, pattern};
use crate::support::page;

/// Windows as on mlx5, as on Soft-RoCE, that cannot be unbound, and none as on EFA.
const KINDS: &str = "a,windows=1 b,windows=2 c,windows=3 d";

fn revocable(domain: &Domain, nic: Nic, bytes: &Range<usize>, access: Access) -> Result<Lease> {
    // SAFETY: the tests' memory is only used through raw pointers.
    unsafe { domain.acquire_revocable(nic, bytes.start as _, bytes.len(), access) }
}

fn lease(rig: &Rig, nic: usize, bytes: &Range<usize>) -> Lease {
    revocable(&rig.domain, rig.nics[nic], bytes, REMOTE).unwrap()
}

fn part(memory: &Memory, bytes: Range<usize>) -> Range<usize> {
    memory.addr + bytes.start..memory.addr + bytes.end
}

/// Whether a peer can change a byte.
fn reaches(wire: &mut Loopback, addr: usize, rkey: u64) -> bool {
    // SAFETY: the byte is mapped, and only used through raw pointers.
    unsafe {
        let new = !(addr as *const u8).read_volatile();
        let is_accepted = wire.write_with_rkey(addr, rkey, &[new]).is_ok();
        assert_eq!((addr as *const u8).read_volatile() == new, is_accepted);
        is_accepted
    }
}

/// Gives how many registrations three leases on the same bytes took.
fn check_bounds_and_death(rig: &mut Rig, nic: usize) -> u64 {
    let memory = Memory::new(PAGES);
    let (bytes, before) = (part(&memory, 100..9000), rig.registrations()[nic]);
    // A wider window must not widen the others.
    let _wider = lease(rig, nic, &part(&memory, 50..9050));
    for round in 0..3 {
        let (lease, expected) = (lease(rig, nic, &bytes), memory.fill(round));
        let (keys, wire) = (lease.keys(), &mut rig.wires[nic]);
        assert_eq!(lease.range(), bytes);
        assert_eq!(lease.access(), REMOTE | Access::LOCAL_WRITE);
        assert_eq!(lease.nic(), Some(rig.nics[nic]));
        let by_peer = wire.read_with_rkey(bytes.start, bytes.len(), keys.rkey);
        let by_nic = wire.read_with_lkey(bytes.start, bytes.len(), keys.lkey);
        assert!(by_peer.unwrap() == expected[100..9000] && by_nic.unwrap() == expected[100..9000]);
        let edges = [bytes.start - 1, bytes.start, bytes.end - 1, bytes.end];
        let reached = edges.map(|addr| reaches(wire, addr, keys.rkey));
        assert_eq!(reached, [false, true, true, false], "NIC {nic}");

        let clone = lease.try_clone().unwrap();
        drop(lease);
        assert!(reaches(wire, bytes.start, clone.keys().rkey));
        drop(clone);
        assert!(!reaches(wire, bytes.start, keys.rkey), "NIC {nic}");
    }
    rig.registrations()[nic] - before - 1
}

fn check_rights_and_remapping(rig: &mut Rig, nic: usize) {
    let memory = Memory::new(PAGES);
    let (bytes, old) = (part(&memory, 0..PAGES), memory.fill(1));
    let cached = memory.acquire(&rig.domain, rig.nics[nic], REMOTE).unwrap();
    drop(lease(rig, nic, &bytes));
    let [readable, local] = [Access::REMOTE_READ, Access::LOCAL_WRITE]
        .map(|access| revocable(&rig.domain, rig.nics[nic], &bytes, access).unwrap());
    assert!(!reaches(
        &mut rig.wires[nic],
        memory.addr,
        readable.keys().rkey
    ));
    assert_eq!(local.keys().rkey, 0);
    assert!(readable.is_current());
    let other = rig.nics[(nic + 1) % rig.nics.len()];
    assert_refused(readable.keys_for(other), libc::EOPNOTSUPP, "one NIC");

    memory.remap();
    assert!(!readable.is_current());
    let fresh = lease(rig, nic, &bytes);
    rig.prove(nic, &memory, fresh.keys().rkey);
    for lease in [&readable, &cached] {
        let seen = rig.wires[nic].read_with_rkey(memory.addr, PAGES, lease.keys().rkey);
        assert!(seen.unwrap() == old);
    }

    // The kernel pins for writing beneath any window.
    let expected = memory.fill(2);
    // SAFETY: nothing writes the memory from here on.
    let sealed = unsafe { libc::mprotect(memory.as_ptr().cast(), PAGES, libc::PROT_READ) };
    assert_eq!(sealed, 0);
    rig.domain.flush().unwrap();
    let lease = revocable(&rig.domain, rig.nics[nic], &bytes, Access::REMOTE_READ).unwrap();
    let seen = rig.wires[nic].read_with_rkey(memory.addr, PAGES, lease.keys().rkey);
    assert!(seen.unwrap() == expected);
    let writable = revocable(&rig.domain, rig.nics[nic], &bytes, REMOTE);
    assert_eq!(writable.unwrap_err().errno(), libc::EFAULT);
}

fn check_threads(rig: &Rig, nic: usize, rounds: u64) {
    let (memory, domain, nic) = (Memory::new(PAGES), &rig.domain, rig.nics[nic]);
    let work = |bytes: Range<usize>| {
        // SAFETY: the domain outlives the connection.
        let mut wire = unsafe { Loopback::new(domain.raw_pd(nic).unwrap()) }.unwrap();
        let mut rkey = 0;
        for round in 0..rounds {
            let (lease, sent) = (
                revocable(domain, nic, &bytes, REMOTE).unwrap(),
                pattern(round, 64),
            );
            rkey = lease.keys().rkey;
            // SAFETY: the bytes are this thread's, and only used through raw pointers.
            unsafe {
                wire.write_with_rkey(bytes.start, rkey, &sent).unwrap();
                assert_eq!((bytes.start as *const [u8; 64]).read_volatile(), *sent);
            }
        }
        assert!(!reaches(&mut wire, bytes.start, rkey));
    };
    thread::scope(|scope| {
        for at in (0..8).map(|thread| memory.addr + 64 * thread) {
            scope.spawn(move || work(at..at + 64));
        }
    });
}

fn check_fork(rig: &mut Rig) {
    let memory = Memory::new(PAGES);
    let bytes = part(&memory, 0..PAGES);
    let held = lease(rig, 0, &bytes);
    // SAFETY: the child ends with `_exit`.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let inherited = revocable(&rig.domain, rig.nics[0], &bytes, REMOTE);
            assert_refused(inherited, libc::EPERM, "fork");
            assert_refused(held.try_clone(), libc::EPERM, "fork");
            drop(held);
            let (mut own, memory) = (Rig::uffd(), Memory::new(PAGES));
            let lease = lease(&own, 0, &part(&memory, 0..PAGES));
            assert!(own.domain.has_windows(own.nics[0]).unwrap());
            own.prove(0, &memory, lease.keys().rkey);
        }));
        // SAFETY: it runs no destructor of the parent's.
        unsafe { libc::_exit(passed.is_err().into()) }
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    let rkey = held.keys().rkey;
    rig.prove(0, &memory, rkey);
    drop(held);
    assert!(!reaches(&mut rig.wires[0], memory.addr, rkey));
}

/// The NIC is the last that `rig` has.
fn check_removal(rig: &mut Rig) {
    let (memory, nic) = (Memory::new(PAGES), rig.nics.len() - 1);
    rig.wires.pop();
    let held = lease(rig, nic, &part(&memory, 0..9));
    assert_refused(rig.domain.remove_nic(rig.nics[nic]), libc::EBUSY, "in use");
    drop(held);
    rig.domain.remove_nic(rig.nics[nic]).unwrap();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_window_is_exact_and_dies_in_the_guest() {
    let mut rig = guest_rig();
    assert!(rig.domain.has_windows(rig.nics[0]).unwrap());
    // Soft-RoCE needs an MR of just these bytes, until it heeds a window's bounds.
    assert!(check_bounds_and_death(&mut rig, 0) <= 1);
    check_rights_and_remapping(&mut rig, 1);
    check_threads(&rig, 2, 10);
    check_fork(&mut rig);
    check_removal(&mut rig);
}

#[test]
fn a_key_is_exact_and_dies_on_each_kind_of_nic() {
    on_double(KINDS, || {
        let mut rig = Rig::uffd();
        let has = [0, 1, 2, 3].map(|nic| rig.domain.has_windows(rig.nics[nic]).unwrap());
        assert_eq!(has, [true, true, false, false]);
        let scratch_mrs = count("remote_mrs");
        assert_eq!(
            [0, 1].map(|nic| check_bounds_and_death(&mut rig, nic)),
            [0, 1]
        );
        assert_eq!(count("remote_mrs"), scratch_mrs);
        assert_eq!(
            [2, 3].map(|nic| check_bounds_and_death(&mut rig, nic)),
            [3, 3]
        );
        (0..4).for_each(|nic| check_rights_and_remapping(&mut rig, nic));
    });
}

#[test]
fn a_pin_is_shared_with_local_leases_on_a_nic_that_has_no_windows() {
    on_double(KINDS, || {
        let (mut rig, memory) = (Rig::uffd(), Memory::new(PAGES));
        let (_window, expected) = (lease(&rig, 0, &part(&memory, 0..PAGES)), memory.fill(1));
        let local = memory.acquire(&rig.domain, rig.nics[3], Access::LOCAL_WRITE);
        let local = local.unwrap();
        assert_eq!(
            (local.access(), rig.domain.stats().regions),
            (Access::LOCAL_WRITE, 1)
        );
        let seen = rig.wires[3].read_with_lkey(memory.addr, PAGES, local.keys().lkey);
        assert!(seen.unwrap() == expected);
    });
}

#[test]
fn threads_forks_and_removal_leave_other_keys_alone() {
    on_double("a,windows=1 b,windows=2", || {
        let mut rig = Rig::uffd();
        (0..2).for_each(|nic| check_threads(&rig, nic, 200));
        check_fork(&mut rig);
        check_removal(&mut rig);
    });
}

#[test]
fn a_key_does_not_come_back_within_4096_leases() {
    on_double("a,windows=1", || {
        let (rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let keys = (0..4096).map(|_| lease(&rig, 0, &part(&memory, 0..9)).keys().rkey);
        assert_eq!(keys.collect::<HashSet<_>>().len(), 4096);
        assert_eq!((rig.registrations()[0], count("live_mws")), (1, 32));
        rig.domain.evict(u64::MAX).unwrap();
        assert_eq!(count("live_mws"), 0);
    });
}

#[test]
fn a_failed_bind_or_unbind_and_a_lack_of_windows_cost_only_a_registration() {
    // The trial takes the first two binds.
    let devices = "a,windows=1,bad_bind=3 b,windows=1,bad_bind=4 c,windows=1,max_mw=1";
    on_double(devices, || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        for nic in [0, 0, 1, 1, 2, 2] {
            let lease = lease(&rig, nic, &part(&memory, 1..9));
            let (rkey, wire) = (lease.keys().rkey, &mut rig.wires[nic]);
            assert!(reaches(wire, memory.addr + 1, rkey) && !reaches(wire, memory.addr, rkey));
            drop(lease);
            assert!(!reaches(wire, memory.addr + 1, rkey));
        }
        assert!(rig.domain.stats().uncached >= 2);
    });
}

#[test]
fn what_no_window_can_serve_is_registered_once_for_each_lease() {
    on_double("a,windows=1,fail=5 b,windows=1", || {
        let mut config = Config::default();
        config.watch = Some(Watch::None);
        let domain = Domain::open(&config).unwrap();
        let nics = domain.add_all_devices(&NicOptions::default()).unwrap();
        assert!(!domain.has_windows(nics[0]).unwrap() && domain.has_windows(nics[1]).unwrap());
        let (memory, binds) = (Memory::new(PAGES), count("binds"));
        // SAFETY: the domain outlives the connection.
        let mut wire = unsafe { Loopback::new(domain.raw_pd(nics[1]).unwrap()) }.unwrap();
        let lease = revocable(&domain, nics[1], &part(&memory, 1..9), REMOTE).unwrap();
        let reached = [0, 1].map(|at| reaches(&mut wire, memory.addr + at, lease.keys().rkey));
        assert_eq!(reached, [false, true]);
        assert_eq!((domain.stats().registrations, count("binds")), (1, binds));
    });
}

#[test]
fn more_than_2_gib_is_never_offered_to_a_window() {
    on_double("a,windows=1", || {
        let (rig, memory) = (Rig::manual(), Memory::new(page()));
        assert!(rig.domain.has_windows(rig.nics[0]).unwrap());
        // The double cannot pin so much, but it counts what it is asked for.
        let asked = count("bindable_requests");
        for (len, expected) in [((1 << 31) + 1, asked), (1 << 31, asked + 1)] {
            let refused = revocable(&rig.domain, rig.nics[0], &part(&memory, 0..len), REMOTE);
            assert!(refused.is_err());
            assert_eq!(count("bindable_requests"), expected);
        }
    });
}

#[test]
fn a_listener_hears_of_a_window_and_a_lease_outlasts_its_domain() {
    on_double("a,windows=1", || {
        let (rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let deaths = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&deaths);
        let listener = move |key: &pinfold::DeadKey| {
            heard
                .lock()
                .unwrap()
                .push((key.keys, key.range.clone(), key.cookie == 0))
        };
        rig.domain.on_key_death(listener).unwrap();
        let bytes = part(&memory, 1..9);
        let lease = lease(&rig, 0, &bytes);
        let keys = lease.keys();
        drop((rig, lease));
        let deaths = deaths.lock().unwrap();
        assert_eq!((&deaths[0], deaths.len()), (&(keys, bytes, true), 2));
    });
}
