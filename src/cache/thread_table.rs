//! From a thread to its [`PerThread`], without `thread_local!`.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use super::per_thread::PerThread;
use crate::sys::platform::{AtomicPtr, AtomicUsize, Blank, THREADS, Table, thread_pointer};

/// In a bucket whose thread has left. A search goes on past it.
const TOMBSTONE: usize = 1;

#[derive(Default)]
#[repr(C)]
struct Bucket {
    thread: AtomicUsize,
    state: AtomicPtr<PerThread>,
}

// SAFETY: only atomics, whose defaults are zero.
unsafe impl Blank for Bucket {}

/// A hash table keyed by the thread pointer. A fork wipes it, so nothing hits in a child.
pub(super) struct ThreadTable(Table<Bucket>);

impl ThreadTable {
    pub(super) fn new() -> io::Result<Self> {
        Table::sparse(THREADS).map(Self)
    }

    #[inline(always)]
    fn hash(thread: usize) -> usize {
        ((thread as u32).wrapping_mul(0x9E37_79B1) >> (32 - THREADS.ilog2())) as usize
    }

    fn buckets(&self, thread: usize) -> impl Iterator<Item = &Bucket> {
        let first = Self::hash(thread);
        (0..THREADS).map(move |step| &self.0[(first + step) % THREADS])
    }

    #[inline(always)]
    fn state_in<'a>(&'a self, bucket: &'a Bucket) -> &'a PerThread {
        // SAFETY: this thread inserted itself, with state that lasts as long as the cache.
        unsafe { NonNull::new_unchecked(bucket.state.load(Relaxed)).as_ref() }
    }

    /// This thread's state, if it is in its first bucket and needs no real fences.
    #[inline(always)]
    pub(super) fn get_quickly(&self) -> Option<&PerThread> {
        let thread = thread_pointer();
        // SAFETY: `hash` is below `THREADS`, the table's length.
        let bucket = unsafe { self.0.get_unchecked(Self::hash(thread)) };
        (bucket.thread.load(Relaxed) == thread).then(|| self.state_in(bucket))
    }

    #[inline]
    fn bucket(&self) -> Option<&Bucket> {
        let thread = thread_pointer();
        self.buckets(thread)
            .map(|bucket| (bucket, bucket.thread.load(Relaxed)))
            .take_while(|&(_, key)| key != 0)
            .find_map(|(bucket, key)| (key & !1 == thread).then_some(bucket))
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&PerThread> {
        self.bucket().map(|bucket| self.state_in(bucket))
    }

    /// Adds this thread, under the cache's lock. `state` must last as long as `self`.
    pub(super) fn insert(&self, state: &PerThread, fenced: bool) -> io::Result<()> {
        let thread = thread_pointer();
        let bucket = self
            .buckets(thread)
            .find(|bucket| bucket.thread.load(Relaxed) <= TOMBSTONE);
        let bucket = bucket.ok_or(io::Error::from_raw_os_error(libc::EUSERS))?;
        bucket.state.store(ptr::from_ref(state).cast_mut(), Relaxed);
        // An odd key keeps the thread off the path that has no real fence.
        bucket.thread.store(thread | usize::from(fenced), Relaxed);
        Ok(())
    }

    pub(super) fn remove(&self) -> Option<&PerThread> {
        let bucket = self.bucket()?;
        bucket.thread.store(TOMBSTONE, Relaxed);
        Some(self.state_in(bucket))
    }
}
