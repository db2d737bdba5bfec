//! The bytes that ranks exchange: what they are, how many, and what becomes of wrong ones.

use pinfold::rma::{MemoryKind, Team, TeamOptions};
use pinfold::space::Space;

use crate::assert_fails;
use crate::fabric::Node;
use crate::support::open;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn halves(halves: &[u32]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_le_bytes()).collect()
}

fn prefixed(bytes: &[u8]) -> Vec<u8> {
    [&words(&[bytes.len() as u64]), bytes].concat()
}

/// What a team of one gives to its all-gather in a publish.
fn rounds_of(
    publish: impl FnOnce(&mut dyn FnMut(&[u8], &mut [u8]) -> pinfold::Result<()>),
) -> Vec<Vec<u8>> {
    let mut rounds = Vec::new();
    publish(&mut |mine, all| {
        rounds.push(mine.to_vec());
        all.copy_from_slice(mine);
        Ok(())
    });
    rounds
}

#[test]
fn version_2_of_a_publish_has_these_bytes_and_then_only_changes() {
    let domain = open("watch=none");
    let team = Team::new(&domain, 0, 1, &TeamOptions::default()).unwrap();
    let kind = MemoryKind::new(&domain, Space::Host).unwrap();
    let [_unbound, unpublished, destroyed, published] =
        [(); 4].map(|()| team.endpoint(&[]).unwrap());
    let segment = kind.allocate(77).unwrap();
    let _ = unpublished.bind(&segment).unwrap();
    let _ = destroyed.bind(&kind.allocate(1).unwrap()).unwrap();
    let bound = [published.bind(&segment).unwrap()];
    let header = |has_history: u8, history: u32, len: usize| {
        [
            b"pinfold1",
            &words(&[0])[..],
            &[2, 0, has_history, 0],
            &halves(&[history]),
            &words(&[len as u64]),
        ]
        .concat()
    };

    let rounds = rounds_of(|mut gather| team.publish(&bound, &mut gather).unwrap());
    let (random, segment_id) = (&rounds[2][12..36], &rounds[2][93..101]);
    let body = [
        // Its version, and that an identity follows: an id and a time, the fabric, no name, no address.
        &words(&[1])[..],
        &halves(&[1]),
        random,
        &prefixed(b"verbs"),
        &prefixed(b""),
        // Four endpoints, of which three are listed, by number and stage. The last one's segment has no NICs.
        &halves(&[0, 4, 3, 0, 0, 1, 1, 3, 3]),
        segment_id,
        &words(&[segment.addr() as u64, 77, 0]),
    ]
    .concat();
    assert_eq!(rounds[0][..24], header(0, 0, 0)[..24]);
    assert_eq!(rounds[1..], [header(1, 0, body.len()), body.clone()]);

    let history = crc32fast::hash(&body);
    let rounds = rounds_of(|mut gather| team.publish(&bound, &mut gather).unwrap());
    assert_eq!(rounds, [header(1, history, 0)]);

    drop(segment);
    let rounds = rounds_of(|mut gather| team.publish(&[], &mut gather).unwrap());
    let changes = [words(&[3]), halves(&[0, 4, 2, 1, 2, 3, 2])].concat();
    assert_eq!(rounds, [header(1, history, changes.len()), changes]);
}

#[test]
fn a_rank_of_format_1_and_one_of_format_2_refuse_each_other_by_name() {
    let team = Team::new(
        &open("watch=none fabric=tcp"),
        0,
        2,
        &TeamOptions::default(),
    )
    .unwrap();
    let mut rounds = Vec::new();
    let mut with_released = |mine: &[u8], all: &mut [u8]| {
        let header = [b"pinfold1", &words(&[1, 0, 9])[..]].concat();
        all[..mine.len()].copy_from_slice(mine);
        all[mine.len()..][..32].copy_from_slice(&header);
        rounds.push(mine.to_vec());
        Ok(())
    };
    let refused = team.publish(&[], &mut with_released);
    assert_fails(
        refused,
        libc::EPROTONOSUPPORT,
        "rank 1 has team wire format 1, and this rank has format 2",
    );
    // Format 1 takes a third word that is not 0 for a failure, and shows the body as its reason.
    assert_ne!(rounds[0][16..24], [0; 8]);
    assert_eq!(rounds[0][24..], words(&[rounds[1].len() as u64]));
    assert!(rounds[1].starts_with(b"it has team wire format 2, and this rank has format 1"));
}

