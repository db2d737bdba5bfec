//! The reader and writer of every format that leaves the process. All numbers are little-endian.

use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Writer(Vec<u8>);

impl Writer {
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub(crate) fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    pub(crate) fn u64s<const N: usize>(&mut self, values: [u64; N]) -> &mut Self {
        self.raw(values.map(u64::to_le_bytes).as_flattened())
    }

    /// Writes the length as a `u64`, then the bytes.
    pub(crate) fn prefixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.u64s([bytes.len() as u64]).raw(bytes)
    }

    pub(crate) fn written(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

/// A message that holds only these numbers.
pub(crate) fn packed<const N: usize>(values: [u64; N]) -> Vec<u8> {
    Writer::default().u64s(values).finish()
}

pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    /// Makes the format's own error for a read past the end.
    cut_short: fn() -> Error,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8], cut_short: fn() -> Error) -> Self {
        Self {
            rest: bytes,
            cut_short,
        }
    }

    pub(crate) fn raw(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(self.cut_short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.rest.split_first_chunk().ok_or_else(self.cut_short)?;
        self.rest = rest;
        Ok(*first)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn u64s<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = self.u64()?;
        }
        Ok(values)
    }

    /// Reads what [`Writer::prefixed`] wrote.
    pub(crate) fn prefixed(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.raw(len.try_into().unwrap_or(usize::MAX))
    }

    /// The list grows as it is read, so that a false count allocates nothing.
    pub(crate) fn list<T>(
        &mut self,
        count: u64,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        (0..count).map(|_| item(self)).collect()
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }
}
