//! Finding the mapping behind an address, and whether userfaultfd hears of all its changes.
//!
//! It does for private anonymous memory. Shared memory and files can lose pages with no event. The
//! exception is a program's own data, whose file nobody can truncate without crashing the program.

use std::io;
use std::ops::Range;

use nix::errno::Errno;

use crate::sys::maps::{Mapping, Maps};
use crate::sys::pagemap::{Page, Pagemap};
use crate::sys::{bounds, heap};

/// glibc grows its main heap by a little more than it needs.
const HEAP_STEP: usize = 256 << 10;
/// How many mappings may lie between a program's code and its data, and one more.
const MOST_SEGMENTS: usize = 6;

/// A whole mapping that can be watched. Watching a part would split it, and `mremap` would fail.
pub(super) struct Candidate {
    pub(super) range: Range<usize>,
    pub(super) is_program_data: bool,
}

impl Candidate {
    fn anonymous(range: Range<usize>) -> Self {
        Self {
            range,
            is_program_data: false,
        }
    }
}

/// A file's mapping that cannot be watched, remembered because finding that out is slow.
#[derive(Clone, Default)]
struct Refusal {
    range: Range<usize>,
    /// It is also known not to be a program's data.
    is_final: bool,
}

/// The last refusals.
pub(super) struct Refusals {
    /// Enough for a segment of each rank on a large node.
    ring: [Refusal; 256],
    next: usize,
}

impl Default for Refusals {
    fn default() -> Self {
        Self {
            ring: std::array::from_fn(|_| Refusal::default()),
            next: 0,
        }
    }
}

impl Refusals {
    pub(super) fn add(&mut self, range: &Range<usize>, is_final: bool) {
        self.ring[self.next] = Refusal {
            range: range.clone(),
            is_final,
        };
        self.next = (self.next + 1) % self.ring.len();
    }

    fn at(&mut self, addr: usize) -> impl Iterator<Item = &mut Refusal> {
        self.ring
            .iter_mut()
            .filter(move |refusal| refusal.range.contains(&addr))
    }
}

pub(super) struct Survey {
    maps: Maps,
    /// A process that has changed its user cannot open it.
    pagemap: Option<Pagemap>,
    /// Linux 6.11: one system call describes a mapping.
    can_query: bool,
    /// Linux 6.7: a file's mapping can be watched.
    can_watch_files: bool,
}

impl Survey {
    pub(super) fn new(can_watch_files: bool) -> io::Result<Self> {
        let maps = Maps::open()?;
        Ok(Self {
            can_query: maps.query(0).is_ok(),
            maps,
            pagemap: Pagemap::open().ok(),
            can_watch_files,
        })
    }

    /// Whether [`Self::candidate`] alone rules files out. If not, the descriptors must refuse them.
    pub(super) fn is_exact(&self) -> bool {
        self.can_query
    }

    pub(super) fn pagemap(&self) -> Option<&Pagemap> {
        self.pagemap.as_ref()
    }

    /// The mapping that holds the first of these pages, if it can be watched.
    pub(super) fn candidate(
        &self,
        pages: &Range<usize>,
        refusals: &mut Refusals,
    ) -> Option<Candidate> {
        if !self.can_query {
            return self.candidate_by_probing(pages, refusals);
        }
        let mapping = self.maps.query(pages.start).ok()??;
        if mapping.is_private_anonymous() {
            return Some(Candidate::anonymous(mapping.range));
        }
        if !is_private_data(&mapping) {
            return None;
        }
        // A program's data follows its code and its read-only data, and may run on into its zeroed part.
        let (mut start, mut is_likely) = (mapping.range.start, pages.end > mapping.range.end);
        for _ in 0..MOST_SEGMENTS {
            match self.maps.query(start.wrapping_sub(1)).ok()? {
                Some(below) if below.file != mapping.file || below.writable && !is_likely => {
                    return None;
                }
                Some(below) if below.executable => {
                    return Some(Candidate {
                        range: mapping.range,
                        is_program_data: true,
                    });
                }
                Some(below) => (start, is_likely) = (below.range.start, true),
                // Segments may have gaps between them, and only the text shows what lies below one.
                None => {
                    let is_refused = refusals
                        .at(pages.start)
                        .any(|refusal| refusal.range == mapping.range);
                    return (is_likely && !is_refused)
                        .then(|| self.program_data(&mapping.range, refusals))?;
                }
            }
        }
        None
    }

    fn candidate_by_probing(
        &self,
        pages: &Range<usize>,
        refusals: &mut Refusals,
    ) -> Option<Candidate> {
        let page = self
            .pagemap()
            .map_or(Page::Unknown, |pagemap| pagemap.page_at(pages.start));
        if page == Page::File {
            return None;
        }
        let may_be_data = |range: &Range<usize>| self.can_watch_files && pages.end > range.end;
        for refusal in refusals.at(pages.start) {
            if !bounds::is_file_mapping(&refusal.range) {
                *refusal = Refusal::default();
            } else if refusal.is_final || !may_be_data(&refusal.range) {
                return None;
            }
        }
        let range = match bounds::of_mapping(&likely_mapping(pages)) {
            // Huge pages.
            Err(Errno::EINVAL) => return None,
            Err(_) => {
                self.maps
                    .at(pages.start)
                    .ok()?
                    .filter(Mapping::is_private_anonymous)?
                    .range
            }
            Ok(range) => range?,
        };
        if (page == Page::Anonymous && !may_be_data(&range)) || !bounds::is_file_mapping(&range) {
            return Some(Candidate::anonymous(range));
        }
        if may_be_data(&range) {
            return self.program_data(&range, refusals);
        }
        refusals.add(&range, false);
        None
    }

    /// A private mapping is a program's data if the last code below it comes from the same file.
    fn program_data(&self, range: &Range<usize>, refusals: &mut Refusals) -> Option<Candidate> {
        if !self.can_watch_files {
            return None;
        }
        let mut code = None;
        let mapping = Maps::read_up_to(range.start, |below| {
            if below.executable {
                code = below.file;
            }
        });
        let data = mapping
            .ok()?
            .filter(|mapping| is_private_data(mapping) && mapping.file == code);
        if data.is_none() {
            refusals.add(range, true);
        }
        data.map(|data| Candidate {
            range: data.range,
            is_program_data: true,
        })
    }

    /// Whether a page may be readable, private and anonymous.
    pub(super) fn may_be_plain(&self, page: usize) -> bool {
        if !self.can_query {
            return bounds::is_mapped(page);
        }
        matches!(self.maps.query(page), Ok(Some(mapping)) if mapping.readable && mapping.is_private_anonymous())
    }

    /// The reserved part of a thread's heap, if `mapping` is its used part. Watched together, they
    /// stay two mappings as the heap grows.
    pub(super) fn reservation_after(&self, mapping: &Range<usize>) -> Option<Range<usize>> {
        heap::reservation_after(mapping).filter(|rest| match self.maps.query(rest.start) {
            Ok(next) => next.is_some_and(|next| next.range == *rest && next.is_private_anonymous()),
            Err(_) => bounds::of_mapping(rest) == Ok(Some(rest.clone())),
        })
    }
}

/// These pages, or with them the rest of the main heap if they lie near its end.
fn likely_mapping(pages: &Range<usize>) -> Range<usize> {
    let end = heap::program_break();
    let is_near = end
        .checked_sub(pages.end)
        .is_some_and(|rest| rest <= HEAP_STEP);
    pages.start..if is_near { end } else { pages.end }
}

fn is_private_data(mapping: &Mapping) -> bool {
    mapping.file.is_some() && mapping.writable && !mapping.shared
}
