//! What ranks tell each other: little-endian 64-bit words, and bytes behind their length.

use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    pub(super) fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        self.0.extend(words.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.words([bytes.len() as u64]).0.extend(bytes);
        self
    }
}

pub(super) fn packed(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn words<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut words = [0; N];
        for word in &mut words {
            let (first, rest) = self.0.split_first_chunk().ok_or_else(garbled)?;
            (*word, self.0) = (u64::from_le_bytes(*first), rest);
        }
        Ok(words)
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8]> {
        let [len] = self.words()?;
        let len = usize::try_from(len).map_err(|_| garbled())?;
        self.0.split_off(..len).ok_or_else(garbled)
    }
}

pub(super) fn garbled() -> Error {
    Error::new(ErrorKind::Peer, libc::EPROTO, "a peer's message makes no sense")
        .remedy("make the same collective calls in the same order, with one release of pinfold, on every rank")
}
