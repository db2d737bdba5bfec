//! A range of memory, and its registration.

use std::any::Any;

use memmap2::{MmapOptions, MmapRaw};

use super::bytes::Bytes;
use super::name::Space;
use super::survey::survey;
use crate::callback::assert_no_lock_held;
use crate::hmem::Driver;
use crate::sys::numa;
use crate::sys::page::page_size;
use crate::{
    Access, Domain, Error, ErrorKind, Keys, Nic, PreregisterOptions, Preregistered, Result,
};

/// The unit in which NICs map a GPU's memory.
const DEVICE_PAGE: usize = 64 << 10;

pub(crate) struct Arena {
    /// `None` if the NICs cannot reach the memory.
    pub region: Option<Preregistered>,
    /// What frees the memory, unless it is borrowed.
    owner: Option<Box<dyn Any + Send + Sync>>,
    pub bytes: Bytes,
    pub space: Space,
    pub access: Access,
    pub domain: Domain,
}

/// Whether registering valid memory failed because the NIC cannot reach its kind, not for a limit.
pub(crate) fn cannot_be_registered(error: &Error) -> bool {
    error.kind() == ErrorKind::Unavailable
        || matches!(error.errno(), libc::EFAULT | libc::EOPNOTSUPP)
}

/// Whether a device can no longer register anything, as after its removal.
fn has_failed(domain: &Domain, nic: Nic) -> bool {
    let (byte, nics) = (0u8, [nic]);
    let options = PreregisterOptions::default().nics(&nics);
    // SAFETY: no right is asked for, and the region ends before the byte.
    let trial = || unsafe { domain.preregister_exact(&byte, 1, Access::LOCAL_READ, &options) };
    domain.is_device(nic) && trial().is_err_and(|error| error.kind() != ErrorKind::Limit)
}

impl Arena {
    /// Allocates whole pages that hold `len` bytes, and registers them with those of `nics` that work.
    pub(crate) fn allocate(
        domain: &Domain,
        space: Space,
        len: usize,
        access: Access,
        nics: &[Nic],
    ) -> Result<Self> {
        let (owner, bytes) = allocate_pages(space, len)?;
        let mut arena = Self::unregistered(domain, bytes, access);
        (arena.owner, arena.space) = (Some(owner), space);
        // SAFETY: the pages hold nothing else, and no reference is ever made to them.
        unsafe { arena.register(nics, false) }
    }

    /// # Safety
    /// As for [`Spaces::register`](super::Spaces::register).
    pub(crate) unsafe fn borrow(
        domain: &Domain,
        bytes: Bytes,
        access: Access,
        nics: &[Nic],
    ) -> Result<Self> {
        let arena = Self::unregistered(domain, bytes, access);
        bytes.check_mapped(arena.is_writable())?;
        // Through the cache, remote rights would reach the neighbours in the first and last page.
        let exact = !Access::LOCAL_WRITE.contains(access);
        // SAFETY: the caller's promise.
        unsafe { arena.register(nics, exact) }
    }

    fn unregistered(domain: &Domain, bytes: Bytes, access: Access) -> Self {
        Self {
            region: None,
            owner: None,
            bytes,
            space: bytes.space(),
            access: access.with_implied(),
            domain: domain.clone(),
        }
    }

    /// # Safety
    /// As for [`Domain::preregister`].
    unsafe fn register(mut self, nics: &[Nic], exact: bool) -> Result<Self> {
        assert_no_lock_held();
        if nics.is_empty() {
            return Ok(self);
        }
        let register = if exact {
            Domain::preregister_exact
        } else {
            Domain::preregister
        };
        let (domain, start, len) = (&self.domain, self.bytes.as_ptr(), self.bytes.len);
        // SAFETY: the caller's promise.
        let with = |nics: &[Nic]| unsafe {
            register(
                domain,
                start,
                len,
                self.access,
                &PreregisterOptions::default().nics(nics),
            )
        };
        let registered = with(nics).or_else(|error| {
            let is_working = |&nic: &Nic| nics.len() > 1 && !has_failed(domain, nic);
            let working: Vec<_> = nics.iter().copied().filter(is_working).collect();
            match (1..nics.len()).contains(&working.len()) {
                true => with(&working),
                false => Err(error),
            }
        });
        match registered {
            Ok(region) => self.region = Some(region),
            Err(error) if cannot_be_registered(&error) => {
                log::info!("transfers will be copied: {error}")
            }
            Err(error) => return Err(error),
        }
        Ok(self)
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.access.contains(Access::LOCAL_WRITE)
    }

    /// Fails if it is registered, and its memory is known to have been unmapped or replaced.
    pub(crate) fn check_current(&self) -> Result<()> {
        self.region
            .iter()
            .try_for_each(Preregistered::check_quickly)
    }

    /// A NIC's keys for the byte at `addr`, and how many bytes they reach from there.
    pub(crate) fn keys_at(&self, nic: Nic, addr: usize) -> Option<(Keys, usize)> {
        let mut pieces = self.region.as_ref()?.pieces(nic);
        let (piece, keys) = pieces.find(|(piece, _)| piece.contains(&addr))?;
        Some((keys, piece.end - addr))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.region = None;
        if self.is_owned() {
            // The manual watch must hear that these pages are freed. This fails only in a child.
            let _ = self.domain.invalidate(self.bytes.as_ptr(), self.bytes.len);
        }
    }
}

fn allocate_pages(space: Space, len: usize) -> Result<(Box<dyn Any + Send + Sync>, Bytes)> {
    let capacity = survey(space)?.capacity;
    let shortage = |error: Error| {
        error.with_kind(ErrorKind::Limit).remedy(match space {
            Space::HugePages(_) => "reserve more in /sys/kernel/mm/hugepages",
            _ => "ask for less, or use another space",
        })
    };
    let page = match space {
        Space::HugePages(size) => size,
        Space::Device(_) => DEVICE_PAGE.max(page_size()),
        _ => page_size(),
    };
    // The kernel may grant more than there is, and then kill the process as it is pinned.
    let fits = |&len: &usize| {
        len as u64 <= capacity || matches!(space, Space::HugePages(_) | Space::Device(_))
    };
    let Some(len) = len.max(1).checked_next_multiple_of(page).filter(fits) else {
        let cause = format!("it has {capacity} bytes in all");
        return Err(shortage(Error::new(ErrorKind::Limit, libc::ENOMEM, cause)));
    };
    if let Space::Device(device) = space {
        let allocation = Driver::open(device.kind)?.allocate(device.index, len)?;
        let bytes = Bytes::of_device(allocation.ptr());
        return Ok((Box::new(allocation), bytes));
    }
    let mut options = MmapOptions::new();
    if let Space::HugePages(size) = space {
        options.huge(Some(size.ilog2() as u8));
    }
    let map = options.len(len).map_anon().map(MmapRaw::from);
    let map =
        map.map_err(|error| shortage(Error::system(error, format!("mapping {len} bytes"))))?;
    if let Space::Numa(node) = space {
        numa::bind(&map, node).map_err(|errno| {
            Error::system(errno, "binding memory to the node")
                .remedy("the cpuset must allow the node, and a container needs CAP_SYS_NICE")
        })?;
    }
    let bytes = Bytes::host(map.as_ptr().expose_provenance(), len);
    Ok((Box::new(map), bytes))
}
