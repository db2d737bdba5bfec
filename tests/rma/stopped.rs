//! A peer that stops in mid-transfer, and may wake up again when its memory has been given up.

use std::thread::sleep;
use std::time::Duration;

use pinfold::rma::{Batch, Sink, Source};

use crate::assert_fails;
use crate::fabric::Node;
use crate::process::{LEN, Process, obey_if_spawned};
use crate::ranks::{assert_holds, pattern};
use crate::support::{Pages, eventually, page};

#[test]
fn a_destroyed_segment_takes_nothing_from_a_writer_that_wakes_up() {
    obey_if_spawned();
    let (node, mut writer, pages) = (Node::new(""), Process::spawn(&[]), Pages::new(LEN / page()));
    writer.offer("");
    // SAFETY: the pages are only used through raw pointers, and outlive the segment.
    let segment = unsafe { node.kind.at(pages.at(0) as _, LEN) }.unwrap();
    writer.flood(
        &node
            .team
            .export(&[node.endpoint.bind(&segment).unwrap()])
            .unwrap(),
    );
    eventually("the first bytes", || {
        let mut byte = [0];
        segment.read(LEN / 8, &mut byte).is_ok() && byte == [1]
    });
    writer.stop();
    segment.destroy().unwrap();
    pages.fill(0..LEN / page(), 2);
    writer.resume();
    assert_eq!(writer.reply(), libc::ESTALE.to_string());
    // SAFETY: the pages are mapped, and nothing writes them.
    let held = unsafe { std::slice::from_raw_parts(pages.at(0) as *const u8, LEN) };
    assert!(held == vec![2; LEN]);
}

/// A NIC answers for a process that is stopped, so this is for software fabrics.
#[test]
fn a_get_that_has_timed_out_writes_nothing_when_its_source_wakes_up() {
    obey_if_spawned();
    let (node, mut source) = (Node::new("peer_timeout=1s"), Process::spawn(&[]));
    let (remote, sink) = (
        node.meet(&source.offer("")),
        node.kind.allocate(LEN).unwrap(),
    );
    node.endpoint.put(&remote, 0, &pattern(1, LEN)).unwrap();
    source.stop();
    assert_fails(
        node.endpoint.get(&remote, 0, &sink),
        libc::ETIMEDOUT,
        "rank 1",
    );
    sink.memset(.., 7).unwrap();
    source.resume();
    assert!(source.holds(1));
    sleep(Duration::from_millis(100));
    assert_holds(&sink, 0, &vec![7; LEN]);

    eventually("a new connection", || {
        node.endpoint.get(&remote, 0, &sink).is_ok()
    });
    assert_holds(&sink, 0, &pattern(1, LEN));
}

#[test]
fn dead_peers_take_no_buffers_from_a_live_one() {
    obey_if_spawned();
    const BLOCK: usize = 16 << 10;
    let [near, live] = ["peer_timeout=1h"; 2].map(Node::new);
    let (segment, bytes) = live.offer(100 * BLOCK);
    let (to_live, source) = (near.meet(&bytes), pattern(3, 100 * BLOCK));
    let gets_from = |remote| {
        let mut batch = Batch::new();
        // SAFETY: the memory is never freed, and never read.
        let sink = |start| unsafe { Sink::from_raw(start, BLOCK) }.unwrap();
        for room in vec![0u8; 100 * BLOCK].leak().chunks_mut(BLOCK) {
            batch.get(&remote, 0, sink(room.as_mut_ptr())).unwrap();
        }
        near.endpoint.start(batch).unwrap()
    };
    // Each link may take half of what is left, so six leave the pool less than one block.
    let mut stuck = [(); 7].map(|()| {
        let mut dead = Process::spawn(&[]);
        let remote = near.meet(&dead.offer("listen=lo"));
        near.endpoint.put(&remote, 0, b"x").unwrap();
        dead.stop();
        (gets_from(remote), dead)
    });
    let mut batch = Batch::new();
    for start in (0..source.len()).step_by(BLOCK) {
        batch
            .put(
                &to_live,
                start as u64,
                Source::from(&source).slice(start..start + BLOCK).unwrap(),
            )
            .unwrap();
    }
    near.endpoint.run(batch).unwrap();
    assert_holds(&segment, 0, &source);
    for (rank, (transfer, _)) in (2..).zip(&mut stuck) {
        assert!(!transfer.test().unwrap());
        near.team.remove_peer(rank).unwrap();
        assert_fails(transfer.test(), libc::ESTALE, "was removed");
    }
}
