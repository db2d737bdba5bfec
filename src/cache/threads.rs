//! From a thread to its lane, without `thread_local!`.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use super::lane::Lane;
use crate::sys::platform::{AtomicPtr, AtomicUsize, Blank, THREADS, Table, thread_pointer};

/// In a seat that a thread has left. A search goes on past it.
const VACATED: usize = 1;

#[derive(Default)]
#[repr(C)]
struct Seat {
    thread: AtomicUsize,
    lane: AtomicPtr<Lane>,
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Seat {}

/// Finds a thread's lane by its thread pointer. A fork wipes it, so nothing hits in a child.
pub(super) struct Threads(Table<Seat>);

impl Threads {
    pub(super) fn new() -> io::Result<Self> {
        Table::sparse(THREADS).map(Self)
    }

    #[inline(always)]
    fn first_seat(thread: usize) -> usize {
        ((thread as u32).wrapping_mul(0x9E37_79B1) >> (32 - THREADS.ilog2())) as usize
    }

    fn seats(&self, thread: usize) -> impl Iterator<Item = &Seat> {
        let first = Self::first_seat(thread);
        (0..THREADS).map(move |step| &self.0[(first + step) % THREADS])
    }

    #[inline(always)]
    fn lane_in<'a>(&'a self, seat: &'a Seat) -> &'a Lane {
        // SAFETY: this thread seated itself, with a lane that lasts as long as the cache.
        unsafe { NonNull::new_unchecked(seat.lane.load(Relaxed)).as_ref() }
    }

    /// This thread's lane, if it got its first choice of seat and needs no real fences.
    #[inline(always)]
    pub(super) fn quick_lane(&self) -> Option<&Lane> {
        let thread = thread_pointer();
        // SAFETY: `first_seat` is below `THREADS`, the table's length.
        let seat = unsafe { self.0.get_unchecked(Self::first_seat(thread)) };
        (seat.thread.load(Relaxed) == thread).then(|| self.lane_in(seat))
    }

    #[inline]
    fn seat(&self) -> Option<&Seat> {
        let thread = thread_pointer();
        self.seats(thread)
            .map(|seat| (seat, seat.thread.load(Relaxed)))
            .take_while(|&(_, sitter)| sitter != 0)
            .find_map(|(seat, sitter)| (sitter & !1 == thread).then_some(seat))
    }

    #[inline]
    pub(super) fn lane(&self) -> Option<&Lane> {
        self.seat().map(|seat| self.lane_in(seat))
    }

    /// Seats this thread, under the cache's lock. The lane must last as long as `self`.
    pub(super) fn sit(&self, lane: &Lane, fenced: bool) -> io::Result<()> {
        let thread = thread_pointer();
        let seat = self
            .seats(thread)
            .find(|seat| seat.thread.load(Relaxed) <= VACATED);
        let seat = seat.ok_or(io::Error::from_raw_os_error(libc::EUSERS))?;
        seat.lane.store(ptr::from_ref(lane).cast_mut(), Relaxed);
        // An odd value keeps the thread off the path that has no real fence.
        seat.thread.store(thread | usize::from(fenced), Relaxed);
        Ok(())
    }

    pub(super) fn leave(&self) {
        if let Some(seat) = self.seat() {
            seat.thread.store(VACATED, Relaxed);
        }
    }
}
