//! The part of the watch that a process's domains share, since a mapping has one userfaultfd.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;
use nix::errno::Errno;
use nix::sys::eventfd::EventFd;

use super::backlog::Backlog;
use super::descriptors::{DescriptorSet, Descriptors, FOR_FILES};
use super::pages::{Layout, WatchedPages};
use super::reader::{Reader, Watching};
use super::survey::{Candidate, Refusals, Survey};
use crate::error::errno_of;
use crate::sys::gpu::hmm;
use crate::sys::maps::{Mapping, Maps};
use crate::sys::page::page_size;
use crate::sys::sync::lock;
use crate::sys::uffd::{Probe, Uffd};
use crate::sys::{bounds, cow, heap};
use crate::watch::check::Verdict;
use crate::watch::queue::ChangeKind;
use crate::watch::subscribers::Subscribers;
use crate::{Error, ErrorKind, Result};

/// How often the mappings are read, while other threads move them, to disarm them all.
const DISARMING_ATTEMPTS: usize = 8;
/// How often a mapping is armed again when another thread changes it meanwhile.
const ARMING_ATTEMPTS: usize = 3;

pub(super) struct Shared {
    descriptors: Descriptors,
    reader: Reader,
    survey: Survey,
    /// One system call can probe any number of mappings.
    can_scan: bool,
    /// Locked while a mapping is armed.
    arming: Mutex<Refusals>,
    /// NVIDIA's driver has come since the start, and every mapping has been disarmed for it.
    has_yielded: AtomicBool,
}

pub(super) fn unavailable(error: impl Into<io::Error>, cause: &str) -> Error {
    Error::new(ErrorKind::Unavailable, errno_of(&error.into()), cause)
}

fn is_under_valgrind() -> bool {
    std::env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("vgpreload_"))
}

impl Shared {
    pub(super) fn new() -> Result<Self> {
        if is_under_valgrind() {
            let cause = "valgrind runs one thread at a time, so an unmap could wait for ever";
            return Err(unavailable(Errno::EOPNOTSUPP, cause).remedy("use another watch"));
        }
        if hmm::is_on_or_may_come() {
            let cause = "NVIDIA's HMM is on, or will be once CUDA starts, and kernels would fault on memory that userfaultfd watches";
            let remedy = "load pinfold's module, or load nvidia_uvm with uvm_disable_hmm=1";
            return Err(unavailable(Errno::EOPNOTSUPP, cause).remedy(remedy));
        }
        let can_watch_files = Uffd::open(true).is_ok();
        let survey = Survey::new(can_watch_files).map_err(|error| {
            unavailable(error, "cannot read this process's mappings").remedy("mount /proc")
        })?;
        let descriptors =
            Descriptors::new(can_watch_files && survey.is_exact()).map_err(|errno| {
                unavailable(errno, "cannot open a userfaultfd").remedy(
                    "it needs Linux 5.19 or later (on arm64 6.10, and ppc64le has none), and a \
                     seccomp profile that allows userfaultfd",
                )
            })?;
        let can_scan = try_the_probes(&descriptors, &survey).map_err(|error| {
            unavailable(
                error,
                "this kernel's userfaultfd cannot watch anonymous memory",
            )
            .remedy("use a kernel with userfaultfd write-protect support, or load the module")
        })?;
        if cow::copies_pinned_pages() {
            let cause = "this kernel moves a pinned page after mprotect, and tells no userfaultfd";
            return Err(unavailable(Errno::EOPNOTSUPP, cause)
                .remedy("load the module, or use Linux 5.19 or later"));
        }
        Ok(Self {
            descriptors,
            reader: Reader::new(Subscribers::new().map_err(|_| Error::out_of_memory())?),
            survey,
            can_scan,
            arming: Mutex::default(),
            has_yielded: false.into(),
        })
    }

    /// The reader's thread.
    pub(super) fn read_events(&self, backlog: &mut Backlog) {
        self.reader.run(&self.descriptors, backlog);
    }

    /// Ends [`Self::read_events`], if the result is kept until then.
    pub(super) fn interrupt(&self) -> nix::Result<EventFd> {
        self.descriptors.interrupt()
    }

