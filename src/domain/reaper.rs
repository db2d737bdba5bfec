//! The domain's own thread, which unpins what has been unmapped or freed while nobody calls, and
//! evicts idle regions ahead of a `fork`.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::cache::Owner;
use crate::store::{SharedStore, Store, sweep_devices, sweep_host};
use crate::sys::heap::UnlockedHeap;
use crate::sys::sync::lock;
use crate::sys::thread::{CALLBACK_STACK, Thread, thread_pointer};
use crate::telemetry::{REQUEST, StatFile};

/// The pause after each round, in which changes gather so that they share a heavy fence.
const REST: Duration = Duration::from_millis(2);

/// How long a `fork` waits for a deregistration that may be stuck on a lock of the forking thread's.
const PATIENCE_WITH_CALLBACKS: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(2);
/// A large region gets longer.
const BYTES_UNPINNED_PER_NANOSECOND: u64 = 4;

pub(super) struct Reaper {
    store: Weak<SharedStore>,
    thread: Mutex<Option<Thread>>,
    thread_pointer: AtomicUsize,
    /// How many evictions `fork` has asked for, and how many of them are done.
    evictions_asked: AtomicU64,
    evictions_done: AtomicU64,
}

impl Reaper {
    pub(super) fn new(store: Weak<SharedStore>) -> Arc<Self> {
        Arc::new(Self {
            store,
            thread: Mutex::new(None),
            thread_pointer: AtomicUsize::new(0),
            evictions_asked: AtomicU64::new(0),
            evictions_done: AtomicU64::new(0),
        })
    }

    pub(super) fn start(
        self: &Arc<Self>,
        owner: Arc<SharedStore>,
        stat_file: Option<StatFile>,
        sweep_interval: Duration,
    ) -> io::Result<()> {
        let this = Arc::clone(self);
        let work = move |_heap| this.run((*owner).as_ref(), stat_file, sweep_interval);
        let thread = Thread::spawn(c"pinfold-reaper", CALLBACK_STACK, UnlockedHeap::new, work)?;
        *lock(&self.thread) = Some(thread);
        Ok(())
    }

    /// Waits for it to end, once the store is closed.
    pub(super) fn stop(&self, store: &Store) {
        store.validators().queue().doorbell().ring();
        let thread = lock(&self.thread).take();
        thread.into_iter().for_each(Thread::join);
    }

    fn run(&self, store: &Store, mut stat_file: Option<StatFile>, sweep_interval: Duration) {
        self.thread_pointer.store(thread_pointer(), SeqCst);
        let (validators, mut swept) = (store.validators(), Instant::now());
        let doorbell = validators.queue().doorbell();
        while !store.cache().is_closed() {
            let module = validators.module().map_or(doorbell.as_fd(), AsFd::as_fd);
            let timeout = match validators.has_device_regions() {
                true => sweep_interval
                    .saturating_sub(swept.elapsed())
                    .try_into()
                    .unwrap_or(PollTimeout::MAX),
                false => PollTimeout::NONE,
            };
            let _ = poll(
                &mut [doorbell.as_fd(), module].map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
                timeout,
            );
            let is_stat_wanted = doorbell.answer().contains(&REQUEST);
            let asked = self.evictions_asked.load(SeqCst);
            let is_for_fork = asked != self.evictions_done.load(SeqCst);
            if is_for_fork {
                store.change(|cache| cache.evict_where(|record| record.validator.is_host_memory()));
                self.evictions_done.store(asked, SeqCst);
            }
            store.refresh_limits(0);
            sweep_host(store);
            if let (true, Some(file)) = (is_stat_wanted, &mut stat_file) {
                file.write(store);
            }
            if swept.elapsed() >= sweep_interval {
                swept = Instant::now();
                sweep_devices(store, usize::MAX);
            }
            if !store.cache().is_closed() && !is_for_fork {
                thread::sleep(REST);
            }
        }
    }

    /// Has the idle regions of host memory deregistered. A `fork` would copy their pages, or under
    /// `RDMAV_FORK_SAFE` leave them out.
    ///
    /// A callback may want a lock that this thread holds. So they run on the reaper, and this gives
    /// up on one that makes no progress.
    pub(super) fn evict_for_fork(&self) {
        let Some(owner) = self.store.upgrade() else {
            return;
        };
        let store = (*owner).as_ref();
        let counters = store.counters();
        if counters.regions.load(Relaxed) == 0
            || self.thread_pointer.load(SeqCst) == thread_pointer()
        {
            return;
        }
        let ticket = self.evictions_asked.fetch_add(1, SeqCst) + 1;
        store.validators().queue().doorbell().ring();
        let calls_out = store.nics().any_is_custom() || !store.listeners().is_empty();
        let patience = if calls_out {
            PATIENCE_WITH_CALLBACKS
        } else {
            PATIENCE
        };
        let (mut least, mut progressed) = (u64::MAX, Instant::now());
        while self.evictions_done.load(SeqCst) < ticket && !store.cache().is_closed() {
            let registered = counters.registered_bytes.load(Relaxed);
            if registered < least {
                (least, progressed) = (registered, Instant::now());
            }
            let unpinning =
                counters.last_destroyed_bytes.load(Relaxed) / BYTES_UNPINNED_PER_NANOSECOND;
            if progressed.elapsed() > patience + Duration::from_nanos(unpinning) {
                return;
            }
            thread::sleep(Duration::from_micros(20));
        }
    }
}
