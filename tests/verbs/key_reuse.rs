//! Keys that end at their release, on a NIC that gives freed keys out again.

use pinfold::rma::MemoryKind;
use pinfold::space::Space;
use pinfold::{Access, Lease, Nic, OdpOptions};

use crate::double::{count, on_double};
use crate::ranks::{on_both, two_ranks};
use crate::rig::{Memory, PAGES, REMOTE, Rig};

const NIC: Nic = Nic::new(0);
/// As docs/nics.md promises.
const AVOIDED: usize = 4;

fn exact(rig: &Rig, memory: &Memory) -> Lease {
    // SAFETY: the memory is only used through raw pointers, and the only peer is the test.
    unsafe { (rig.domain).acquire_exact(NIC, memory.as_ptr(), memory.len, REMOTE) }.unwrap()
}

fn revocable(rig: &Rig, memory: &Memory) -> Lease {
    // SAFETY: as in `exact`.
    unsafe { (rig.domain).acquire_revocable(NIC, memory.as_ptr(), memory.len, REMOTE) }.unwrap()
}

#[track_caller]
fn assert_dead(rig: &mut Rig, memory: &Memory, rkey: u64) {
    let bytes = memory.fill(1);
    // SAFETY: as in `exact`.
    let late = unsafe { rig.wires[0].write_with_rkey(memory.addr, rkey, b"too late") };
    assert!(
        late.is_err() && memory.bytes() == bytes,
        "an old key reaches the new memory"
    );
}

/// Leases new memory at one address, again and again. `lease` gives a remote key and what keeps it.
fn assert_old_keys_stay_dead<L>(mut rig: Rig, lease: impl Fn(&Rig, &Memory) -> (u64, L)) {
    let (memory, mut old) = (Memory::new(PAGES), Vec::new());
    for _ in 0..3 * AVOIDED {
        memory.remap();
        let (rkey, _lease) = lease(&rig, &memory);
        rig.prove(0, &memory, rkey);
        for &rkey in old.iter().rev().take(AVOIDED) {
            assert_dead(&mut rig, &memory, rkey);
        }
        old.push(rkey);
    }
}

fn with_key(lease: Lease) -> (u64, Lease) {
    (lease.keys().rkey, lease)
}

#[test]
fn an_exact_key_does_not_reach_the_next_memory_at_its_address() {
    on_double("a,mlx5=1", || {
        assert_old_keys_stay_dead(Rig::manual(), |rig, memory| with_key(exact(rig, memory)));
        assert!(count("reused_keys") > 0);
    });
}

#[test]
fn nor_does_a_revocable_key_on_a_nic_with_no_windows() {
    on_double("a,mlx5=1", || {
        assert_old_keys_stay_dead(Rig::uffd(), |rig, memory| with_key(revocable(rig, memory)));
    });
}

#[test]
fn nor_does_a_revocable_key_with_a_window_or_on_memory_that_is_not_watched() {
    on_double("a,mlx5=1,windows=1", || {
        let mut unwatched = pinfold::Config::default();
        unwatched.watch = Some(pinfold::Watch::None);
        for rig in [Rig::uffd(), Rig::new(&unwatched)] {
            assert_old_keys_stay_dead(rig, |rig, memory| with_key(revocable(rig, memory)));
        }
    });
}

#[test]
fn nor_does_an_on_demand_key() {
    on_double("a,mlx5=1,odp=1,rc=0x3f", || {
        assert_old_keys_stay_dead(Rig::manual(), |rig, memory| {
            let (addr, options) = (memory.as_ptr(), OdpOptions::default());
            // SAFETY: as in `exact`.
            let lease =
                unsafe { (rig.domain).acquire_on_demand(NIC, addr, PAGES, REMOTE, &options) };
            lease.map(|lease| (lease.keys().rkey, lease)).unwrap()
        });
    });
}

#[test]
fn a_cached_region_does_not_get_an_exact_leases_key() {
    on_double("a,mlx5=1", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let old = exact(&rig, &memory).keys().rkey;
        let lease = memory.acquire(&rig.domain, NIC, REMOTE).unwrap();
        rig.prove(0, &memory, lease.keys().rkey);
        assert_dead(&mut rig, &memory, old);
    });
}

#[test]
fn only_remote_rights_at_an_old_keys_address_on_such_a_nic_cost_more() {
    on_double("a,mlx5=1 b", || {
        let (rig, memory, elsewhere) = (Rig::manual(), Memory::new(PAGES), Memory::new(PAGES));
        let cost = |nic: usize, memory: &Memory, access| {
            let (before, addr) = (count("registrations"), memory.as_ptr());
            // SAFETY: as in `exact`.
            drop(
                unsafe { (rig.domain).acquire_exact(rig.nics[nic], addr, PAGES, access) }.unwrap(),
            );
            count("registrations") - before
        };
        let repeats = |nic| [(); 8].map(|()| cost(nic, &memory, REMOTE));
        // One for each key that is avoided, one to see the next key, and the lease's own.
        let costs = repeats(0);
        assert!(
            costs[0] == 1 && costs.iter().max() == Some(&(AVOIDED as u64 + 2)),
            "{costs:?}"
        );
        assert_eq!(repeats(1), [1; 8]);
        assert_eq!(cost(0, &memory, Access::LOCAL_WRITE), 1);
        assert_eq!(cost(0, &elsewhere, REMOTE), 1);
    });
}

#[test]
fn a_lease_succeeds_where_there_is_no_room_to_avoid_a_key() {
    on_double("a,mlx5=1,max_mr=16", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let others: Vec<_> = (count("live_mrs")..15).map(|_| Memory::new(1)).collect();
        let _held: Vec<_> = others.iter().map(|other| exact(&rig, other)).collect();
        for _ in 0..3 {
            let lease = exact(&rig, &memory);
            rig.prove(0, &memory, lease.keys().rkey);
        }
    });
}

#[test]
fn a_miss_over_a_live_segment_registers_once() {
    on_double("a,mlx5=1", || {
        let (ranks, memory) = (two_ranks(PAGES), Memory::new(PAGES));
        let far = &ranks[1];
        let kind = MemoryKind::new(&far.domain, Space::Host).unwrap();
        // SAFETY: the memory is only used through raw pointers, and outlives its segment.
        let borrowed = unsafe { kind.at(memory.as_ptr(), PAGES) }.unwrap();
        let endpoint = far.team.endpoint(&[]).unwrap();
        let bound = [endpoint.bind(&borrowed).unwrap()];
        on_both(|rank, mut gather| {
            let team = &ranks[rank].team;
            team.publish(&bound[..rank], &mut gather).unwrap()
        });
        for segment in [&far.segment, &borrowed] {
            let (before, addr) = (count("registrations"), segment.as_ptr());
            // SAFETY: the segment is only used through raw pointers, and outlives the lease.
            drop(unsafe { far.domain.acquire_exact(NIC, addr, PAGES, REMOTE) }.unwrap());
            assert_eq!(count("registrations"), before + 1);
        }
    });
}
