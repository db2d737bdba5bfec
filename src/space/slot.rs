//! A slot: some registered bytes, allocated or borrowed.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::arena::Arena;
use super::bytes::Bytes;
use super::heap::Heap;
use super::name::Space;
use crate::{Access, Error, ErrorKind, Keys, Nic, Result};

/// Memory that stays registered while this lives.
///
/// A NIC may write it at any time, so it is reached by copies and raw pointers, never by a
/// reference. Dropping it frees or deregisters it, as soon as its transfers have ended.
#[must_use = "the slot is freed when this is dropped"]
pub struct Slot(Arc<SlotMemory>);

/// Shared by a slot and the transfers that use it.
struct SlotMemory {
    bytes: Bytes,
    arena: Arc<Arena>,
    /// Where the bytes go back to, unless they have the arena to themselves.
    heap: Option<Arc<Heap>>,
}

impl Drop for SlotMemory {
    fn drop(&mut self) {
        // In a forked child, the heap's lock may be held for ever.
        if let Some(heap) = self
            .heap
            .as_ref()
            .filter(|heap| !heap.domain.is_inherited())
        {
            heap.release(&self.arena, self.bytes);
        }
    }
}

/// A call that would have consumed something was refused. Here it is again, unchanged.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// What was passed in.
    pub value: T,
    /// Why it was refused.
    pub error: Error,
}

impl<T> Refused<T> {
    /// Drops `value` if `check` lets it.
    pub(crate) fn unless(value: T, check: impl FnOnce(&T) -> Result<()>) -> Result<(), Self> {
        check(&value).map_err(|error| Self { value, error })
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl Slot {
    pub(super) fn new(arena: Arc<Arena>, bytes: Bytes, heap: Option<Arc<Heap>>) -> Self {
        Self(Arc::new(SlotMemory { bytes, arena, heap }))
    }

    pub(crate) fn whole(arena: Arena) -> Self {
        let bytes = arena.bytes;
        Self::alone(arena, bytes)
    }

    /// Some bytes of an arena that holds no other slot.
    pub(crate) fn alone(arena: Arena, bytes: Bytes) -> Self {
        Self::new(Arc::new(arena), bytes, None)
    }

    /// The address of its first byte.
    pub fn addr(&self) -> usize {
        self.0.bytes.addr
    }

    /// Its first byte, which only on the host may be dereferenced.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.bytes.as_ptr()
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.bytes.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it lies. Borrowed host memory is in [`Space::Host`].
    pub fn space(&self) -> Space {
        self.0.arena.space
    }

    /// The rights of its keys.
    pub fn access(&self) -> Access {
        self.0.arena.access
    }

    /// Whether pinfold allocated its memory.
    pub fn is_owned(&self) -> bool {
        self.0.arena.is_owned()
    }

    /// False if the NICs cannot reach this memory. Puts and gets then copy it.
    pub fn is_registered(&self) -> bool {
        self.0.arena.region.is_some()
    }

    /// A NIC's keys for it, which work while it lives.
    ///
    /// Fails with `ESTALE` if its memory is known to have been unmapped or replaced.
    pub fn keys(&self, nic: Nic) -> Result<Keys> {
        self.0.arena.domain.check_usable()?;
        self.0.arena.check_current()?;
        match self.0.arena.keys_at(nic, self.addr()) {
            Some((keys, reach)) if reach >= self.len() => Ok(keys),
            Some((_, reach)) => {
                let cause = format!(
                    "one key of {nic} reaches only {reach} of the slot's {} bytes",
                    self.len()
                );
                Err(Error::new(ErrorKind::Limit, libc::E2BIG, cause)
                    .remedy("acquire its parts one by one"))
            }
            None if self.is_empty() => Ok(Keys::default()),
            None => {
                let cause = format!("this slot of {} is not registered with {nic}", self.space());
                Err(Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
                    .remedy("add the NIC before making slots; if it cannot reach this memory, use put and get"))
            }
        }
    }

    /// Sets a range of it to `byte`.
    pub fn memset(&self, range: impl RangeBounds<usize>, byte: u8) -> Result<()> {
        self.check_writable()?;
        // SAFETY: the slot keeps its bytes, and no reference covers them.
        unsafe { self.0.bytes.slice(range)?.fill(byte) }
    }

    /// Copies `from` into it at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.check_writable()?;
        // SAFETY: as in `memset`.
        unsafe {
            self.0
                .bytes
                .part(offset, from.len())?
                .copy_from(Bytes::of_slice(from))
        }
    }

    /// Fills `to` with its bytes from `offset` on.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.0.arena.domain.check_usable()?;
        let from = self.0.bytes.part(offset, to.len())?;
        // SAFETY: as in `memset`, and `to` is borrowed for writing.
        unsafe { Bytes::of_slice(std::ptr::from_mut(to)).copy_from(from) }
    }

    /// Frees an allocated slot. A borrowed one is refused, as is one that a transfer is using.
    pub fn free(self) -> Result<(), Refused<Self>> {
        Refused::unless(self, |slot| slot.check_release(true, 1))
    }

    /// Ends a borrowed slot. An allocated one is refused, as is one that a transfer is using.
    pub fn deregister(self) -> Result<(), Refused<Self>> {
        Refused::unless(self, |slot| slot.check_release(false, 1))
    }

    /// Whether the slot may be freed, or else deregistered, by a caller that has `shares` of its
    /// handles. Any other handle is a transfer's.
    pub(crate) fn check_release(&self, freeing: bool, shares: usize) -> Result<()> {
        let wrong = |cause, remedy| {
            Err(Error::new(ErrorKind::InvalidInput, libc::EPERM, cause).remedy(remedy))
        };
        match (freeing, self.is_owned()) {
            (true, false) => wrong(
                "cannot free a slot that borrows its memory",
                "deregister it",
            ),
            (false, true) => wrong("cannot deregister a slot that owns its memory", "free it"),
            _ if Arc::strong_count(&self.0) > shares => Err(Error::new(
                ErrorKind::Busy,
                libc::EBUSY,
                "the memory has transfers in flight",
            )
            .remedy("wait for them first")),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.0.arena.domain.check_usable()?;
        if self.0.arena.is_writable() {
            return Ok(());
        }
        Err(
            Error::new(ErrorKind::BadMemory, libc::EACCES, "the slot is read-only")
                .remedy("register it with LOCAL_WRITE"),
        )
    }

    /// Another handle, which makes the slot busy.
    pub(crate) fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.0.bytes
    }

    pub(crate) fn arena(&self) -> &Arena {
        &self.0.arena
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (out.debug_struct("Slot").field("space", &self.space()))
            .field("range", &self.0.bytes.range())
            .finish_non_exhaustive()
    }
}
