//! Device memory, on the test drivers. Neither Soft-RoCE nor `tcp` can register it, so it goes through bounce
//! buffers, and its owner serves.

use pinfold::Access;
use pinfold::hmem::{self, Device, Driver, Kind};
use pinfold::rma::{MemoryKind, Sink, Source};
use pinfold::space::{Space, Spaces};

use crate::assert_fails;
use crate::callbacks::{calling_back, hooked_space, on_every_copy_of};
use crate::fabric::Node;
use crate::ranks::{Rank, assert_holds, pattern};

const KINDS: [Kind; 3] = [Kind::Cuda, Kind::Ze, Kind::Hip];

fn on(kind: Kind, index: u32) -> Space {
    Device { kind, index }.into()
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_segment_must_lie_in_an_allocation_of_its_device() {
    let domain = crate::support::open("");
    let listed = Spaces::new(&domain).list().unwrap();
    for kind in KINDS {
        let info = listed
            .iter()
            .find(|info| info.space == on(kind, 1))
            .unwrap();
        assert_eq!(info.capacity, 1 << 30);
        let allocation = Driver::open(kind).unwrap().allocate(1, 2 << 20).unwrap();
        let (addr, mut host) = (allocation.ptr().addr(), [0u8; 8]);
        // SAFETY: the memory outlives the segments, which nothing uses.
        let at = |space, addr: usize, len| unsafe {
            MemoryKind::new(&domain, space)?.at(addr as _, len)
        };
        let segment = at(on(kind, 1), addr + 3, 1001).unwrap();
        assert_eq!(
            (segment.addr(), segment.len(), segment.space()),
            (addr + 3, 1001, on(kind, 1))
        );
        for other in [Space::Host, on(kind, 0)] {
            assert_fails(
                at(other, addr, 8),
                libc::EINVAL,
                &format!("memory of {kind}:1"),
            );
        }
        assert_fails(
            at(on(kind, 1), host.as_mut_ptr() as usize, 8),
            libc::EINVAL,
            "memory of host",
        );
        assert_fails(at(on(kind, 1), addr + 1, 2 << 20), libc::EFAULT, "run past");
        assert_fails(at(on(kind, 2), addr, 8), libc::ENODEV, "no device");
    }
}

/// Ranks 0 to 2 have a segment of one kind of device each, and rank 3 a host segment.
#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn host_and_device_memory_meet_in_every_pairing() {
    const LARGEST: usize = (1 << 20) + 77;
    let mut me = Rank::join(4, "");
    let kind = KINDS[me.rank as usize % 3];
    let segment = me.attach(
        if me.rank < 3 {
            on(kind, 1)
        } else {
            Space::Host
        },
        LARGEST + 5,
    );
    let (next, spaces) = (me.next(), Spaces::new(&me.domain));
    assert_eq!(
        (segment.is_registered(), next.is_registered()),
        (me.rank == 3, me.rank == 2)
    );
    let slot = spaces
        .allocate(on(kind, 0), LARGEST, Access::empty())
        .unwrap();
    let tensor = Driver::open(kind).unwrap().allocate(0, LARGEST).unwrap();
    for len in [1, 4097, 65_537, LARGEST] {
        let sent_by = |rank: u32, turn| pattern(len + rank as usize * 2 + turn, len);
        let (source, mut back) = (sent_by(me.rank, 0), vec![0; len]);
        me.endpoint.put(&next, 5, &source).unwrap();
        me.endpoint
            .get(&next, 5, Sink::from(&slot).slice(..len).unwrap())
            .unwrap();
        assert_holds(&slot, 0, &source);
        me.barrier();
        assert_holds(&segment, 5, &sent_by(me.previous(), 0));
        me.barrier();

        let (source, tensor) = (sent_by(me.rank, 1), tensor.ptr().slice(..len).unwrap());
        hmem::copy(tensor, &source).unwrap();
        // This asks for a read-only key, which 6.1 would grant on the blank pages at that address.
        // SAFETY: the allocation outlives the put.
        me.endpoint
            .put(
                &next,
                3,
                unsafe { Source::from_raw(tensor.addr() as _, len) }.unwrap(),
            )
            .unwrap();
        me.endpoint.get(&next, 3, &mut back).unwrap();
        assert!(back == source);
        me.barrier();
        assert_holds(&segment, 3, &sent_by(me.previous(), 1));
        me.barrier();
    }
    let served = if me.rank < 3 {
        4 * (1 + 4097 + 65_537 + LARGEST)
    } else {
        0
    };
    assert_eq!(me.team.stats().served_bytes, served as u64);
    drop((segment, slot, spaces));
    me.leave();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn an_owner_serves_with_no_call_until_it_destroys_the_segment() {
    let mut me = Rank::join(2, "");
    let (segment, next) = (me.attach(on(Kind::Cuda, 0), 1000), me.next());
    me.endpoint.put(&next, 0, &[3; 1000]).unwrap();
    assert_fails(
        me.endpoint.fetch_add(&next, 0, 1),
        libc::EOPNOTSUPP,
        "memory of cuda:0",
    );
    me.barrier();
    assert_holds(&segment, 0, &[3; 1000]);
    segment.destroy().unwrap();
    me.barrier();
    assert_fails(
        me.endpoint.get(&next, 0, &mut [0; 8]),
        libc::ESTALE,
        "was destroyed",
    );
    me.leave();
}

#[test]
fn a_back_end_may_call_back_in_from_every_bounced_copy() {
    const LEN: usize = 200_000;
    let [near, far] = [""; 2].map(Node::new);
    let segment = |node: &Node| {
        MemoryKind::new(&node.domain, hooked_space())
            .unwrap()
            .allocate(LEN)
            .unwrap()
    };
    let (own, theirs, source) = (segment(&near), segment(&far), pattern(0, LEN));
    let remote = near.meet(
        &far.team
            .export(&[far.endpoint.bind(&theirs).unwrap()])
            .unwrap(),
    );
    assert!(!own.is_registered() && !remote.is_registered());
    own.write(0, &source).unwrap();
    let hooks = [&near, &far].map(|node| (node.domain.clone(), node.team.clone()));
    let call_back = move || {
        hooks
            .iter()
            .for_each(|(domain, team)| calling_back(domain, team)())
    };
    let copies = on_every_copy_of(&[&own, &theirs], call_back, || {
        near.endpoint.put(&remote, 0, &own).unwrap();
        own.memset(.., 0).unwrap();
        near.endpoint.get(&remote, 0, &own).unwrap();
    });
    // In and out, on both sides.
    assert!(copies >= 4 * LEN.div_ceil(64 << 10), "{copies}");
    assert_holds(&theirs, 0, &source);
    assert_holds(&own, 0, &source);
    assert_eq!(far.team.stats().served_bytes, 2 * LEN as u64);
}
