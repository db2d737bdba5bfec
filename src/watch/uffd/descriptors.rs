//! The process's userfaultfds.
//!
//! A probe cannot be answered while any event of its descriptor is in flight. So each thread arms
//! mappings with a descriptor of its own, and one thread's `free` does not hold up another's hit.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::sys::uffd::{Probe, Uffd};

/// Further threads share these.
const FOR_THREADS: u8 = 16;
/// The one that watches programs' data, which lies in a file's mapping.
pub(super) const FOR_FILES: u8 = FOR_THREADS;
const COUNT: usize = FOR_FILES as usize + 1;

/// A bit for each of some descriptors.
pub(super) type DescriptorSet = u32;

pub(super) struct Descriptors {
    opened: [OnceLock<Uffd>; COUNT],
    /// It watches nothing, so it has no events, and always answers.
    idle: Uffd,
    epoll: Epoll,
    /// Whether the threads' descriptors have `WP_ASYNC`.
    any_memory: bool,
    threads: AtomicU8,
}

impl Descriptors {
    pub(super) fn new(any_memory: bool) -> nix::Result<Self> {
        let descriptors = Self {
            opened: [const { OnceLock::new() }; _],
            idle: Uffd::open(false)?,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            any_memory,
            threads: AtomicU8::new(0),
        };
        descriptors.open(0)?;
        Ok(descriptors)
    }

    /// Only one thread at a time may call it.
    pub(super) fn open(&self, number: u8) -> nix::Result<&Uffd> {
        if let Some(uffd) = self.get(number) {
            return Ok(uffd);
        }
        let uffd = Uffd::open(self.any_memory || number == FOR_FILES)?;
        self.epoll
            .add(&uffd, EpollEvent::new(EpollFlags::EPOLLIN, number.into()))?;
        Ok(self.opened[usize::from(number)].get_or_init(|| uffd))
    }

    #[inline]
    pub(super) fn get(&self, number: u8) -> Option<&Uffd> {
        self.opened[usize::from(number)].get()
    }

    pub(super) fn each(&self, set: DescriptorSet) -> impl Iterator<Item = &Uffd> {
        (0..COUNT as u8)
            .filter(move |number| set >> number & 1 != 0)
            .filter_map(|number| self.get(number))
    }

    /// This thread's descriptor, or the first if no more can be opened. One thread at a time.
    pub(super) fn of_this_thread(&self) -> u8 {
        thread_local! {
            static OWN: Cell<Option<u8>> = const { Cell::new(None) };
        }
        let number = OWN
            .get()
            .unwrap_or_else(|| self.threads.fetch_add(1, Relaxed) % FOR_THREADS);
        OWN.set(Some(number));
        self.open(number).map_or(0, |_| number)
    }

    /// Watches a mapping with `first`, unless another of them has it already. Says which does.
    pub(super) fn watch(&self, mapping: &Range<usize>, first: u8) -> nix::Result<u8> {
        let numbers = [first]
            .into_iter()
            .chain((0..COUNT as u8).filter(|&number| number != first));
        let mut attempts =
            numbers.filter_map(|number| Some(self.get(number)?.watch(mapping).map(|()| number)));
        attempts
            .find(|outcome| *outcome != Err(Errno::EBUSY))
            .unwrap_or(Err(Errno::EBUSY))
    }

    /// Whether the pages lie in one mapping that any userfaultfd watches, whatever is in flight.
    pub(super) fn is_watched(&self, pages: &Range<usize>) -> bool {
        self.idle.probe(pages) == Probe::Watched
    }

    /// Waits for events, and visits the descriptors that have some.
    pub(super) fn wait(&self, mut visit: impl FnMut(u8, &Uffd)) -> nix::Result<()> {
        let mut ready = [EpollEvent::empty(); COUNT];
        let count = self.epoll.wait(&mut ready, EpollTimeout::NONE)?;
        for number in ready[..count].iter().map(|event| event.data() as u8) {
            self.get(number).inspect(|uffd| visit(number, uffd));
        }
        Ok(())
    }
}
