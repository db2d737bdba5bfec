//! One end's memory: a half to send from and a half to receive into.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use pinfold::hmem::{self, Allocation, Device, DevicePtr, Driver, Kind};
use pinfold::{Error, Result};

use super::pattern;
use crate::kit::page_size;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Half {
    Outgoing,
    Incoming,
}

/// Where buffers are made.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub device: Device,
    /// The NICs cannot reach the device, so they are given a host buffer beside it.
    pub staged: bool,
}

struct Mapping {
    start: NonNull<u8>,
    len: NonZeroUsize,
}

impl Mapping {
    /// Maps at `wanted` if that is free. Another thread may have taken it.
    fn new(wanted: usize, len: NonZeroUsize) -> Result<Self> {
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE;
        // SAFETY: without MAP_FIXED, nothing is replaced.
        let map = |at, flags| unsafe { mmap_anonymous(at, len, rights, flags) };
        let there = NonZeroUsize::new(wanted)
            .and_then(|at| map(Some(at), flags | MapFlags::MAP_FIXED_NOREPLACE).ok());
        let start = there.map_or_else(|| map(None, flags), Ok);
        let start =
            start.map_err(|error| Error::system(error, format!("cannot map {len} bytes")))?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// No transfer may be running.
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and is not borrowed while the NIC has it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len.get()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { munmap(self.start.cast(), self.len.get()) };
    }
}

pub(super) struct Buffer {
    /// What the NIC sees, unless it reaches the device.
    host: Mapping,
    device: Option<Allocation>,
    placement: Placement,
    /// The length of a message.
    pub size: usize,
}

impl Buffer {
    pub(super) fn new(placement: Placement, size: usize) -> Result<Self> {
        Self::near(0, placement, size)
    }

    fn near(wanted: usize, placement: Placement, size: usize) -> Result<Self> {
        // The halves share no page, since their rights differ.
        let len =
            NonZeroUsize::new(2 * size.next_multiple_of(page_size())).unwrap_or(NonZeroUsize::MIN);
        let host = Mapping::new(wanted, len)?;
        let device = match placement.device {
            Device {
                kind: Kind::System, ..
            } => None,
            Device { kind, index } => Some(Driver::open(kind)?.allocate(index, len.get())?),
        };
        Ok(Self {
            host,
            device,
            placement,
            size,
        })
    }

    /// Frees the memory and makes it anew, most likely at the same address.
    pub(super) fn replace(self) -> Result<Self> {
        let (wanted, placement, size) = (self.host.start.addr().get(), self.placement, self.size);
        drop(self);
        Self::near(wanted, placement, size)
    }

    /// The address and length of what the NIC is given.
    pub(super) fn whole(&self) -> (*const u8, usize) {
        let start = match &self.device {
            Some(device) if !self.placement.staged => {
                std::ptr::without_provenance(device.ptr().addr())
            }
            _ => self.host.start.as_ptr().cast_const(),
        };
        (start, self.host.len.get())
    }

    fn range(&self, half: Half) -> std::ops::Range<usize> {
        let start = half as usize * self.host.len.get() / 2;
        start..start + self.size
    }

    pub(super) fn addr(&self, half: Half) -> *const u8 {
        self.whole().0.wrapping_add(self.range(half).start)
    }

    fn sides(&mut self, half: Half) -> Result<(&mut [u8], Option<DevicePtr<'_>>)> {
        let range = self.range(half);
        let device = self
            .device
            .as_ref()
            .map(|device| device.ptr().slice(range.clone()));
        Ok((&mut self.host.bytes()[range], device.transpose()?))
    }

    /// Writes the next message to send.
    pub(super) fn fill(&mut self, message: u64) -> Result<()> {
        let (host, device) = self.sides(Half::Outgoing)?;
        pattern::fill(host, message);
        if let Some(device) = device {
            hmem::copy(device, &*host)?;
            // So that only bytes that came by way of the device can pass.
            host.fill(0);
        }
        Ok(())
    }

    /// Compares the message last received.
    pub(super) fn verify(&mut self, message: u64) -> Result<()> {
        let (host, device) = self.sides(Half::Incoming)?;
        if let Some(device) = device {
            hmem::copy(&mut *host, device)?;
        }
        pattern::verify(host, message)
    }

    /// Where the buffer is staged, copies a half that is about to be sent or has just arrived.
    pub(super) fn stage(&mut self, half: Half) -> Result<()> {
        match (self.placement.staged, half, self.sides(half)?) {
            (true, Half::Outgoing, (host, Some(device))) => hmem::copy(host, device),
            (true, Half::Incoming, (host, Some(device))) => hmem::copy(device, &*host),
            _ => Ok(()),
        }
    }
}
