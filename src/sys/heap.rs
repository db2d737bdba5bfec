//! Allocating with an error in place of an abort, and the shape of glibc's heaps.

use std::alloc::{Layout, alloc};
use std::hint::black_box;
use std::io;
use std::ops::Range;

use super::bounds;
use super::page::page_size;

/// A thread's heap in glibc is this long and so aligned. What it has yet to use is mapped with no
/// access.
pub(crate) const THREAD_HEAP: usize = 2 * 4 * 1024 * 1024 * size_of::<libc::c_long>();

/// More than any one call's small allocations come to.
const HEADROOM: usize = 32 << 10;

pub(crate) fn try_box<T>(value: T) -> io::Result<Box<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: the size is not zero, and a box may own what the global allocator gave for its layout.
    unsafe {
        let pointer = alloc(Layout::new::<T>()).cast::<T>();
        if pointer.is_null() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        pointer.write(value);
        Ok(Box::from_raw(pointer))
    }
}

/// For a rare call whose small allocations cannot fail one by one: sees that the heap has room.
pub(crate) fn check_headroom() -> io::Result<()> {
    let mut room = Vec::<u8>::new();
    room.try_reserve_exact(HEADROOM)?;
    black_box(room.as_mut_ptr());
    Ok(())
}

/// Where the main heap ends.
pub(crate) fn program_break() -> usize {
    // SAFETY: the kernel refuses a break of zero, and gives the present one. A library's hook on
    // `sbrk(0)` might set the break again, and race with `malloc`.
    (unsafe { libc::syscall(libc::SYS_brk, 0usize) } as usize).next_multiple_of(page_size())
}

/// The reserved part of a thread's heap, if `mapping` has the shape of its used part.
pub(crate) fn reservation_after(mapping: &Range<usize>) -> Option<Range<usize>> {
    let rest = mapping.end..mapping.end.next_multiple_of(THREAD_HEAP);
    (mapping.start.is_multiple_of(THREAD_HEAP) && !rest.is_empty()).then_some(rest)
}

/// This thread's own heap, taken out of the process's locked memory.
///
/// Under `mlockall`, the 64 MiB that glibc reserves for each thread count against `RLIMIT_MEMLOCK`.
pub(crate) struct UnlockedHeap(Option<Range<usize>>);

impl UnlockedHeap {
    /// Has the allocator set this thread up now.
    pub(crate) fn new() -> Self {
        let page =
            try_box(0u8).map(|byte| (&raw const *black_box(byte)).addr() & !(page_size() - 1));
        let used = page
            .ok()
            .and_then(|page| bounds::of_mapping(&(page..page + page_size())).ok()?);
        let reserved = used.and_then(|used| reservation_after(&used));
        Self(reserved.filter(|range| {
            let (start, len) = (range.start as *mut libc::c_void, range.len());
            // SAFETY: neither changes a byte. The advice is refused where the memory is locked.
            bounds::of_mapping(range) == Ok(Some(range.clone()))
                && unsafe {
                    libc::madvise(start, len, libc::MADV_COLD) != 0
                        && libc::munlock(start, len) == 0
                }
        }))
    }
}

impl Drop for UnlockedHeap {
    /// One of the application's threads will get the heap next.
    fn drop(&mut self) {
        if let Some(range) = &self.0 {
            // SAFETY: it changes no byte.
            unsafe { libc::mlock(range.start as _, range.len()) };
        }
    }
}
