//! Memory kinds, from which segments are made.

use super::segment::Segment;
use super::settings::Settings;
use crate::hmem::Driver;
use crate::space::{Arena, Bytes, Slot, Space, survey};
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
        self.create(len, |access, nics| {
            Arena::allocate(&self.domain, self.space, len, access, nics)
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
        self.create(len, |access, nics| {
            let bytes = Bytes::locate(addr.expose_provenance(), len)?;
            if bytes.space().device() != self.space.device() {
                return Err(
                    Error::invalid(format!("{addr:p} is memory of {}", bytes.space()))
                        .remedy("make a memory kind for that"),
                );
            }
            // SAFETY: the caller's promise.
            unsafe { Arena::borrow(&self.domain, bytes, access, nics) }
        })
    }

    fn create(
        &self,
        len: usize,
        make: impl FnOnce(Access, &[Nic]) -> Result<Arena>,
    ) -> Result<Segment> {
        self.domain.check_usable()?;
        if len == 0 {
            return Err(Error::invalid("a segment cannot be empty")
                .remedy("a rank with nothing to offer publishes no segment"));
        }
        let (devices, others): (Vec<_>, Vec<_>) = self
            .domain
            .nics()
            .partition(|&nic| self.domain.is_device(nic));
        let arena = match devices.is_empty() {
            true => make(RIGHTS, &others),
            false => make(
                RIGHTS | Settings::resolve(self.domain.config()).ordering,
                &devices,
            ),
        };
        let mut arena = arena.map_err(|error| {
            error.context(format_args!(
                "cannot create a segment of {len} bytes in {}",
                self.space
            ))
        })?;
        // It is no right, and the caller did not ask for it.
        arena.access.remove(Access::RELAXED_ORDERING);
        let bytes = arena.bytes.part(0, len)?;
        Ok(Segment::new(Slot::alone(arena, bytes)))
    }
}
