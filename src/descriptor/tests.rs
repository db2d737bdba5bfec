use super::keys::{NicKeys, Piece};
use super::*;
use crate::Access;

fn keys(nic: u32, pieces: &[(u64, u64)]) -> NicKeys {
    let pieces = pieces
        .iter()
        .map(|&(end, rkey)| Piece { end, rkey })
        .collect();
    NicKeys { nic, pieces }
}

fn sample() -> Descriptor {
    Descriptor {
        key: 0x1122_3344_5566_7788,
        addr: 0x7f00_0000_1000,
        size: 0x3000,
        access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        nics: vec![
            keys(0, &[(0x3000, 0xa1)]),
            keys(2, &[(0x2000, 0xb1), (0x3000, 0xb2)]),
        ],
    }
}

fn random(rng: &mut fastrand::Rng) -> Descriptor {
    let size = rng.u64(..40);
    let mut nics = Vec::new();
    for nic in 0..rng.u32(..4) {
        let ends: Vec<_> = (1..=size)
            .filter(|&end| end == size || rng.u8(..8) == 0)
            .collect();
        let pieces: Vec<_> = ends.into_iter().map(|end| (end, rng.u64(..))).collect();
        nics.push(keys(nic * 3, &pieces));
    }
    Descriptor {
        key: rng.u64(..),
        addr: [0, rng.u64(..1 << 56), u64::MAX - size][rng.usize(..3)],
        size,
        access: Access::from_bits_truncate(rng.u32(..)),
        nics,
    }
}

/// Gives changed bytes a true checksum, so that they reach the checks behind it.
fn reseal(bytes: &mut [u8]) {
    let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(body).to_le_bytes();
}

#[test]
fn version_1_has_these_bytes() {
    let golden = "50464b44 01000000 70000000 03000000 8877665544332211 00100000007f0000 \
        0030000000000000 02000000 \
        00000000 01000000 0030000000000000 a100000000000000 \
        02000000 02000000 0020000000000000 b100000000000000 0030000000000000 b200000000000000 \
        b49f20bf";
    let packed = sample().to_bytes();
    let hex: String = packed.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, golden.replace(' ', ""));
    assert_eq!(Descriptor::from_bytes(&packed).unwrap(), sample());
}

#[test]
fn cut_padded_flipped_and_later_bytes_are_refused() {
    let packed = sample().to_bytes();
    let errno = |bytes: &[u8]| Descriptor::from_bytes(bytes).unwrap_err().errno();
    for len in 0..packed.len() {
        assert_eq!(errno(&packed[..len]), libc::EBADMSG);
    }
    assert_eq!(errno(&[&packed[..], &[0]].concat()), libc::EBADMSG);
    for bit in 0..packed.len() * 8 {
        let mut flipped = packed.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        let in_version = (4..8).contains(&(bit / 8));
        assert_eq!(
            errno(&flipped),
            if in_version {
                libc::EPROTONOSUPPORT
            } else {
                libc::EBADMSG
            }
        );
    }
}

#[test]
fn contradictions_are_refused_under_a_true_checksum() {
    let with_nics = |nics| Descriptor { nics, ..sample() };
    for wrong in [
        Descriptor {
            addr: u64::MAX - 5,
            ..sample()
        },
        Descriptor {
            access: Access::from_bits_retain(16),
            ..sample()
        },
        with_nics(vec![keys(0, &[])]),
        with_nics(vec![keys(0, &[(0x2fff, 1)])]),
        with_nics(vec![keys(0, &[(0, 1), (0x3000, 2)])]),
        with_nics(vec![keys(0, &[(0x4000, 1), (0x3000, 2)])]),
        with_nics(vec![keys(1, &[(0x3000, 1)]), keys(1, &[(0x3000, 2)])]),
    ] {
        assert!(
            Descriptor::from_bytes(&wrong.to_bytes()).is_err(),
            "{wrong:?}"
        );
    }
}

#[test]
fn resolving_agrees_with_a_key_per_byte() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..300 {
        let descriptor = Descriptor::from_bytes(&random(&mut rng).to_bytes()).unwrap();
        assert_eq!(
            descriptor.resolve(1, 0, 0).unwrap_err().errno(),
            libc::ENODEV
        );
        for NicKeys { nic, pieces } in &descriptor.nics {
            let mut per_byte = Vec::new();
            pieces
                .iter()
                .for_each(|piece| per_byte.resize(piece.end as usize, piece.rkey));
            for _ in 0..30 {
                let (offset, len) = (rng.usize(..42), rng.usize(1..12));
                let expected = match per_byte.get(offset..offset + len) {
                    None => Err(libc::ERANGE),
                    Some(keys) if keys[0] != keys[len - 1] => Err(libc::EMSGSIZE),
                    Some(&[rkey, ..]) => Ok(RemoteAddress {
                        addr: descriptor.addr + offset as u64,
                        rkey,
                        reach: per_byte[offset..]
                            .iter()
                            .filter(|&&key| key == rkey)
                            .count() as u64,
                    }),
                    Some([]) => unreachable!(),
                };
                let found = descriptor.resolve(*nic, offset as u64, len as u64);
                assert_eq!(found.map_err(|error| error.errno()), expected);
            }
            assert_eq!(
                descriptor.resolve(*nic, descriptor.size, 0).unwrap().reach,
                0
            );
            assert!(descriptor.resolve(*nic, 1, u64::MAX).is_err());
        }
    }
}

#[test]
fn a_mutation_is_refused_or_packs_to_the_same_bytes() {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut bytes = random(&mut rng).to_bytes();
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
        }
        reseal(&mut bytes);
        let Ok(descriptor) = Descriptor::from_bytes(&bytes) else {
            continue;
        };
        accepted += 1;
        assert_eq!(descriptor.to_bytes(), bytes);
        for nic in descriptor.nics() {
            let offset = rng.u64(..=descriptor.size);
            let found = descriptor.resolve(nic, offset, 0).unwrap();
            assert!(offset + found.reach <= descriptor.size);
        }
    }
    assert!((1000..19_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_table_keeps_one_region_per_key() {
    let (mut table, key) = (DescriptorTable::new(), sample().key);
    assert_eq!(
        table.resolve(key, 2, 0, 1).unwrap_err().errno(),
        libc::ENOENT
    );
    table.insert(sample()).unwrap();
    table.insert(sample()).unwrap();
    let other = Descriptor {
        addr: 0,
        ..sample()
    };
    assert_eq!(
        table.insert(other.clone()).unwrap_err().errno(),
        libc::EEXIST
    );
    assert_eq!(table.resolve(key, 2, 0x2000, 1).unwrap().rkey, 0xb2);
    assert_eq!(table.remove(key), Some(sample()));
    table.insert(other).unwrap();
}
