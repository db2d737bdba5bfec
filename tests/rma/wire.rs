//! The bytes that ranks exchange, which other releases must go on reading.

use pinfold::rma::{MemoryKind, Team, TeamOptions};
use pinfold::space::Space;

use crate::assert_fails;
use crate::support::open;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn version_1_of_a_publish_has_these_bytes() {
    let domain = open("watch=none");
    let team = Team::new(&domain, 0, 1, &TeamOptions::default()).unwrap();
    let kind = MemoryKind::new(&domain, Space::Host).unwrap();
    let [_unbound, unpublished, destroyed, published] =
        [(); 4].map(|()| team.endpoint(&[]).unwrap());
    let segment = kind.allocate(77).unwrap();
    let _ = unpublished.bind(&segment).unwrap();
    let _ = destroyed.bind(&kind.allocate(1).unwrap()).unwrap();

    let mut rounds = Vec::new();
    let mut record = |mine: &[u8], all: &mut [u8]| {
        rounds.push(mine.to_vec());
        all.copy_from_slice(mine);
        Ok(())
    };
    team.publish(&[published.bind(&segment).unwrap()], &mut record)
        .unwrap();

    let random_id = &rounds[1][73..81];
    let body = [
        // NICs, MTU and endpoints; one rank, to which no connection is missing; no addresses.
        &words(&[0, 0, 4, 1])[..],
        &[0],
        &words(&[0]),
        // Each endpoint's stage. Then the last one's segment, with no NICs, read-back or keys.
        &words(&[0, 1, 2, 3]),
        random_id,
        &words(&[segment.addr() as u64, 77, 0, 0, 0]),
    ]
    .concat();
    let header = [b"pinfold1", &words(&[0, 0, body.len() as u64])[..]].concat();
    assert_eq!(rounds, [header, body]);
}

#[test]
fn a_length_past_the_end_of_a_message_is_refused() {
    let team = Team::new(&open("watch=none"), 0, 1, &TeamOptions::default()).unwrap();
    let mut damage = |mine: &[u8], all: &mut [u8]| {
        all.copy_from_slice(mine);
        if !mine.starts_with(b"pinfold1") {
            all[24..32].fill(0xff);
        }
        Ok(())
    };
    assert_fails(
        team.publish(&[], &mut damage),
        libc::EPROTO,
        "makes no sense",
    );
}
