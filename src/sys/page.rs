//! The size of a page, which differs between machines.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) fn page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        // SAFETY: `sysconf` takes no pointers.
        SIZE.store(
            unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize,
            Relaxed,
        );
    }
    SIZE.load(Relaxed)
}

/// Rounds a range out to whole pages. Its end must lie below the last page.
pub(crate) fn whole_pages(range: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    range.start & !mask..(range.end + mask) & !mask
}
