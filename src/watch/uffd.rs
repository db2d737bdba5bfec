//! The `uffd` watch. A range can belong to only one userfaultfd, so all domains share one.
//!
//! The descriptor and its reader last as long as the process: a forked child may keep the
//! descriptor open, and with no reader the parent's `munmap` would hang.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use memmap2::MmapMut;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::inbox::{Change, Inbox};
use crate::error::errno_of;
use crate::sys::fork::PerProcess;
use crate::sys::maps::Maps;
use crate::sys::page::page_size;
use crate::sys::sync::lock;
use crate::sys::thread::spawn_quiet;
use crate::sys::uffd::{Probe, Uffd};
use crate::{Error, ErrorKind, Result};

const MOST_DOMAINS: usize = 1024;
/// How long a probe waits for other threads' events, before it assumes the worst.
const PATIENCE: Duration = Duration::from_secs(1);

static SHARED: PerProcess<Mutex<Option<Arc<Shared>>>> = PerProcess::new();

struct Shared {
    uffd: Uffd,
    maps: Maps,
    /// Locked while a mapping is newly watched.
    arming: Mutex<()>,
    /// Locked while events are read. Never grows, since its holders must not allocate.
    inboxes: Mutex<Vec<Arc<Inbox>>>,
}

fn unavailable(error: impl Into<io::Error>, cause: &str) -> Error {
    Error::new(ErrorKind::Unavailable, errno_of(&error.into()), cause)
}

fn is_under_valgrind() -> bool {
    std::env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("vgpreload_"))
}

impl Shared {
    fn start() -> Result<Arc<Self>> {
        if is_under_valgrind() {
            let cause = "valgrind runs one thread at a time, so an unmap could wait for ever";
            return Err(
                unavailable(nix::errno::Errno::EOPNOTSUPP, cause).remedy("use another watch")
            );
        }
        let uffd = Uffd::open().map_err(|errno| {
            unavailable(errno, "cannot open a userfaultfd").remedy(
                "it needs Linux 5.13 or later, and a seccomp profile that allows userfaultfd",
            )
        })?;
        let maps = Maps::open().map_err(|error| {
            unavailable(error, "cannot read this process's mappings").remedy("mount /proc")
        })?;
        let shared = Arc::new(Self {
            uffd,
            maps,
            arming: Mutex::new(()),
            inboxes: Mutex::new(Vec::with_capacity(MOST_DOMAINS)),
        });
        shared.try_the_probe().map_err(|error| {
            unavailable(
                error,
                "this kernel's userfaultfd cannot watch anonymous memory",
            )
            .remedy("use a kernel with userfaultfd write-protect support, or load the module")
        })?;
        let reader = Arc::clone(&shared);
        spawn_quiet("pinfold-uffd", move || reader.read_for_ever())
            .map_err(|error| unavailable(error, "cannot start the userfaultfd reader"))?;
        Ok(shared)
    }

    /// The probe rests on which errors a kernel gives, so see that this one gives them.
    fn try_the_probe(&self) -> io::Result<()> {
        let page = MmapMut::map_anon(page_size())?;
        let range = page.as_ptr().addr()..page.as_ptr().addr() + page.len();
        let before = self.uffd.probe(&range);
        self.uffd.watch(&range)?;
        // Unmapping it now would wait for a reader.
        std::mem::forget(page);
        match (before, self.uffd.probe(&range)) {
            (Probe::Unwatched, Probe::Watched) => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        }
    }

    /// Unmapping threads wait for this one, so it never allocates, frees or logs.
    fn read_for_ever(&self) {
        loop {
            let mut waiting = [PollFd::new(self.uffd.as_fd(), PollFlags::POLLIN)];
            let _ = poll(&mut waiting, PollTimeout::NONE);
            let inboxes = lock(&self.inboxes);
            inboxes.iter().for_each(|inbox| inbox.expect(true));
            let read = self.uffd.read(|range| post(&inboxes, &range, false));
            if read == Err(nix::errno::Errno::EBADF) {
                // The application closed the descriptor. Leave every region in doubt for good.
                return;
            }
            inboxes.iter().for_each(|inbox| inbox.expect(false));
        }
    }
}

fn post(inboxes: &[Arc<Inbox>], range: &Range<usize>, uffd_only: bool) {
    for inbox in inboxes {
        inbox.post(Change {
            range: range.clone(),
            uffd_only,
        });
    }
}

