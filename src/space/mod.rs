//! Memory spaces, and slots of registered memory in them. No call here talks to another process.
//!
//! ```
//! use pinfold::space::{Space, Spaces};
//! use pinfold::{Access, Config, Domain};
//!
//! let domain = Domain::open(&Config::default())?;
//! let ring = io_uring::IoUring::new(8)?;
//! let nic = domain.add_io_uring(&ring, 64)?;
//!
//! let spaces = Spaces::new(&domain);
//! let slot = spaces.allocate(Space::Host, 100, Access::LOCAL_WRITE)?;
//! slot.memset(.., 7)?;
//! println!("fixed buffer {} reaches {:#x}", slot.keys(nic)?.lkey, slot.addr());
//! slot.free()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arena;
mod bytes;
mod free_list;
mod heap;
mod name;
mod pool;
mod slot;
mod survey;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::arena::{Arena, cannot_be_registered};
pub(crate) use self::bytes::Bytes;
pub(crate) use self::free_list::FreeList;
use self::heap::Heap;
pub use self::name::Space;
pub use self::slot::{Refused, Slot};
pub use self::survey::SpaceInfo;
pub(crate) use self::survey::survey;
use crate::{Access, Domain, Error, Result};

/// An allocator of registered memory. Clones share it, and slots may outlive it.
#[derive(Clone)]
pub struct Spaces(Arc<Heap>);

impl Spaces {
    /// Makes an allocator that holds no memory yet. Add the domain's NICs first: memory is
    /// registered with those that it has at the time.
    pub fn new(domain: &Domain) -> Self {
        Self(Arc::new(Heap::new(domain)))
    }

    /// The machine's spaces: the host, each NUMA node, each size of huge page, and each device.
    ///
    /// It initialises the GPU drivers that are installed.
    pub fn list(&self) -> Result<Vec<SpaceInfo>> {
        self.0.domain.check_usable()?;
        Error::unless_headroom()?;
        Ok(survey::candidates()
            .flat_map(|space| self.info(space))
            .collect())
    }

    /// One space's capacity and use.
    pub fn info(&self, space: Space) -> Result<SpaceInfo> {
        self.0.domain.check_usable()?;
        Error::unless_headroom()?;
        let (used, reserved) = self.0.usage(space);
        survey(space).map(|info| SpaceInfo {
            used,
            reserved,
            ..info
        })
    }

    /// Allocates a slot, aligned to 64 bytes on the host and 256 on a device. Its contents are
    /// not defined. [`Access::LOCAL_WRITE`] is always added.
    ///
    /// Slots of one space and with the same rights share an arena, and so a key: a peer that is
    /// given one slot's remote key can reach the others. It never reaches a slot with other rights.
    pub fn allocate(&self, space: Space, len: usize, access: Access) -> Result<Slot> {
        self.check(access)?;
        Error::unless_headroom()?;
        let made = self.0.allocate(space, len, access | Access::LOCAL_WRITE);
        let (arena, bytes) = made.map_err(|error| {
            error.context(format_args!("cannot allocate {len} bytes in {space}"))
        })?;
        Ok(Slot::new(arena, bytes, Some(Arc::clone(&self.0))))
    }

    /// Registers the caller's host or device memory as a slot. Remote rights reach these bytes
    /// and no others, and end with the slot.
    ///
    /// # Safety
    /// Until the slot is gone and its transfers have ended, the memory stays mapped and is not
    /// replaced, and neither the slot nor a peer uses it against Rust's aliasing rules.
    pub unsafe fn register(&self, addr: *const u8, len: usize, access: Access) -> Result<Slot> {
        self.check(access)?;
        Error::unless_headroom()?;
        let domain = &self.0.domain;
        let nics: Vec<_> = domain.nics().collect();
        let bytes = Bytes::locate(addr.expose_provenance(), len)?;
        // SAFETY: the caller's promise.
        unsafe { Arena::borrow(domain, bytes, access, &nics) }.map(Slot::whole)
    }

    /// Gives back the empty arenas that were kept for the next allocation.
    pub fn trim(&self) -> Result<()> {
        self.0.domain.check_usable().map(|()| self.0.trim())
    }

    fn check(&self, access: Access) -> Result<()> {
        self.0.domain.check_usable()?;
        match access.difference(Access::all()).bits() {
            0 => Ok(()),
            unknown => Err(
                Error::invalid(format!("{unknown:#x} is not a right of a slot"))
                    .remedy("combine only the LOCAL_WRITE and REMOTE flags"),
            ),
        }
    }
}

impl fmt::Debug for Spaces {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Spaces").finish_non_exhaustive()
    }
}
