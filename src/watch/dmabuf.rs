//! dma-bufs, which cannot change. They are known by which buffer they are, not by descriptor.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use crate::cache::RegionId;
use crate::sys::sync::lock;
use crate::{Error, Result};

/// Device and inode.
type Identity = (libc::dev_t, libc::ino_t);
/// A buffer, the logarithm of a region's length, the offset at which it starts, and the region.
type Key = (Identity, u32, usize, RegionId);

pub(crate) struct DmaBuf {
    identity: Identity,
    /// Our own descriptor, which keeps the inode's number from being reused.
    fd: OwnedFd,
    len: usize,
}

impl DmaBuf {
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn key(&self, id: RegionId, range: &Range<usize>) -> Key {
        (self.identity, range.len().ilog2(), range.start, id)
    }
}

fn levels_from(identity: Identity, level: u32) -> RangeInclusive<Key> {
    (identity, level, 0, 0)..=(identity, u32::MAX, 0, 0)
}

/// The regions of dma-bufs.
#[derive(Default)]
pub(crate) struct DmaBufRegions(Mutex<BTreeMap<Key, Arc<DmaBuf>>>);

impl DmaBufRegions {
    /// The buffer that a descriptor is open on.
    pub(crate) fn buffer(&self, fd: BorrowedFd<'_>) -> Result<Arc<DmaBuf>> {
        let unusable = |error: std::io::Error| {
            Error::system(error, "cannot use the dma-buf").remedy("pass an open descriptor")
        };
        let file = nix::sys::stat::fstat(fd).map_err(|errno| unusable(errno.into()))?;
        let identity = (file.st_dev, file.st_ino);
        if let Some((_, known)) = lock(&self.0).range(levels_from(identity, 0)).next() {
            return Ok(Arc::clone(known));
        }
        Error::unless_headroom()?;
        let fd = fd.try_clone_to_owned().map_err(unusable)?;
        Ok(Arc::new(DmaBuf {
            identity,
            fd,
            len: file.st_size as usize,
        }))
    }

    pub(super) fn insert(&self, id: RegionId, range: &Range<usize>, buffer: &Arc<DmaBuf>) {
        lock(&self.0).insert(buffer.key(id, range), Arc::clone(buffer));
    }

    pub(super) fn remove(&self, id: RegionId, range: &Range<usize>, buffer: &DmaBuf) {
        lock(&self.0).remove(&buffer.key(id, range));
    }

    /// The first region that `serves`, among those that start near enough to hold `bytes`.
    pub(crate) fn find(
        &self,
        buffer: &DmaBuf,
        bytes: &Range<usize>,
        serves: impl Fn(RegionId) -> bool,
    ) -> Option<RegionId> {
        let (regions, identity, mut least) = (lock(&self.0), buffer.identity, bytes.len().ilog2());
        loop {
            let (&(_, level, ..), _) = regions.range(levels_from(identity, least)).next()?;
            let earliest = bytes.start.saturating_sub(2 << level);
            let near = regions.range(
                (identity, level, earliest, 0)..=(identity, level, bytes.start, RegionId::MAX),
            );
            if let Some(id) = near.rev().map(|(&(.., id), _)| id).find(|&id| serves(id)) {
                return Some(id);
            }
            least = level + 1;
        }
    }

    pub(crate) fn each(&self, buffer: &DmaBuf, mut visit: impl FnMut(RegionId)) {
        lock(&self.0)
            .range(levels_from(buffer.identity, 0))
            .for_each(|(&(.., id), _)| visit(id));
    }
}
