//! A list of puts and gets.

use std::marker::PhantomData;

use super::atomic::Atomic;
use super::local::{LocalMemory, Sink, Source};
use super::notice::Notice;
use super::remote::RemoteSegment;
use crate::{Error, ErrorKind, Nic, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Put,
    Get,
    /// The local bytes get the old value.
    Atomic(Atomic),
}

/// One put, get or atomic.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) local: LocalMemory,
    pub(super) remote: RemoteSegment,
    pub(super) offset: u64,
    pub(super) action: Action,
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) blocks: Vec<Block>,
    /// Each with the rank that it is for.
    pub(super) notices: Vec<(u32, Vec<u8>)>,
    pub(super) nics: Vec<Nic>,
}

/// Any number of puts, gets and atomics, with any segments, that complete as one and in no set order.
#[derive(Debug, Default)]
#[must_use = "nothing moves until an endpoint runs or starts the batch"]
pub struct Batch<'a> {
    contents: Contents,
    memory: PhantomData<&'a mut ()>,
}

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses only these NICs. By default, or with none, all that the two endpoints share.
    pub fn nics(mut self, nics: &[Nic]) -> Self {
        self.contents.nics = nics.to_vec();
        self
    }

    /// Adds a copy of `from` to `offset` in a segment.
    pub fn put(
        &mut self,
        to: &RemoteSegment,
        offset: u64,
        from: impl Into<Source<'a>>,
    ) -> Result<()> {
        self.push(from.into().0, to, offset, Action::Put)
    }

    /// Adds a copy that fills `to` from `offset` in a segment.
    pub fn get(
        &mut self,
        from: &RemoteSegment,
        offset: u64,
        to: impl Into<Sink<'a>>,
    ) -> Result<()> {
        self.push(to.into().0, from, offset, Action::Get)
    }

    /// Adds an atomic addition, which wraps, to the 64-bit word at `offset` in a segment of host
    /// memory. `old` is 8 bytes of host memory, and gets what the word was.
    ///
    /// It is atomic with every other rank's atomics, and with those of the owner's CPU.
    pub fn fetch_add(
        &mut self,
        at: &RemoteSegment,
        offset: u64,
        value: u64,
        old: impl Into<Sink<'a>>,
    ) -> Result<()> {
        self.push(
            old.into().0,
            at,
            offset,
            Action::Atomic(Atomic::FetchAdd(value)),
        )
    }

    /// As [`fetch_add`](Self::fetch_add), but the word becomes `desired` if it is `expected`.
    pub fn compare_swap(
        &mut self,
        at: &RemoteSegment,
        offset: u64,
        expected: u64,
        desired: u64,
        old: impl Into<Sink<'a>>,
    ) -> Result<()> {
        let atomic = Atomic::CompareSwap { expected, desired };
        self.push(old.into().0, at, offset, Action::Atomic(atomic))
    }

    /// Adds a [`Notice`] for a rank. It leaves once every block has succeeded, so what was put is
    /// visible to the rank that gets it. A batch needs no blocks to carry one.
    ///
    /// If the batch succeeds, the rank gets it exactly once, and otherwise at most once. While the
    /// rank has 4,096 that it has not taken, the batch waits.
    pub fn notify(&mut self, rank: u32, bytes: &[u8]) -> Result<()> {
        if bytes.len() > Notice::MAX_LEN {
            let cause = format!(
                "a notice of {} bytes is past the limit of {}",
                bytes.len(),
                Notice::MAX_LEN
            );
            return Err(Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause)
                .remedy("put the rest in a segment"));
        }
        self.contents.notices.push((rank, bytes.to_vec()));
        Ok(())
    }

    pub(super) fn into_contents(self) -> Contents {
        self.contents
    }

    fn push(
        &mut self,
        local: LocalMemory,
        remote: &RemoteSegment,
        offset: u64,
        action: Action,
    ) -> Result<()> {
        let bytes = local.bytes();
        if !matches!(action, Action::Put) {
            local
                .slot()
                .iter()
                .try_for_each(|slot| slot.check_writable())?;
        }
        remote.check_bounds(offset, bytes.len)?;
        if let Action::Atomic(_) = action {
            if bytes.len != Atomic::LEN {
                return Err(Error::invalid(format!(
                    "an atomic's result does not fit {} bytes",
                    bytes.len
                ))
                .remedy("give it 8"));
            }
            Atomic::check_on_host(bytes)
                .and_then(|()| Atomic::check_aligned(remote.addr() + offset))?;
        }
        let remote = remote.clone();
        self.contents.blocks.push(Block {
            local,
            remote,
            offset,
            action,
        });
        Ok(())
    }
}
