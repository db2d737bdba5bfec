//! A list of puts and gets.

use std::marker::PhantomData;

use super::local::{LocalMemory, Sink, Source};
use super::remote::RemoteSegment;
use crate::{Nic, Result};

/// One put or get.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) local: LocalMemory,
    pub(super) remote: RemoteSegment,
    pub(super) offset: u64,
    pub(super) is_put: bool,
}

/// Any number of puts and gets, with any segments, that complete as one and in no set order.
#[derive(Debug, Default)]
#[must_use = "nothing moves until an endpoint runs or starts the batch"]
pub struct Batch<'a> {
    blocks: Vec<Block>,
    nics: Vec<Nic>,
    memory: PhantomData<&'a mut ()>,
}

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses only these NICs. By default, or with none, all that the two endpoints share.
    pub fn nics(mut self, nics: &[Nic]) -> Self {
        self.nics = nics.to_vec();
        self
    }

    /// Adds a copy of `from` to `offset` in a segment.
    pub fn put(
        &mut self,
        to: &RemoteSegment,
        offset: u64,
        from: impl Into<Source<'a>>,
    ) -> Result<()> {
        self.push(from.into().0, to, offset, true)
    }

    /// Adds a copy that fills `to` from `offset` in a segment.
    pub fn get(
        &mut self,
        from: &RemoteSegment,
        offset: u64,
        to: impl Into<Sink<'a>>,
    ) -> Result<()> {
        let local = to.into().0;
        local
            .slot()
            .iter()
            .try_for_each(|slot| slot.check_writable())?;
        self.push(local, from, offset, false)
    }

    /// Its blocks, and the NICs that it names.
    pub(super) fn into_parts(self) -> (Vec<Block>, Vec<Nic>) {
        (self.blocks, self.nics)
    }

    fn push(
        &mut self,
        local: LocalMemory,
        remote: &RemoteSegment,
        offset: u64,
        is_put: bool,
    ) -> Result<()> {
        remote.check_bounds(offset, local.bytes().len)?;
        let remote = remote.clone();
        self.blocks.push(Block {
            local,
            remote,
            offset,
            is_put,
        });
        Ok(())
    }
}
