//! Running out of locked memory, and of keys. The guest's tests count the whole process's pins, so
//! they run one at a time, unprivileged, under the default limit of 8 MiB.

use pinfold::{Access, Config, ErrorKind};

use crate::double::on_double;
use crate::kit::loopback::Device;
use crate::nics::guest_rig;
use crate::rig::{MIB, Memory, PAGES, REMOTE, Rig, assert_refused};
use crate::support::kernel_pinned;

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn memlock_is_charged_once_for_each_nic() {
    let (mut rig, memory) = (guest_rig(), Memory::new(2 * MIB + MIB / 2));
    let before = kernel_pinned();
    let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
    for k in 1..=3 {
        let rkey = lease.keys_for(rig.nics[k - 1]).unwrap().rkey;
        rig.prove(k - 1, &memory, rkey);
        let stats = rig.domain.stats();
        assert_eq!(kernel_pinned() - before, k * memory.len);
        assert_eq!(
            [stats.registered_bytes, stats.pinned_bytes],
            [k * memory.len, memory.len].map(|bytes| bytes as u64)
        );
    }
    assert_refused(lease.keys_for(rig.nics[3]), libc::ENOMEM, "ulimit -l");
    rig.prove(0, &memory, lease.keys().rkey);
    drop(lease);
    rig.domain.flush().unwrap();
    assert_eq!(kernel_pinned(), before);
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn memlock_keeps_headroom_however_many_nics_are_used() {
    let mut rig = guest_rig();
    let before = kernel_pinned();
    let buffers: Vec<_> = (0..8).map(|_| Memory::new(MIB / 2)).collect();
    for memory in &buffers {
        for nic in 0..4 {
            let lease = memory.acquire(&rig.domain, rig.nics[nic], REMOTE).unwrap();
            rig.prove(nic, memory, lease.keys().rkey);
        }
        assert!(kernel_pinned() - before <= 4 * MIB);
    }
    assert_eq!(rig.domain.stats().evictions, 6);
    let own = Memory::new(3 * MIB);
    // SAFETY: the memory is only used through raw pointers.
    unsafe {
        Device::open("rxe0")
            .unwrap()
            .register(own.addr, own.len, REMOTE | Access::LOCAL_WRITE)
    }
    .unwrap();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn memlock_that_runs_out_evicts_and_retries() {
    let mut config = Config::default();
    config.max_bytes = Some(u64::MAX);
    let mut rig = Rig::new(&config);
    let buffers: Vec<_> = (0..8).map(|_| Memory::new(MIB)).collect();
    for memory in &buffers {
        let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
        rig.prove(1, memory, lease.keys_for(rig.nics[1]).unwrap().rkey);
    }
    assert!(rig.domain.stats().evictions >= 5);
}

/// The first NIC has room for fewer than 32 regions.
fn outlast_the_keys(mut rig: Rig) {
    let buffers: Vec<_> = (0..32).map(|_| Memory::new(PAGES)).collect();
    for memory in &buffers {
        let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
        rig.prove(0, memory, lease.keys().rkey);
    }
    assert!(rig.domain.stats().evictions > 0);

    let leases: Vec<_> = buffers
        .iter()
        .map(|memory| memory.acquire(&rig.domain, rig.nics[0], REMOTE))
        .collect();
    let error = leases
        .iter()
        .find_map(|lease| lease.as_ref().err())
        .unwrap();
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    rig.prove(0, &buffers[0], leases[0].as_ref().unwrap().keys().rkey);
    let other = buffers[31]
        .acquire(&rig.domain, rig.nics[1], REMOTE)
        .unwrap();
    rig.prove(1, &buffers[31], other.keys().rkey);
}

#[test]
fn a_full_key_table_evicts_and_retries() {
    on_double("a,max_mr=8 b", || outlast_the_keys(Rig::manual()));
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_full_rdma_cgroup_evicts_and_retries() {
    outlast_the_keys(guest_rig());
}
