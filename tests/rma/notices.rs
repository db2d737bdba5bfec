//! Saying that bytes have arrived, waiting for that in an event loop, and atomics.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pinfold::rma::{Batch, Notice, Source};

use crate::assert_fails;
use crate::fabric::Node;
use crate::gather::PATIENCE;
use crate::ranks::{assert_holds, pattern};

fn next_notice(node: &Node) -> Notice {
    node.team
        .receive_notice(PATIENCE)
        .unwrap()
        .expect("a notice")
}

#[test]
fn a_notice_comes_after_all_its_bytes_and_only_if_they_do() {
    const LEN: usize = 1 << 20;
    let [near, far] = [""; 2].map(Node::new);
    let (segment, bytes) = far.offer(LEN);
    let (remote, source) = (near.meet(&bytes), near.kind.allocate(LEN).unwrap());
    for (round, len) in [0, 1, 511, Notice::MAX_LEN].into_iter().enumerate() {
        let mut batch = Batch::new();
        source.write(0, &pattern(round, LEN)).unwrap();
        for start in (0..LEN).step_by(LEN / 8) {
            let block = Source::from(&source).slice(start..start + LEN / 8).unwrap();
            batch.put(&remote, start as u64, block).unwrap();
        }
        batch.notify(remote.rank(), &pattern(len, len)).unwrap();
        // The sender makes no call until the notice has come.
        let transfer = near.endpoint.start(batch).unwrap();
        let notice = next_notice(&far);
        assert_holds(&segment, 0, &pattern(round, LEN));
        assert_eq!((notice.rank, notice.bytes), (1, pattern(len, len)));
        transfer.wait().unwrap();
    }
    assert_fails(
        Batch::new().notify(1, &[0; 4097]),
        libc::EMSGSIZE,
        "limit of 4096",
    );

    // The sender's rank stays when it is added.
    assert_fails(far.team.remote(1, 0), libc::ENXIO, "has not been added");
    assert_eq!(
        far.team.add_peer(&near.team.export(&[]).unwrap()).unwrap(),
        1
    );

    drop(segment);
    assert_fails(
        near.endpoint.put_and_notify(&remote, 0, b"x", b"wrong"),
        libc::ESTALE,
        "destroyed",
    );
    let mut batch = Batch::new();
    for rank in [0, 1] {
        batch.notify(rank, b"right").unwrap();
    }
    near.endpoint.run(batch).unwrap();
    assert_eq!(
        [&near, &far].map(|node| next_notice(node).bytes),
        [b"right"; 2]
    );
    assert_eq!(far.team.receive_notice(Duration::ZERO).unwrap(), None);
}

#[test]
fn a_slow_target_holds_its_sender_up_and_loses_nothing() {
    const ROOM: u32 = 4096;
    const COUNT: u32 = ROOM + 300;
    let [near, far] = ["peer_timeout=2s"; 2].map(Node::new);
    let (segment, bytes) = far.offer(4);
    let remote = near.meet(&bytes);
    let start = |number: u32| {
        let mut batch = Batch::new();
        batch.notify(remote.rank(), &number.to_le_bytes()).unwrap();
        near.endpoint.start(batch).unwrap()
    };
    let mut transfers: Vec<_> = (0..COUNT).map(start).collect();
    assert!(transfers[ROOM as usize - 1].wait_timeout(PATIENCE).unwrap());
    // It is slow for longer than a dead peer may be, and puts go past the notices that wait.
    assert!(
        !transfers[ROOM as usize]
            .wait_timeout(Duration::from_secs(3))
            .unwrap()
    );
    near.endpoint.put(&remote, 0, b"past").unwrap();
    assert_holds(&segment, 0, b"past");
    assert!(far.team.stats().notices_received < u64::from(COUNT));
    for number in 0..COUNT {
        assert_eq!(next_notice(&far).bytes, number.to_le_bytes());
    }
    transfers
        .into_iter()
        .for_each(|transfer| transfer.wait().unwrap());
    assert_eq!(far.team.receive_notice(Duration::ZERO).unwrap(), None);
    assert_eq!(near.team.stats().notices_sent, u64::from(COUNT));
}

#[test]
fn a_target_that_leaves_with_its_notice_has_acknowledged_it() {
    let near = Node::new("");
    for _ in 0..5 {
        let far = Node::new("");
        let (segment, bytes) = far.offer(1);
        let target = thread::spawn(move || drop((next_notice(&far), far, segment)));
        near.endpoint
            .put_and_notify(&near.meet(&bytes), 0, b"x", b"bye")
            .unwrap();
        target.join().unwrap();
    }
}

fn is_readable(fd: BorrowedFd<'_>, limit: Duration) -> bool {
    poll(
        &mut [PollFd::new(fd, PollFlags::POLLIN)],
        PollTimeout::try_from(limit).unwrap(),
    )
    .unwrap()
        == 1
}

