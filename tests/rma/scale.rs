//! What a big job costs one of its ranks. The others are simulated by its all-gather, but for a few.
//!
//! `cargo test --test rma scale -- --nocapture` prints the figures.

use std::time::Instant;

use pinfold::rma::{Segment, Team, TeamOptions};

use crate::fabric::Node;
use crate::ranks::assert_holds;
use crate::support::open;

const IN_USE: u32 = 8;

fn join(rank: u32, size: u32) -> (Node, Segment) {
    let domain = open("fabric=tcp");
    let team = Team::new(&domain, rank, size, &TeamOptions::default()).unwrap();
    let node = Node::of(domain, team);
    let segment = node.kind.allocate(8).unwrap();
    (node, segment)
}

/// Publishes as if each other rank said what this one does, or else what `real` has for it. Gives
/// this rank's body, and the bytes gathered.
fn publish(node: &Node, segment: &Segment, real: &[Vec<u8>]) -> (Vec<u8>, usize) {
    let (mut body, mut gathered) = (Vec::new(), 0);
    let mut gather = |mine: &[u8], all: &mut [u8]| {
        gathered += all.len();
        for (theirs, rank) in all.chunks_mut(mine.len()).zip(0u64..) {
            theirs.copy_from_slice(mine);
            let (is_header, has_identity) = (mine.starts_with(b"pinfold1"), mine[8] == 1);
            match real.get((rank as usize).wrapping_sub(1)) {
                _ if is_header => theirs[8..16].copy_from_slice(&rank.to_le_bytes()),
                Some(real) => theirs.copy_from_slice(real),
                // Half of its id.
                None if has_identity && rank != u64::from(node.team.rank()) => {
                    theirs[12..20].copy_from_slice(&rank.to_le_bytes())
                }
                None => {}
            }
        }
        body = mine.to_vec();
        Ok(())
    };
    node.team
        .publish(&[node.endpoint.bind(segment).unwrap()], &mut gather)
        .unwrap();
    (body, gathered)
}

fn heap_kib() -> usize {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd) >> 10
}

#[test]
fn ten_thousand_ranks_cost_one_a_list_and_the_connections_that_it_uses() {
    for size in [1000, 10_000] {
        let peers = Vec::from_iter((1..=IN_USE).map(|rank| join(rank, size)));
        let real = Vec::from_iter(
            peers
                .iter()
                .map(|(node, segment)| publish(node, segment, &[]).0),
        );
        let (node, segment) = join(0, size);
        let step = |what: &str, segment: &Segment, real: &[Vec<u8>], most_from_each: usize| {
            let (heap, start) = (heap_kib(), Instant::now());
            let gathered = publish(&node, segment, real).1;
            let (took, kept) = (start.elapsed(), heap_kib().saturating_sub(heap));
            println!(
                "{size} ranks, {what}: gathers {} KiB, keeps {kept} KiB more, {took:.1?}",
                gathered >> 10
            );
            assert!(gathered <= most_from_each * size as usize, "{what}");
        };
        step("the first publish", &segment, &real, 256);
        assert_eq!(node.team.stats().connections, 0);
        for ((_, segment), rank) in peers.iter().zip(1..) {
            node.endpoint
                .put(&node.team.remote(rank, 0).unwrap(), 0, &[rank as u8])
                .unwrap();
            assert_holds(segment, 0, &[rank as u8]);
        }
        assert_eq!(node.team.stats().connections, u64::from(IN_USE));
        step("with no change", &segment, &[], 32);
        drop(segment);
        step(
            "with a new segment on each",
            &node.kind.allocate(9).unwrap(),
            &[],
            96,
        );
        assert_eq!(node.team.remote(size - 1, 0).unwrap().size(), 9);
    }
}
