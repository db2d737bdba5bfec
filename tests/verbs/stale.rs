//! Which pages a key reaches once its address has been mapped anew, on the double.

use pinfold::{Access, OdpOptions};

use crate::double::on_double;
use crate::rig::{Memory, PAGES, REMOTE, Rig, pattern};

/// Caches a key and replaces its pages. Gives the old bytes, the new ones, and those that the next
/// lease's keys read.
fn read_after_remap(rig: &mut Rig, memory: &Memory) -> [Vec<u8>; 3] {
    let old = memory.fill(1);
    drop(memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap());
    assert_eq!(rig.domain.stats().regions, 1);
    memory.remap();
    let new = memory.fill(2);
    let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
    let (wire, keys) = (&mut rig.wires[0], lease.keys());
    let seen = wire
        .read_with_rkey(memory.addr, memory.len, keys.rkey)
        .unwrap();
    assert!(
        wire.read_with_lkey(memory.addr, memory.len, keys.lkey)
            .unwrap()
            == seen
    );
    [old, new, seen]
}

#[test]
fn under_manual_a_change_that_is_not_reported_leaves_the_key_on_the_old_pages() {
    on_double("a", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let [old, new, seen] = read_after_remap(&mut rig, &memory);
        assert!(seen == old);

        let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
        let (rkey, lost) = (lease.keys().rkey, pattern(3, memory.len));
        // SAFETY: the memory is only used through raw pointers.
        unsafe { rig.wires[0].write_with_rkey(memory.addr, rkey, &lost) }.unwrap();
        assert!(memory.bytes() == new);
        assert!(
            rig.wires[0]
                .read_with_rkey(memory.addr, memory.len, rkey)
                .unwrap()
                == lost
        );
        drop(lease);

        rig.domain.invalidate(memory.as_ptr(), memory.len).unwrap();
        let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
        rig.prove(0, &memory, lease.keys().rkey);
    });
}

#[test]
fn under_uffd_the_next_key_reaches_the_new_pages() {
    on_double("a", || {
        let (mut rig, memory) = (Rig::uffd(), Memory::new(PAGES));
        let [_, new, seen] = read_after_remap(&mut rig, &memory);
        assert!(seen == new);
    });
}

#[test]
fn a_key_on_read_only_pages_keeps_their_bytes_too() {
    on_double("a", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let old = memory.fill(1);
        // SAFETY: the memory is only used through raw pointers.
        let protected =
            unsafe { libc::mprotect(memory.as_ptr().cast(), memory.len, libc::PROT_READ) };
        assert_eq!(protected, 0);
        let refused = memory
            .acquire(&rig.domain, rig.nics[0], REMOTE)
            .unwrap_err();
        assert_eq!(refused.errno(), libc::EFAULT, "{refused}");
        let lease = memory
            .acquire(&rig.domain, rig.nics[0], Access::REMOTE_READ)
            .unwrap();
        memory.remap();
        let seen = rig.wires[0].read_with_rkey(memory.addr, memory.len, lease.keys().rkey);
        assert!(seen.unwrap() == old);
    });
}

#[test]
fn an_on_demand_key_follows_the_mapping() {
    on_double("a,odp=1,rc=0x3f", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let (addr, options) = (memory.as_ptr(), OdpOptions::default());
        // SAFETY: the memory is only used through raw pointers, and the only peer is the test.
        let lease = unsafe {
            rig.domain
                .acquire_on_demand(rig.nics[0], addr, memory.len, REMOTE, &options)
        };
        let lease = lease.unwrap();
        rig.prove(0, &memory, lease.keys().rkey);
        memory.remap();
        rig.prove(0, &memory, lease.keys().rkey);
    });
}
