//! What `/proc/self/pagemap` tells an unprivileged process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::{
    PAGE_IS_WPALLOWED, PM_SCAN_CHECK_WPASYNC, PROCFS_IOCTL_MAGIC, pm_scan_arg,
};

use super::page::page_size;

nix::ioctl_readwrite!(pagemap_scan, PROCFS_IOCTL_MAGIC, 16, pm_scan_arg);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Page {
    /// Also a private copy of a file's page.
    Anonymous,
    /// A file's, or shared memory.
    File,
    Unknown,
}

pub(crate) struct Pagemap(File);

impl Pagemap {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/thread-self/pagemap").map(Self)
    }

    pub(crate) fn page_at(&self, addr: usize) -> Page {
        const PRESENT: u64 = 1 << 63;
        const FILE_OR_SHARED: u64 = 1 << 61;
        const EXCLUSIVE: u64 = 1 << 56;
        let mut entry = [0; size_of::<u64>()];
        let offset = (addr / page_size() * entry.len()) as u64;
        let _ = self.0.read_exact_at(&mut entry, offset);
        let is = |flag: u64| u64::from_ne_bytes(entry) & flag != 0;
        match (is(PRESENT), is(FILE_OR_SHARED)) {
            (true, false) => Page::Anonymous,
            // The huge zero page passes for a file's too, but is never exclusive.
            (_, true) if is(EXCLUSIVE) => Page::File,
            _ => Page::Unknown,
        }
    }

    /// Whether every mapping among these pages has a userfaultfd with `WP_ASYNC`. Linux 6.7.
    pub(crate) fn is_all_watched(&self, pages: &Range<usize>) -> bool {
        let mut scan = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: PM_SCAN_CHECK_WPASYNC.into(),
            start: pages.start as u64,
            end: pages.end as u64,
            walk_end: 0,
            vec: 0,
            vec_len: 0,
            max_pages: 0,
            // Only mappings that fail the check would match, so no page table is read.
            category_inverted: PAGE_IS_WPALLOWED.into(),
            category_mask: PAGE_IS_WPALLOWED.into(),
            category_anyof_mask: 0,
            return_mask: 0,
        };
        // SAFETY: the kernel reads and writes only the struct, since it names no vector.
        unsafe { pagemap_scan(self.0.as_raw_fd(), &mut scan) }.is_ok()
    }
}