#[test]
fn a_length_past_the_end_of_a_message_is_refused() {
    let team = Team::new(&open("watch=none"), 0, 1, &TeamOptions::default()).unwrap();
    let mut damage = |mine: &[u8], all: &mut [u8]| {
        all.copy_from_slice(mine);
        if !mine.starts_with(b"pinfold1") {
            all[36..44].fill(0xff);
        }
        Ok(())
    };
    assert_fails(
        team.publish(&[], &mut damage),
        libc::EPROTO,
        "makes no sense",
    );
}

fn sealed(unsealed: &[u8]) -> Vec<u8> {
    [unsealed, &halves(&[crc32fast::hash(unsealed)])].concat()
}

/// A peer with a registered segment of 4,096 bytes at 0x7000, on NIC 0, and no address that works.
fn exported(format: u32, fabric: &str) -> Vec<u8> {
    let parts = [
        &b"pinfold peer"[..],
        &halves(&[format]),
        &words(&[5]),
        &halves(&[1]),
        &words(&[11, 12, 1_700_000_000_000_000_000]),
        &prefixed(fabric.as_bytes()),
        &prefixed(b"prefill-0"),
        &halves(&[1, 0]),
        &prefixed(&[9]),
        &halves(&[1, 1, 0, 4]),
        &words(&[13, 0x7000, 4096, 1]),
    ];
    sealed(&parts.concat())
}

#[test]
fn version_1_of_an_export_has_these_bytes() {
    let (node, fabric) = (Node::new(""), crate::fabric::name());
    let remote = node.meet(&exported(1, &fabric));
    assert_eq!(
        (
            remote.rank(),
            remote.addr(),
            remote.size(),
            remote.is_registered()
        ),
        (1, 0x7000, 4096, true)
    );
    assert!(node.endpoint.put(&remote, 0, b"x").is_err());
    assert_fails(
        node.team.add_peer(&exported(2, &fabric)),
        libc::EPROTONOSUPPORT,
        "format 2, and this release reads 1",
    );
    assert_fails(
        node.team.add_peer(&exported(1, "efa")),
        libc::ENETUNREACH,
        "\"efa\"",
    );
}

#[test]
fn damaged_and_foreign_bytes_are_refused() {
    let [near, far] = [""; 2].map(Node::new);
    let (_segment, bytes) = far.offer(8);
    for at in 0..bytes.len() {
        assert_fails(
            near.team.add_peer(&bytes[..at]),
            libc::EBADMSG,
            "damaged or cut short",
        );
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        let errno = if at < b"pinfold peer".len() {
            libc::EINVAL
        } else {
            libc::EBADMSG
        };
        assert_fails(near.team.add_peer(&flipped), errno, "bytes");
    }
    assert_fails(
        near.team.add_peer(b"cGluZm9sZCBwZWVy"),
        libc::EINVAL,
        "not the bytes of a pinfold peer",
    );
    assert_eq!(near.team.add_peer(&bytes).unwrap(), 1);
}

/// Each has a right checksum, so that the parser behind that is what is tried. `RMA_FUZZ` sets how many.
#[test]
fn no_bytes_crash_the_parser_or_the_directory() {
    let rounds = std::env::var("RMA_FUZZ").map_or(20_000, |text| text.parse().unwrap());
    let (node, mut random) = (Node::new(""), fastrand::Rng::with_seed(17));
    let seed = exported(1, &crate::fabric::name());
    let mut taken = 0;
    for _ in 0..rounds {
        let mut bytes = seed[..seed.len() - 4].to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, len) = (random.usize(12..=bytes.len()), random.usize(..9));
            let with = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
            let new_len = if random.u8(..4) == 0 {
                random.usize(..9)
            } else {
                len
            };
            bytes.splice(at..bytes.len().min(at + len), vec![with; new_len]);
        }
        if let Ok(rank) = node.team.add_peer(&sealed(&bytes)) {
            taken += 1;
            let _ = node
                .team
                .remote(rank, 0)
                .map(|remote| node.endpoint.put(&remote, 0, b""));
            node.team.remove_peer(rank).unwrap();
        }
    }
    assert!((rounds / 20..rounds).contains(&taken), "{taken}");
}