    /// Says whether nothing is watched any more. The list would not do: a mapping can grow, with no event.
    pub(super) fn disarm_all(&self) -> bool {
        let descriptors = &self.descriptors;
        let disarm = |mapping: &Mapping| {
            let range = &mapping.range;
            let is_data = || !self.reader.lock().ranges.overlapping(range).is_empty();
            // Watching it again tells ours from those of other userfaultfds.
            if (mapping.is_private_anonymous() || is_data())
                && descriptors.is_watched(range)
                && let Some(uffd) = descriptors
                    .watch(range, 0)
                    .ok()
                    .and_then(|number| descriptors.get(number))
            {
                let _ = uffd.unwatch(range);
            }
        };
        (0..DISARMING_ATTEMPTS).any(|_| {
            let rounds = self.reader.rounds();
            Maps::read_up_to(usize::MAX, disarm).is_ok()
                && self.is_quiet()
                && self.reader.rounds() == rounds
        })
    }

    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }

    /// Whether no event at all is on its way.
    pub(super) fn is_quiet(&self) -> bool {
        self.reader.is_quiet(DescriptorSet::MAX, &self.descriptors)
    }

    pub(super) fn layout(&self, pages: &Range<usize>) -> Option<Layout> {
        Layout::of(self.reader.lock().ranges.covering(pages)?)
    }

    /// The listed mapping that holds all of these bytes, and its descriptor.
    pub(super) fn mapping_around(&self, bytes: &Range<usize>) -> Option<(Range<usize>, u8)> {
        match self.reader.lock().ranges.covering(bytes)? {
            [only] => Some((only.range.clone(), only.descriptor?)),
            _ => None,
        }
    }

    /// Whether one probe shows that pages lie in one watched mapping, with no event on its way.
    pub(super) fn is_one_mapping(&self, descriptor: u8, pages: &Range<usize>) -> bool {
        (self.descriptors.get(descriptor)).is_some_and(|uffd| uffd.probe(pages) == Probe::Watched)
    }

    /// Whether pages lie in mappings that are still watched, with no event on its way. An event that
    /// has been read is not counted. It takes one system call for each descriptor or listed mapping.
    #[inline]
    pub(super) fn probe(&self, watched: &WatchedPages, pages: &Range<usize>) -> Verdict {
        if watched.descriptors.is_power_of_two()
            && watched.is_one_piece(pages)
            && let Some(uffd) = self.descriptors.get(watched.descriptors.ilog2() as u8)
        {
            match uffd.probe(pages) {
                Probe::Watched => return Verdict::Valid,
                Probe::EventInFlight => return Verdict::Unknown,
                // `mprotect` and the like split a mapping with no event.
                Probe::Unwatched => {}
            }
        }
        self.probe_many(watched, pages)
    }

    #[inline(never)]
    fn probe_many(&self, watched: &WatchedPages, pages: &Range<usize>) -> Verdict {
        // In this order: once no event is on its way, what was watched before has not been replaced.
        match self.is_watched(watched, pages) {
            true if self
                .descriptors
                .each(watched.descriptors)
                .all(Uffd::is_quiet) =>
            {
                Verdict::Valid
            }
            true => Verdict::Unknown,
            false => Verdict::Changed,
        }
    }

    fn is_watched(&self, watched: &WatchedPages, pages: &Range<usize>) -> bool {
        match self.survey.pagemap().filter(|_| self.can_scan) {
            Some(pagemap) => pagemap.is_all_watched(pages),
            None => {
                !watched.has_many_seams()
                    && watched
                        .pieces(pages)
                        .all(|piece| self.descriptors.is_watched(&piece))
            }
        }
    }

    /// Whether hits on these pages can be probed at a bounded cost.
    pub(super) fn can_probe(&self, watched: &WatchedPages, pages: &Range<usize>) -> bool {
        !watched.has_many_seams() || self.can_scan && watched.is_worth_scanning(pages)
    }

    /// Whether pages are watched, however their mappings have been split. Halving finds a seam in
    /// two probes for each doubling of the length.
    pub(super) fn is_watched_in_any_pieces(&self, pages: &Range<usize>) -> bool {
        if let Some(pagemap) = self.survey.pagemap().filter(|_| self.can_scan) {
            return pagemap.is_all_watched(pages);
        }
        let middle = pages.start + pages.len() / page_size() / 2 * page_size();
        self.descriptors.is_watched(pages)
            || middle > pages.start
                && self.is_watched_in_any_pieces(&(pages.start..middle))
                && self.is_watched_in_any_pieces(&(middle..pages.end))
    }

    /// Watches the whole mappings around these pages, if all of them can be.
    pub(super) fn arm(&self, pages: &Range<usize>) -> Option<()> {
        let mut refusals = lock(&self.arming);
        (!self.has_yielded.load(Relaxed)).then_some(())?;
        let mut rest = pages.clone();
        while !rest.is_empty() {
            if let Some(end) = self.end_of_watched(&rest) {
                rest.start = end;
                continue;
            }
            let (mut attempts, mut last) = (0..ARMING_ATTEMPTS, None);
            rest.start = loop {
                attempts.next()?;
                self.check_room(&rest)?;
                let mapping = self.survey.candidate(&rest, &mut refusals)?;
                let is_confirmed =
                    last.replace(mapping.range.clone()).as_ref() == Some(&mapping.range);
                if self.arm_mapping(&mapping, is_confirmed, &rest, &mut refusals)? {
                    break mapping.range.end;
                }
            };
        }
        // Last, since time between the survey and the arming lets another thread's mapping be cut.
        (!self.yields_to_hmm()).then_some(())
    }

    /// Whether NVIDIA's driver has been loaded meanwhile. If so, nothing stays armed.
    fn yields_to_hmm(&self) -> bool {
        let must_yield = hmm::is_in_driver();
        if must_yield {
            self.reader.give_up_all();
            self.has_yielded.store(self.disarm_all(), Relaxed);
        }
        must_yield
    }

    /// Where the listed mapping ends in which these pages begin, if it is still watched and they go on.
    fn end_of_watched(&self, pages: &Range<usize>) -> Option<usize> {
        let first = self
            .reader
            .lock()
            .ranges
            .overlapping(pages)
            .first()?
            .clone();
        let is_listed = first.descriptor.is_some() && first.range.start <= pages.start;
        let end = Some(first.range.end).filter(|&end| is_listed && end < pages.end)?;
        // If the mapping has grown, the rest is surveyed as a whole and replaces the entry.
        self.descriptors
            .is_watched(&(pages.start..end))
            .then_some(end)
    }

    fn check_room(&self, pages: &Range<usize>) -> Option<()> {
        let mut watching = self.reader.lock();
        if watching.ranges.has_room_at(pages.start) {
            return Some(());
        }
        let given_up = watching.ranges.next_given_up()?;
        drop(watching);
        if !bounds::is_seam(given_up.start) && !bounds::is_seam(given_up.end) {
            self.forget(&mut self.reader.lock(), &given_up, ChangeKind::Unwatched);
        }
        self.reader.lock().ranges.has_room().then_some(())
    }

    fn forget(&self, watching: &mut Watching, range: &Range<usize>, kind: ChangeKind) {
        self.reader.forget(watching, range, kind, &self.descriptors);
    }

    /// Whether watching `own` may have cut a mapping that another thread made since the survey, which
    /// `mremap` would then refuse. No new mapping can lie across an end of the caller's pages.
    fn may_have_cut(&self, own: &Range<usize>, pages: &Range<usize>) -> bool {
        let below = (own.start < pages.start).then(|| own.start.wrapping_sub(page_size()));
        let above = (own.end > pages.end).then_some(own.end);
        [below, above].into_iter().flatten().any(|page| {
            self.survey.may_be_plain(page)
                && !self.descriptors.is_watched(&(page..page + page_size()))
        })
    }

    /// False if another thread changed the mapping meanwhile. None if it cannot be watched.
    /// It `is_confirmed` if two surveys gave these bounds.
    fn arm_mapping(
        &self,
        mapping: &Candidate,
        is_confirmed: bool,
        pages: &Range<usize>,
        refusals: &mut Refusals,
    ) -> Option<bool> {
        let (descriptors, page) = (&self.descriptors, page_size());
        let mut own = mapping.range.clone();
        let is_main_heap = own.end == heap::program_break();
        let reservation = self.survey.reservation_after(&own);
        let with_reservation =
            |own: &Range<usize>| own.start..reservation.as_ref().map_or(own.end, |rest| rest.end);

        let mut watching = self.reader.lock();
        let listed = watching.ranges.descriptors_under(&own);
        self.reader.is_quiet(listed, descriptors).then_some(())?;
        watching.arming = Some(with_reservation(&own));
        let before = watching
            .ranges
            .overlapping(&own)
            .iter()
            .find_map(|entry| entry.descriptor);
        let below = watching.ranges.descriptor_at(own.start.wrapping_sub(1));
        drop(watching);
        if before.is_some() && !descriptors.is_watched(&(pages.start..pages.start + page)) {
            // The mapping was replaced. Retire its old regions, which would pass their probes
            // once it is armed again.
            let mut watching = self.reader.lock();
            self.forget(&mut watching, &own, ChangeKind::Uffd);
            watching.arming = Some(with_reservation(&own));
        } else if before.is_some() {
            return self.record(&own, &own, descriptors.watch(&own, before?).ok()?);
        }

        // The main heap grows by extending its last page's mapping. While that is not watched, the
        // pieces have one `anon_vma`, and merge again when they are.
        if is_main_heap && pages.end < own.end {
            own.end -= page;
        }
        let first = match below.filter(|_| is_main_heap) {
            _ if mapping.is_program_data => descriptors.open(FOR_FILES).ok().map(|_| FOR_FILES)?,
            Some(number) => number,
            None => descriptors.of_this_thread(),
        };
        // It may have watched an earlier mapping here that was never listed, such as a grown part.
        self.reader
            .is_quiet(1 << first, descriptors)
            .then_some(())?;
        let all = with_reservation(&own);
        let number = descriptors.watch(&all, first).inspect_err(|&errno| {
            if errno == Errno::EINVAL {
                refusals.add(&mapping.range, false);
            }
        });
        let number = number.ok()?;
        if !self.survey.is_exact() && !descriptors.is_watched(&(pages.start..pages.start + page)) {
            // A private mapping of shared memory, which the survey took for anonymous.
            refusals.add(&mapping.range, false);
            let _ = descriptors.get(number)?.unwatch(&all);
            return None;
        }
        let has_one_owner = is_main_heap || reservation.is_some() || mapping.is_program_data;
        if !is_confirmed && !has_one_owner && self.may_have_cut(&own, pages) {
            let _ = descriptors.get(number)?.unwatch(&all);
            return Some(false);
        }
        self.record(&own, &all, number)
    }

    /// Lists `all` as watched, if `own` is still one mapping, and so of the kind that was surveyed.
    fn record(&self, own: &Range<usize>, all: &Range<usize>, number: u8) -> Option<bool> {
        let page = page_size();
        if !self.descriptors.is_watched(own) {
            return Some(false);
        }
        let mut watching = self.reader.lock();
        if watching.arming.take().is_none() {
            return Some(false);
        }
        watching.ranges.set(all, number).then_some(())?;
        let has_neighbour = [all.start.wrapping_sub(1), all.end]
            .map(|addr| watching.ranges.descriptor_at(addr) == Some(number));
        drop(watching);
        for (seam, _) in [all.start, all.end]
            .into_iter()
            .zip(has_neighbour)
            .filter(|&(_, has)| has)
        {
            if self.descriptors.is_watched(&(seam - page..seam + page)) {
                self.reader.lock().ranges.join_at(seam);
            }
        }
        Some(true)
    }
}

/// The probes rest on which errors a kernel gives, so see that this one gives them. Says whether
/// the scan works too.
fn try_the_probes(descriptors: &Descriptors, survey: &Survey) -> io::Result<bool> {
    let (page, uffd) = (MmapMut::map_anon(page_size())?, descriptors.open(0)?);
    let range = page.as_ptr().addr()..page.as_ptr().addr() + page.len();
    let answers = || {
        let scan = survey
            .pagemap()
            .is_some_and(|pagemap| pagemap.is_all_watched(&range));
        ((uffd.probe(&range), descriptors.is_watched(&range)), scan)
    };
    let before = answers();
    uffd.watch(&range)?;
    let after = answers();
    // Unmapping it while it is watched would wait for a reader.
    if uffd.unwatch(&range).is_err() {
        std::mem::forget(page);
    }
    match (before.0, after.0, uffd.is_quiet()) {
        ((Probe::Unwatched, false), (Probe::Watched, true), true) => Ok(!before.1 && after.1),
        _ => Err(Errno::EOPNOTSUPP.into()),
    }
}
