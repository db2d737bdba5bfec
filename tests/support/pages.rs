//! Private anonymous memory whose pages can be replaced.

use std::ops::Range;

pub fn page() -> usize {
    // SAFETY: `sysconf` takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub struct Pages(memmap2::MmapRaw);

impl Pages {
    pub fn new(count: usize) -> Self {
        // The guard pages keep the kernel from joining it to another test's mapping.
        let map = memmap2::MmapOptions::new()
            .len((count + 2) * page())
            .no_reserve_swap()
            .map_anon();
        let pages = Self(map.unwrap().into());
        for guard in [pages.at(0) - page(), pages.at(count)] {
            // SAFETY: the page is in this mapping, and nothing refers to it.
            let protected = unsafe { libc::mprotect(guard as _, page(), libc::PROT_NONE) };
            assert_eq!(protected, 0);
        }
        pages
    }

    pub fn at(&self, index: usize) -> usize {
        self.0.as_ptr() as usize + (index + 1) * page()
    }

    pub fn span(&self, pages: Range<usize>) -> Range<usize> {
        self.at(pages.start)..self.at(pages.end)
    }

    pub fn all(&self) -> Range<usize> {
        self.span(0..self.0.len() / page() - 2)
    }

    pub fn fill(&self, pages: Range<usize>, byte: u8) {
        let span = self.span(pages);
        assert!(span.end <= self.all().end);
        // SAFETY: the bytes are in this mapping, and no reference to them exists.
        unsafe { (span.start as *mut u8).write_bytes(byte, span.len()) }
    }

    /// Maps new pages over these.
    pub fn replace(&self, pages: Range<usize>, protection: i32) {
        let span = self.span(pages);
        assert!(span.end <= self.all().end);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the pages are in this mapping, and no reference to them exists.
        let mapped = unsafe { libc::mmap(span.start as _, span.len(), protection, flags, -1, 0) };
        assert_eq!(mapped as usize, span.start);
    }

    /// Maps new pages over these, and fills them.
    pub fn renew(&self, pages: Range<usize>, byte: u8) {
        self.replace(pages.clone(), libc::PROT_READ | libc::PROT_WRITE);
        self.fill(pages, byte);
    }
}
