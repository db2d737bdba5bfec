//! A mapping's bounds before Linux 6.11, in a time that does not grow with the number of mappings.
//!
//! There, `/proc/self/maps` can only be read from its start. But `mremap` refuses a range that
//! crosses a mapping's end with `EFAULT`, ahead of refusing a growth that cannot be had. So asking
//! to grow in place over the main stack tells whether a range lies in one mapping, and changes nothing.

use std::ffi::CStr;
use std::ops::Range;

use nix::errno::Errno;

use super::page::page_size;
use super::text::format_into;

/// The start of a page of the main stack.
fn ceiling() -> usize {
    // SAFETY: it takes no pointers.
    (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize) & !(page_size() - 1)
}

/// Fails for huge pages and sealed mappings, and with `ERANGE` at or above the main stack's top.
fn lies_in_one_mapping(pages: &Range<usize>) -> nix::Result<bool> {
    let ceiling = ceiling();
    if pages.is_empty() || pages.end > ceiling {
        return Err(Errno::ERANGE);
    }
    let beyond = ceiling + page_size() - pages.start;
    // SAFETY: the new length is greater, and covers a page that is mapped already; with no flags
    // the mapping cannot move. So the call fails. Going by number keeps it from libraries' hooks.
    let status =
        unsafe { libc::syscall(libc::SYS_mremap, pages.start, pages.len(), beyond, 0usize) };
    match Errno::result(status).err().unwrap_or(Errno::ERANGE) {
        Errno::ENOMEM | Errno::EAGAIN => Ok(true),
        Errno::EFAULT => Ok(false),
        errno => Err(errno),
    }
}

/// The most pages, up to `limit`, for which `holds` is true. It is for none.
fn gallop(limit: usize, holds: impl Fn(usize) -> nix::Result<bool>) -> nix::Result<usize> {
    let (mut good, mut bad) = (0, limit + 1);
    while bad - good > 1 {
        let guess = (good * 8 + 1).min(good.midpoint(bad));
        *(if holds(guess)? { &mut good } else { &mut bad }) = guess;
    }
    Ok(good)
}

/// The mapping that holds the first of these pages. It is quickest if it holds just them.
///
/// Fails with `ERANGE` for the main stack and what lies above it.
pub(crate) fn of_mapping(pages: &Range<usize>) -> nix::Result<Option<Range<usize>>> {
    let (page, start) = (page_size(), pages.start);
    let known = match lies_in_one_mapping(pages)? {
        true => pages.end,
        false if lies_in_one_mapping(&(start..start + page))? => start + page,
        false => return Ok(None),
    };
    let above = |count| lies_in_one_mapping(&(start..known + count * page));
    let end = known + gallop((ceiling() - known) / page, above)? * page;
    if end == ceiling() {
        return Err(Errno::ERANGE);
    }
    let below = |count| lies_in_one_mapping(&(start - count * page..known));
    Ok(Some(start - gallop(start / page, below)? * page..end))
}

pub(crate) fn is_mapped(page: usize) -> bool {
    lies_in_one_mapping(&(page..page.saturating_add(page_size()))) == Ok(true)
}

/// Whether one mapping ends at `addr`, and another begins.
pub(crate) fn is_seam(addr: usize) -> bool {
    let (below, above) = (addr.saturating_sub(page_size()), addr + page_size());
    [below..addr, addr..above, below..above].map(|pages| lies_in_one_mapping(&pages))
        == [Ok(true), Ok(true), Ok(false)]
}

/// Whether a mapping has exactly these bounds, and a file or shared memory behind it.
pub(crate) fn is_file_mapping(range: &Range<usize>) -> bool {
    let mut buffer = [0; 64];
    let path = format_into(
        &mut buffer,
        format_args!("/proc/self/map_files/{:x}-{:x}\0", range.start, range.end),
    );
    // The name itself lasts for as long as any mapping has these bounds.
    // SAFETY: the path is a C string, and one byte is written.
    CStr::from_bytes_with_nul(path)
        .is_ok_and(|path| unsafe { libc::readlink(path.as_ptr(), &mut 0, 1) } > 0)
}

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;

    use super::*;

    #[test]
    fn anonymous_memory_is_not_taken_for_the_file_that_it_replaced() {
        let (page, fenced) = (page_size(), MmapMut::map_anon(3 * page_size()).unwrap());
        let middle = fenced.as_ptr().addr() + page;
        for (kind, is_file) in [(libc::MAP_SHARED, true), (libc::MAP_PRIVATE, false)] {
            let flags = kind | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            // SAFETY: the page is the map's, and is not used.
            unsafe { libc::mmap(middle as _, page, libc::PROT_READ, flags, -1, 0) };
            assert_eq!(is_file_mapping(&(middle..middle + page)), is_file);
        }
    }

    #[test]
    fn bounds_are_found_from_any_range_within() {
        let (page, mut random) = (page_size(), fastrand::Rng::with_seed(3));
        let map = MmapMut::map_anon(3000 * page).unwrap();
        let at = |index: usize| map.as_ptr().addr() + index * page;
        for fence in [0, 2, 80, 2999] {
            // SAFETY: the page is the map's, and is not used.
            unsafe { libc::mprotect(at(fence) as _, page, libc::PROT_NONE) };
        }
        for piece in [1..2, 3..80, 81..2999] {
            for _ in 0..20 {
                let start = random.usize(piece.clone());
                let pages = at(start)..at(random.usize(start + 1..3000));
                assert_eq!(of_mapping(&pages), Ok(Some(at(piece.start)..at(piece.end))));
            }
        }
        assert_eq!(of_mapping(&(page..2 * page)), Ok(None));
        assert_eq!(
            of_mapping(&(ceiling() - page..ceiling())),
            Err(Errno::ERANGE)
        );
        assert!(is_seam(at(80)) && is_seam(at(81)) && !is_seam(at(82)) && !is_seam(2 * page));
        assert!(!is_file_mapping(&(at(3)..at(80))));
    }
}