#[test]
fn the_descriptor_is_readable_while_something_waits() {
    const LEN: usize = 100_000;
    let [near, far] = [""; 2].map(Node::new);
    let (segment, bytes) = far.offer(LEN);
    let (remote, source) = (near.meet(&bytes), near.kind.allocate(LEN).unwrap());
    let [near_fd, far_fd] = [&near, &far].map(|node| node.team.poll_fd().unwrap());
    assert!(!is_readable(near_fd, Duration::ZERO) && !is_readable(far_fd, Duration::ZERO));

    // More than a link's queue holds, so the thread must post some.
    source.write(0, &pattern(0, LEN)).unwrap();
    let mut batch = Batch::new();
    for start in (0..LEN).step_by(100) {
        batch
            .put(
                &remote,
                start as u64,
                Source::from(&source).slice(start..start + 100).unwrap(),
            )
            .unwrap();
    }
    let mut transfer = near.endpoint.start(batch).unwrap();
    assert!(is_readable(near_fd, PATIENCE));
    assert_holds(&segment, 0, &pattern(0, LEN));
    assert_eq!(
        [(); 2].map(|()| near.team.next_ended().unwrap()),
        [Some(transfer.id()), None]
    );
    assert!(!is_readable(near_fd, Duration::ZERO) && transfer.test().unwrap());

    near.endpoint
        .put_and_notify(&remote, 0, b"", b"one")
        .unwrap();
    assert!(is_readable(far_fd, PATIENCE) && !is_readable(near_fd, Duration::ZERO));
    nix::unistd::read(far_fd, &mut [0; 8]).unwrap();
    assert!(!is_readable(far_fd, Duration::ZERO));
    near.team.send(remote.rank(), b"two").unwrap();
    assert!(is_readable(far_fd, PATIENCE));
    assert_eq!(next_notice(&far).bytes, b"one");
    assert!(is_readable(far_fd, Duration::ZERO));
    assert_eq!(
        far.team.receive(&mut [0; 3], Duration::ZERO).unwrap(),
        Some((1, 3))
    );
    assert!(!is_readable(far_fd, Duration::ZERO));
}

#[test]
fn a_short_transfer_passes_a_backlog_of_long_ones() {
    const LEN: usize = 1 << 20;
    let [near, far] = [""; 2].map(Node::new);
    let (_segment, bytes) = far.offer(LEN + 8);
    let (remote, source) = (near.meet(&bytes), near.kind.allocate(LEN).unwrap());
    let mut batch = Batch::new();
    for _ in 0..10_000 {
        batch.put(&remote, 8, &source).unwrap();
    }
    let mut bulk = near.endpoint.start(batch).unwrap();
    assert_eq!(
        [1, 0].map(|value| near.endpoint.fetch_add(&remote, 0, value).unwrap()),
        [0, 1]
    );
    assert!(!bulk.test().unwrap());
    near.team.close();
    assert_fails(bulk.wait(), libc::ECANCELED, "closed");
}

#[test]
fn atomics_of_peers_and_of_the_owner_never_meet() {
    const EACH: u64 = 200;
    let owner = Node::new("");
    let (segment, bytes) = owner.offer(24);
    // SAFETY: the word is aligned, and only atomics touch it while the segment lives.
    let counter = unsafe { AtomicU64::from_ptr(segment.as_ptr().cast()) };
    let peers = [""; 2].map(Node::new);
    let mut tickets: Vec<u64> = thread::scope(|scope| {
        let draw = |node: &Node| {
            let (remote, endpoint) = (node.meet(&bytes), &node.endpoint);
            let mut known = 0;
            Vec::from_iter((0..EACH).flat_map(|_| {
                while let seen = endpoint.compare_swap(&remote, 8, known, known + 3).unwrap()
                    && std::mem::replace(&mut known, seen) != seen
                {}
                [
                    endpoint.fetch_add(&remote, 0, 1).unwrap(),
                    counter.fetch_add(1, SeqCst),
                ]
            }))
        };
        let threads = [&owner, &peers[0], &peers[1]].map(|node| scope.spawn(move || draw(node)));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    tickets.sort();
    assert!(tickets.into_iter().eq(0..6 * EACH));
    assert_holds(&segment, 8, &(9 * EACH).to_ne_bytes());

    let (remote, endpoint) = (peers[0].meet(&bytes), &peers[0].endpoint);
    let (mut olds, mut batch) = ([[0; 8]; 150], Batch::new());
    olds.iter_mut()
        .try_for_each(|old| batch.fetch_add(&remote, 16, u64::MAX, old))
        .unwrap();
    endpoint.run(batch).unwrap();
    let mut olds = olds.map(|old| u64::from_ne_bytes(old).wrapping_neg());
    olds.sort();
    assert!(olds.into_iter().eq(0..150));
    assert_fails(
        endpoint.fetch_add(&remote, 4, 1),
        libc::EINVAL,
        "not aligned",
    );
    assert_fails(
        endpoint.fetch_add(&remote, 24, 1),
        libc::ERANGE,
        "out of the bounds",
    );
    assert_fails(
        Batch::new().fetch_add(&remote, 0, 1, &mut [0; 4]),
        libc::EINVAL,
        "give it 8",
    );
    drop(segment);
    assert_fails(endpoint.fetch_add(&remote, 0, 1), libc::ESTALE, "destroyed");
}
