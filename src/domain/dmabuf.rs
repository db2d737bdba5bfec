//! dma-bufs, cached by which buffer they are and not by descriptor.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use super::inner::Locked;
use super::plan::{Ask, Purpose};
use super::record::{Backing, Record};
use super::{Domain, Lease, Nic};
use crate::cache::{RegionId, Wanted};
use crate::sys::sync::lock;
use crate::{Access, Error, Result};

/// Device and inode.
type Identity = (libc::dev_t, libc::ino_t);
/// A buffer, the offset at which a region starts, and the region.
type Position = (Identity, usize, RegionId);

pub(super) struct Buffer {
    identity: Identity,
    /// Our own descriptor, which keeps the inode's number from being reused.
    pub(super) fd: OwnedFd,
    pub(super) len: usize,
}

#[derive(Default)]
pub(super) struct DmaBufs(Mutex<BTreeMap<Position, Arc<Buffer>>>);

fn starting_by(identity: Identity, offset: usize) -> RangeInclusive<Position> {
    (identity, 0, 0)..=(identity, offset, RegionId::MAX)
}

impl DmaBufs {
    fn buffer(&self, fd: BorrowedFd<'_>) -> Result<Arc<Buffer>> {
        let unusable = |error: std::io::Error| {
            Error::system(error, "cannot use the dma-buf").remedy("pass an open descriptor")
        };
        let file = nix::sys::stat::fstat(fd).map_err(|errno| unusable(errno.into()))?;
        let identity = (file.st_dev, file.st_ino);
        if let Some((_, known)) = lock(&self.0)
            .range(starting_by(identity, usize::MAX))
            .next()
        {
            return Ok(Arc::clone(known));
        }
        let fd = fd.try_clone_to_owned().map_err(unusable)?;
        Ok(Arc::new(Buffer {
            identity,
            fd,
            len: file.st_size as usize,
        }))
    }

    pub(super) fn remember(&self, id: RegionId, range: &Range<usize>, buffer: Arc<Buffer>) {
        lock(&self.0).insert((buffer.identity, range.start, id), buffer);
    }

    pub(super) fn forget(&self, id: RegionId, range: &Range<usize>, record: &Record) {
        if let Some(Backing::DmaBuf(buffer)) = record.backing() {
            lock(&self.0).remove(&(buffer.identity, range.start, id));
        }
    }

    pub(super) fn find(
        &self,
        cache: &Locked<'_>,
        buffer: &Buffer,
        wanted: Wanted,
        score: impl Fn(RegionId, &Record) -> Option<u32>,
    ) -> Option<RegionId> {
        let regions = lock(&self.0);
        let mut nearest_first = regions
            .range(starting_by(buffer.identity, wanted.addr))
            .rev()
            .map(|(&(_, _, id), _)| id);
        nearest_first.find(|&id| {
            cache.range(id).end >= wanted.addr + wanted.len
                && wanted.rights & !cache.rights(id) == 0
                && cache
                    .payload(id)
                    .is_some_and(|record| score(id, record).is_some())
        })
    }
}

impl Domain {
    /// Leases keys for bytes of a dma-buf. They address it by offset.
    ///
    /// The cache knows the buffer under any descriptor, and keeps it alive until it is evicted or
    /// passed to [`invalidate_dmabuf`](Self::invalidate_dmabuf).
    ///
    /// # Safety
    /// As for [`acquire_raw`](Self::acquire_raw), wherever the buffer is mapped.
    pub unsafe fn acquire_dmabuf(
        &self,
        nic: Nic,
        fd: BorrowedFd<'_>,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        self.inner.check_usable()?;
        let buffer = self.inner.dmabufs.buffer(fd)?;
        if offset.checked_add(len).is_none_or(|end| end > buffer.len) {
            let cause = format!(
                "{len} bytes at offset {offset} run past a dma-buf of {} bytes",
                buffer.len
            );
            return Err(
                Error::invalid(cause).remedy("check the offset, the length and the descriptor")
            );
        }
        let wanted = Wanted {
            nic: nic.index(),
            addr: offset,
            len,
            rights: access.bits(),
        };
        let mut ask = Ask::new(wanted, Purpose::Cache);
        ask.buffer = Some(buffer);
        self.inner.miss(ask)
    }

    /// Drops a dma-buf from the cache, so that closing it frees it. Held leases keep working.
    pub fn invalidate_dmabuf(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.inner.check_usable()?;
        let dmabufs = &self.inner.dmabufs;
        let all = starting_by(dmabufs.buffer(fd)?.identity, usize::MAX);
        self.inner.change(|cache| {
            lock(&dmabufs.0)
                .range(all)
                .for_each(|(&(_, _, id), _)| cache.retire_changed(id))
        });
        Ok(())
    }
}
