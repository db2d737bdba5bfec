//! Peers that die, destroy their segments, or fork.

use std::os::unix::process::ExitStatusExt;

use pinfold::ErrorKind;
use pinfold::rma::{Batch, Source};
use pinfold::space::Space;

use crate::assert_fails;
use crate::ranks::{Rank, assert_holds, pattern};

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_rank_killed_in_mid_transfer_ends_only_its_own_transfers() {
    const LEN: usize = 1 << 20;
    let mut me = Rank::join(4, "peer_timeout=4s");
    let segment = me.attach(Space::Host, LEN);
    if me.rank == 3 {
        std::thread::sleep(crate::gather::PATIENCE);
    }
    if me.rank == 0 {
        let [victim, survivor] = [3, 1].map(|rank| me.team.remote(rank, 0).unwrap());
        let (source, leases, mut batch) = (pattern(0, LEN), me.domain.stats().leases, Batch::new());
        // Far more than the queues take, so that it cannot end before this rank waits for it.
        for _ in 0..1000 {
            // SAFETY: the transfer ends before `source` does.
            batch
                .put(
                    &victim,
                    0,
                    unsafe { Source::from_raw(source.as_ptr(), LEN) }.unwrap(),
                )
                .unwrap();
        }
        let mut transfer = me.endpoint.start(batch).unwrap();
        crate::support::eventually("the first bytes", || {
            !transfer.test().unwrap() && me.team.stats().zero_copy_bytes > 0
        });
        assert_eq!(me.domain.stats().leases, leases + 1000);
        let mut child = me.children.pop().unwrap();
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));

        let error = transfer.wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Peer && error.to_string().contains("rank 3"),
            "{error}"
        );
        assert_eq!(me.domain.stats().leases, leases);
        assert_fails(
            me.endpoint.get(&victim, 0, &mut [0]),
            error.errno(),
            "lost the connection to rank 3",
        );
        assert_eq!(me.team.stats().failed_transfers, 2);
        me.endpoint.put(&survivor, 0, &source).unwrap();
    }
    // The all-gather fails too, once rank 0 gets here.
    assert!(me.gather.barrier().is_err());
    match me.rank {
        1 => assert_holds(&segment, 0, &pattern(0, LEN)),
        // This rank had nothing in flight, so only silence tells it.
        2 => assert_fails(
            me.endpoint.put(&me.next(), 0, b"x"),
            libc::ETIMEDOUT,
            "rank 3",
        ),
        _ => me
            .children
            .iter_mut()
            .for_each(|child| assert!(child.wait().unwrap().success())),
    }
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_destroyed_segment_takes_no_bytes_and_publishing_reconnects() {
    let mut me = Rank::join(2, "");
    let (kind, mut memory) = (
        pinfold::rma::MemoryKind::new(&me.domain, Space::Host).unwrap(),
        vec![0u8; 100],
    );
    // SAFETY: the memory is not borrowed until the segment is destroyed.
    let segment = unsafe { kind.at(memory.as_mut_ptr(), 100) }.unwrap();
    me.team
        .publish(&[me.endpoint.bind(&segment).unwrap()], &mut me.gather)
        .unwrap();
    let old = me.next();
    me.endpoint.put(&old, 0, &[1; 100]).unwrap();
    me.barrier();
    segment.destroy().unwrap();
    me.barrier();
    if me.rank == 0 {
        assert_fails(
            me.endpoint.put(&old, 0, &[2; 100]),
            libc::ESTALE,
            "destroyed a segment",
        );
    }
    me.barrier();
    assert_eq!(memory, [1; 100]);

    let segment = me.attach(Space::Host, 100);
    assert_fails(
        me.endpoint.put(&old, 0, b"x"),
        libc::ESTALE,
        "was destroyed",
    );
    me.endpoint.put(&me.next(), 0, &[3; 100]).unwrap();
    me.barrier();
    assert_holds(&segment, 0, &[3; 100]);
    drop((segment, kind));
    me.leave();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_forked_child_leaves_the_connections_alone() {
    let mut me = Rank::join(2, "");
    let segment = me.attach(Space::Host, 100);
    let next = me.next();
    // SAFETY: the child only makes calls that look for a fork first, and then exits.
    match unsafe { libc::fork() } {
        0 => {
            let refused = me
                .endpoint
                .put(&next, 0, b"child")
                .is_err_and(|error| error.kind() == ErrorKind::Forked);
            drop((segment, me));
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(i32::from(!refused)) }
        }
        child => {
            let mut status = -1;
            // SAFETY: `status` is writable.
            let ended = unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!((ended, status), (child, 0));
        }
    }
    me.barrier();
    me.endpoint.put(&next, 0, b"parent").unwrap();
    me.barrier();
    assert_holds(&segment, 0, b"parent");
    drop(segment);
    me.leave();
}
