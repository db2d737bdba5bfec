//! Payloads that differ in every message and at every offset.

use pinfold::{Error, ErrorKind, Result};

fn words(message: u64) -> impl Iterator<Item = [u8; 8]> {
    // Odd multipliers permute the words, and consecutive messages differ in the first byte.
    let base = (message + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0u64..).map(move |at| (base ^ at.wrapping_mul(0xd6e8_feb8_6659_fd93)).to_le_bytes())
}

pub(super) fn fill(bytes: &mut [u8], message: u64) {
    for (part, word) in bytes.chunks_mut(8).zip(words(message)) {
        match <&mut [u8; 8]>::try_from(&mut *part) {
            Ok(whole) => *whole = word,
            Err(_) => part.copy_from_slice(&word[..part.len()]),
        }
    }
}

pub(super) fn verify(bytes: &[u8], message: u64) -> Result<()> {
    let differs = |(part, word): (&[u8], [u8; 8])| match <&[u8; 8]>::try_from(part) {
        Ok(whole) => *whole != word,
        Err(_) => !word.starts_with(part),
    };
    let Some(word) = bytes.chunks(8).zip(words(message)).position(differs) else {
        return Ok(());
    };
    let cause = format!(
        "message {message} of {} bytes arrived wrong, from about byte {}",
        bytes.len(),
        word * 8
    );
    Err(Error::new(ErrorKind::Stale, libc::EILSEQ, cause)
        .remedy("if it passes with PINFOLD_WATCH=none a key was stale: please report that"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_earlier_message_is_noticed() {
        for len in [1, 7, 8, 9, 100] {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 5);
            verify(&bytes, 5).unwrap();
            assert!((6..200).all(|later| verify(&bytes, later).is_err()));
            for at in 0..len {
                bytes[at] ^= 1;
                assert!(verify(&bytes, 5).is_err());
                bytes[at] ^= 1;
            }
        }
    }
}
