//! What happens to memory and keys while the double keeps a transfer in flight.

use std::thread;
use std::time::Duration;

use pinfold::space::{Space, Spaces};
use pinfold::{Access, Result, Watch};

use crate::double::{Pause, count, on_double};
use crate::kit::loopback::Loopback;
use crate::ranks::{bytes_of, two_ranks};
use crate::rig::{Memory, PAGES, REMOTE, Rig, assert_refused, pattern};
use crate::support::eventually;

/// Reads the memory through a remote key, and runs `meanwhile` between the post and the transfer.
fn read_around(
    wire: &mut Loopback,
    memory: &Memory,
    rkey: u64,
    meanwhile: impl FnOnce(),
) -> Result<Vec<u8>> {
    thread::scope(|scope| {
        let pause = Pause::start();
        let read = scope.spawn(|| wire.read_with_rkey(memory.addr, memory.len, rkey));
        eventually("the read is posted", || count("in_flight") == 1);
        meanwhile();
        assert!(!read.is_finished());
        drop(pause);
        read.join().unwrap()
    })
}

#[test]
fn a_lease_keeps_its_transfer_alive_through_a_flush_and_an_unmap() {
    on_double("a", || {
        for mut rig in [Rig::manual(), Rig::uffd()] {
            let (domain, nic, memory) = (&rig.domain, rig.nics[0], Memory::new(PAGES));
            let (old, others) = (memory.fill(1), count("live_mrs"));
            let lease = memory.acquire(domain, nic, REMOTE).unwrap();
            let seen = read_around(&mut rig.wires[0], &memory, lease.keys().rkey, || {
                domain.flush().unwrap();
                memory.remap();
                if domain.watch() == Watch::Manual {
                    domain.invalidate(memory.as_ptr(), memory.len).unwrap();
                }
                let next = memory.acquire(domain, nic, REMOTE).unwrap();
                assert_ne!(next.keys(), lease.keys());
                drop(next);
                domain.flush().unwrap();
                assert_refused(domain.close(), libc::EBUSY, "has 1 leases");
            });
            assert!(seen.unwrap() == old);
            assert_eq!(count("live_mrs"), others + 1);
            drop(lease);
            assert_eq!(count("live_mrs"), others);
        }
    });
}

#[test]
fn a_transfer_fails_if_its_lease_is_released_and_its_region_goes() {
    on_double("a", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
        let seen = read_around(&mut rig.wires[0], &memory, lease.keys().rkey, || {
            drop(lease);
            rig.domain.flush().unwrap();
        });
        assert_refused(seen, libc::EACCES, "the key must be this NIC's");
    });
}

#[test]
fn the_source_of_a_put_is_busy_until_the_put_ends() {
    on_double("a", || {
        let [near, far] = two_ranks(PAGES);
        let spaces = Spaces::new(&near.domain);
        let slot = spaces
            .allocate(Space::Host, PAGES, Access::LOCAL_WRITE)
            .unwrap();
        let (sent, before) = (pattern(1, PAGES), bytes_of(&far.segment));
        // SAFETY: the slot is host memory of that length, and no transfer uses it yet.
        unsafe { slot.as_ptr().copy_from(sent.as_ptr(), PAGES) };

        let (target, pause) = (near.team.remote(1, 0).unwrap(), Pause::start());
        let mut put = near.endpoint.start_put(&target, 0, &slot).unwrap();
        let (has_ended, in_flight, freed) = (put.test(), count("in_flight"), slot.free());
        let meanwhile = bytes_of(&far.segment);
        // Ahead of the assertions: a failed one drops the transfer, which waits for it.
        drop(pause);
        assert!(!has_ended.unwrap() && in_flight > 0 && meanwhile == before);
        let refused = freed.unwrap_err();
        assert_eq!(refused.error.errno(), libc::EBUSY, "{}", refused.error);

        put.wait().unwrap();
        assert!(bytes_of(&far.segment) == sent);
        refused.value.free().unwrap();
    });
}

#[test]
fn a_put_fails_if_its_target_is_destroyed_under_it() {
    on_double("a", || {
        let [near, far] = two_ranks(PAGES);
        let target = near.team.remote(1, 0).unwrap();
        // The first use connects and fetches the keys.
        near.endpoint.put(&target, 0, b"first").unwrap();
        let pause = Pause::start();
        let put = near.endpoint.start_put(&target, 0, &near.segment).unwrap();
        let (in_flight, source, target) = (
            count("in_flight"),
            near.segment.destroy(),
            far.segment.destroy(),
        );
        drop(pause);
        assert!(in_flight > 0 && target.is_ok());
        let refused = source.unwrap_err();
        assert_eq!(refused.error.errno(), libc::EBUSY, "{}", refused.error);

        assert_refused(
            put.wait(),
            libc::ESTALE,
            "endpoint 0 of rank 1 was destroyed",
        );
        refused.value.destroy().unwrap();
    });
}

#[test]
fn a_datagram_arrives_only_once_it_has_left() {
    on_double("a", || {
        let ([near, far], mut room) = (two_ranks(1), [0; 16]);
        let pause = Pause::start();
        near.team.send(1, b"hello").unwrap();
        assert_eq!(
            far.team.receive(&mut room, Default::default()).unwrap(),
            None
        );
        drop(pause);
        assert_eq!(
            far.team
                .receive(&mut room, Duration::from_secs(30))
                .unwrap(),
            Some((0, 5))
        );
        assert_eq!(&room[..5], b"hello");
    });
}
