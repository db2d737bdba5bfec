//! A range of host or device memory, with no owner and no lifetime.

use std::ops::{Bound, Range, RangeBounds};
use std::ptr;

use super::name::Space;
use crate::hmem::{self, DevicePtr, Flags, HostPtr, Kind, Place};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes {
    pub addr: usize,
    pub len: usize,
    /// The device memory that holds these bytes, unless they are the host's.
    within: Option<DevicePtr<'static>>,
}

impl Bytes {
    pub(crate) fn host(addr: usize, len: usize) -> Self {
        Self {
            addr,
            len,
            within: None,
        }
    }

    pub(crate) fn of_slice(slice: *const [u8]) -> Self {
        Self::host(slice.expose_provenance(), slice.len())
    }

    pub(crate) fn of_device(pointer: DevicePtr<'_>) -> Self {
        // SAFETY: only the lifetime changes, and what reaches the memory is unsafe itself.
        let pointer = unsafe { std::mem::transmute::<DevicePtr<'_>, DevicePtr<'static>>(pointer) };
        Self {
            within: pointer.as_host().is_none().then_some(pointer),
            ..Self::host(pointer.addr(), pointer.len())
        }
    }

    /// Finds out whose memory a range is. One that runs past a known allocation is refused.
    pub(crate) fn locate(addr: usize, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::host(addr, 0));
        }
        if addr == 0 || isize::try_from(len).is_err() || addr.checked_add(len).is_none() {
            return Err(
                Error::invalid(format!("{len} bytes at {addr:#x} are not memory"))
                    .remedy("check the address and the length"),
            );
        }
        let info = hmem::classify_for_transfer(addr)?;
        let is_plain = match info.kind {
            Kind::System => info.allocation.is_none() || info.flags.contains(Flags::PEER),
            _ => info.flags.contains(Flags::HOST_PINNED),
        };
        match is_plain {
            true => Ok(Self::host(addr, len)),
            // SAFETY: as in `of_device`.
            false => unsafe { DevicePtr::from_raw(addr, len) }.map(Self::of_device),
        }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.addr..self.addr + self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }

    pub(crate) fn is_host(&self) -> bool {
        self.within.is_none()
    }

    pub(crate) fn space(&self) -> Space {
        self.within
            .map_or(Space::Host, |within| within.device().into())
    }

    /// Checks the process's mappings, which is slow.
    pub(crate) fn check_mapped(&self, writes: bool) -> Result<()> {
        match self.within {
            Some(_) => Ok(()),
            None => crate::store::fault_in(self.range(), writes).map_or(Ok(()), Err),
        }
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> Result<Self> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let cause = format!("{len} bytes at offset {offset} are out of bounds");
            return Err(Error::new(ErrorKind::InvalidInput, libc::ERANGE, cause)
                .remedy(format!("stay within the {} bytes that there are", self.len)));
        }
        Ok(Self {
            addr: self.addr + offset,
            len,
            ..*self
        })
    }

    pub(crate) fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let edge = |bound: Bound<&usize>, included, open| match bound {
            Bound::Included(at) => at.saturating_add(included),
            Bound::Excluded(at) => at.saturating_add(1 - included),
            Bound::Unbounded => open,
        };
        let (start, end) = (
            edge(range.start_bound(), 0, 0),
            edge(range.end_bound(), 1, self.len),
        );
        let reversed = || Error::invalid(format!("the range {start}..{end} ends before it starts"));
        self.part(start, end.checked_sub(start).ok_or_else(reversed)?)
    }

    /// # Safety
    /// The bytes are valid for what is done with the result.
    unsafe fn place(&self) -> Result<Place<'static>> {
        Ok(match self.within {
            Some(within) => {
                let start = self.addr - within.addr();
                Place::Device(within.slice(start..start + self.len)?)
            }
            // SAFETY: the caller's promise.
            None => Place::Host(unsafe { HostPtr::from_raw(self.as_ptr(), self.len) }),
        })
    }

    /// # Safety
    /// These bytes may be written, and those of `from` read.
    pub(crate) unsafe fn copy_from(&self, from: Self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { hmem::copy(self.place()?, from.place()?) }
    }

    /// # Safety
    /// These bytes may be written.
    pub(crate) unsafe fn fill(&self, byte: u8) -> Result<()> {
        // SAFETY: the caller's promise.
        hmem::fill(unsafe { self.place() }?, byte)
    }
}
