//! Memory kinds, and the segments made from them.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::{Arc, RwLock};

use crate::hmem::Driver;
use crate::space::{Arena, Bytes, Refused, Slot, Space, survey};
use crate::sys::sync::{read_lock, write_lock};
use crate::{Access, Domain, Error, Nic, Result};

const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// The memory of one device or host space, from which segments are made.
#[derive(Clone, Debug)]
pub struct MemoryKind {
    domain: Domain,
    space: Space,
    /// Keeps it initialised between segments.
    _driver: Option<Driver>,
}

impl MemoryKind {
    /// Makes a kind, or says that the machine lacks that space or device.
    pub fn new(domain: &Domain, space: impl Into<Space>) -> Result<Self> {
        domain.check_usable()?;
        let space = space.into();
        let _driver = space
            .device()
            .map(|device| Driver::open(device.kind))
            .transpose()?;
        survey(space)?;
        Ok(Self {
            domain: domain.clone(),
            space,
            _driver,
        })
    }

    /// Where its memory lies.
    pub fn space(&self) -> Space {
        self.space
    }

    /// Creates a segment of `len` new bytes, which share their pages with nothing.
    pub fn allocate(&self, len: usize) -> Result<Segment> {
        self.create(len, |nics| {
            let arena = Arena::allocate(&self.domain, self.space, len, RIGHTS, nics)?;
            let bytes = arena.bytes.part(0, len)?;
            Ok(Slot::alone(arena, bytes))
        })
    }

    /// Creates a segment of the caller's memory. Peers reach these bytes and no others.
    ///
    /// Memory of another kind or device, or a range that runs past its allocation, is refused.
    /// All host spaces take any host memory.
    ///
    /// # Safety
    /// As for [`Spaces::register`](crate::space::Spaces::register).
    pub unsafe fn at(&self, addr: *mut u8, len: usize) -> Result<Segment> {
        self.create(len, |nics| {
            let bytes = Bytes::locate(addr.expose_provenance(), len)?;
            if bytes.space().device() != self.space.device() {
                return Err(
                    Error::invalid(format!("{addr:p} is memory of {}", bytes.space()))
                        .remedy("make a memory kind for that"),
                );
            }
            // SAFETY: the caller's promise.
            unsafe { Arena::borrow(&self.domain, bytes, RIGHTS, nics) }.map(Slot::whole)
        })
    }

    fn create(&self, len: usize, make: impl FnOnce(&[Nic]) -> Result<Slot>) -> Result<Segment> {
        self.domain.check_usable()?;
        if len == 0 {
            return Err(Error::invalid("a segment cannot be empty")
                .remedy("a rank with nothing to offer publishes no segment"));
        }
        let (verbs, others): (Vec<_>, Vec<_>) = self
            .domain
            .nics()
            .partition(|&nic| self.domain.verbs(nic).is_ok());
        let slot = make(if verbs.is_empty() { &others } else { &verbs }).map_err(|error| {
            error.context(format_args!(
                "cannot create a segment of {len} bytes in {}",
                self.space
            ))
        })?;
        let gate = Arc::new(Gate {
            id: RandomState::new().hash_one(slot.addr()),
            slot: RwLock::new(Some(slot.share())),
        });
        Ok(Segment { gate, slot })
    }
}

/// How endpoints reach a segment without keeping it alive.
#[derive(Debug)]
pub(super) struct Gate {
    /// Tells it from every other segment of its process.
    pub(super) id: u64,
    slot: RwLock<Option<Slot>>,
}

impl Gate {
    /// `None` if the segment is destroyed, which waits for `visit`.
    pub(super) fn enter<R>(&self, visit: impl FnOnce(&Slot) -> R) -> Option<R> {
        read_lock(&self.slot).as_ref().map(visit)
    }

    pub(super) fn is_open(&self) -> bool {
        self.enter(|_| ()).is_some()
    }
}

/// Memory that peers may read and write, once it is bound and published. It is also a [`Slot`].
///
/// Dropping it destroys it, as soon as this process's transfers with it have ended.
#[must_use = "the segment is destroyed when this is dropped"]
pub struct Segment {
    pub(super) gate: Arc<Gate>,
    slot: Slot,
}

impl Segment {
    /// Ends its keys, unbinds it, and frees its memory if pinfold allocated that. It is refused
    /// while a transfer of this process uses it.
    ///
    /// Peers are not told until the next publish, so agree with them first.
    pub fn destroy(self) -> Result<(), Refused<Self>> {
        Refused::unless(self, Self::check_idle)
    }

    pub(crate) fn check_idle(&self) -> Result<()> {
        // The other share is the gate's.
        self.slot.check_release(self.is_owned(), 2)
    }
}

impl Deref for Segment {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        &self.slot
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if !self.slot.arena().domain.is_inherited() {
            *write_lock(&self.gate.slot) = None;
        }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Segment").field(&self.slot).finish()
    }
}