/// A probe cannot span mappings, and a watched heap gains one each time it grows. Halving finds
/// a seam in two probes for each doubling of the length.
#[cold]
fn both_halves(pages: &Range<usize>, pass: impl Fn(&Range<usize>) -> bool) -> bool {
    let middle = pages.start + pages.len() / page_size() / 2 * page_size();
    middle > pages.start && pass(&(pages.start..middle)) && pass(&(middle..pages.end))
}

/// One domain's share in the process's userfaultfd.
pub(crate) struct UffdWatch {
    shared: Arc<Shared>,
    inbox: Arc<Inbox>,
}

impl UffdWatch {
    pub(super) fn join(inbox: &Arc<Inbox>) -> Result<Self> {
        let mut started = SHARED.lock();
        let shared = match &*started {
            Some(shared) => Arc::clone(shared),
            None => Arc::clone(started.insert(Shared::start()?)),
        };
        let mut inboxes = lock(&shared.inboxes);
        let has_room = inboxes.len() < MOST_DOMAINS;
        if has_room {
            inboxes.push(Arc::clone(inbox));
        }
        drop(inboxes);
        if !has_room {
            let cause = format!("{MOST_DOMAINS} domains use userfaultfd already");
            return Err(Error::new(ErrorKind::Limit, libc::EMFILE, cause).remedy("close some"));
        }
        Ok(Self {
            shared,
            inbox: Arc::clone(inbox),
        })
    }

    /// Watches the whole mappings around these pages, if all are private and anonymous.
    pub(crate) fn arm(&self, pages: &Range<usize>) -> bool {
        let Shared { uffd, maps, .. } = &*self.shared;
        // On shared memory the probe would map pages that another userfaultfd is holding back.
        if !maps.is_anonymous(pages.start) {
            return false;
        }
        // The probe is satisfied by any userfaultfd. `watch` fails if it is another library's.
        if self.probe_when_quiet(pages) {
            return uffd.watch(pages).is_ok();
        }
        let _turn = lock(&self.shared.arming);
        let mut next = pages.start;
        while next < pages.end {
            let mapping = maps.at(next).unwrap_or(None);
            let Some(mapping) = mapping.filter(|mapping| mapping.private_anonymous) else {
                return false;
            };
            let mut part = next..mapping.range.end.min(pages.end);
            next = part.end;
            if !self.probe_when_quiet(&part) {
                part = mapping.range;
                // Regions left by a mapping that went with no event would pass their probes again.
                post(&lock(&self.shared.inboxes), &part, true);
            }
            if uffd.watch(&part).is_err() {
                return false;
            }
        }
        true
    }

    /// One system call, if the pages lie in one mapping. It fails while any thread is unmapping.
    #[inline]
    pub(crate) fn is_watched_now(&self, pages: &Range<usize>) -> bool {
        match self.shared.uffd.probe(pages) {
            Probe::Watched => true,
            Probe::EventInFlight => false,
            Probe::Unwatched => both_halves(pages, |half| self.is_watched_now(half)),
        }
    }

    /// Whether the pages lie in watched mappings. Their events are then read, or being read.
    pub(crate) fn is_watched(&self, pages: &Range<usize>) -> bool {
        self.probe_when_quiet(pages) || both_halves(pages, |half| self.is_watched(half))
    }

    /// Whether the pages lie in one watched mapping, once no event is in flight.
    fn probe_when_quiet(&self, pages: &Range<usize>) -> bool {
        let mut waiting_since = None;
        loop {
            let probe = self.shared.uffd.probe(pages);
            if probe != Probe::EventInFlight {
                return probe == Probe::Watched;
            }
            match waiting_since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < Duration::from_micros(200) => thread::yield_now(),
                waited if waited < PATIENCE => thread::sleep(Duration::from_micros(20)),
                _ => return false,
            }
        }
    }

    /// Waits until the events that have been read are in the inbox.
    pub(super) fn catch_up(&self) {
        drop(lock(&self.shared.inboxes));
    }
}

impl Drop for UffdWatch {
    fn drop(&mut self) {
        // `self.inbox` outlives the lock, so nothing is freed under it.
        lock(&self.shared.inboxes).retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
    }
}
