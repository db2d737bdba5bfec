//! The engine's lock, and who makes progress: callers while they wait, and else the team's thread.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::state::EngineState;
use crate::callback::{assert_no_lock_held, in_callback};
use crate::libfabric::exit::AtWork;
use crate::rma::nic_set::NicSet;
use crate::sys::sync::{Guard, lock, wait};
use crate::{Error, Result};

/// A waiter that has seen nothing for this long sleeps, and leaves the polling to the thread.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// How long it sleeps at most, since the thread may be held up in a callback.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// How long the thread stands aside for a waiter before it looks again.
const PARK_TIME: Duration = Duration::from_millis(2);

/// How long the thread stays awake after a peer has woken it, since more usually follows.
const LINGER_TIME: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
enum ThreadState {
    Awake,
    /// It stands aside, since a waiter polls.
    Parked,
    Asleep {
        hears_all: bool,
        until: Option<Instant>,
    },
}

pub(super) struct Locked {
    pub(super) state: EngineState,
    thread: ThreadState,
    /// Waiters that poll, and whether one has since the thread last looked.
    spinners: usize,
    has_spun: bool,
    sleepers: usize,
    /// If the caller has asked for the descriptor: whether it has been made readable.
    is_signalled: Option<bool>,
}

impl Locked {
    /// Whether the thread must wake for every completion. Otherwise transfers cost no interrupts.
    fn needs_every_completion(&self) -> bool {
        self.sleepers > 0 || self.is_signalled.is_some() || self.state.owes_peers()
    }

    /// Whether the thread must take over as soon as no waiter polls.
    fn needs_thread(&self) -> bool {
        self.state.is_a_target() || self.needs_every_completion()
    }

    fn should_wake_thread(&self) -> bool {
        match self.thread {
            _ if self.spinners > 0 => false,
            ThreadState::Awake => false,
            ThreadState::Parked => self.needs_thread(),
            ThreadState::Asleep { hears_all, until } => {
                let is_sooner = |deadline| until.is_none_or(|until| deadline < until);
                !hears_all && self.needs_every_completion()
                    || self.state.next_deadline().is_some_and(is_sooner)
            }
        }
    }
}

pub(super) struct Shared {
    locked: Mutex<Locked>,
    has_news: Condvar,
    wakes_thread: EventFd,
    descriptor: EventFd,
    /// The NICs that still work, for those who hold no lock.
    nics: AtomicU64,
}

impl Shared {
    pub(super) fn new(state: EngineState) -> Result<Self> {
        let event_fd = || {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(|errno| {
                Error::system(errno, "cannot make a team's descriptors").remedy("see `ulimit -n`")
            })
        };
        Ok(Self {
            nics: state.nics().bits().into(),
            locked: Mutex::new(Locked {
                state,
                thread: ThreadState::Awake,
                spinners: 0,
                has_spun: false,
                sleepers: 0,
                is_signalled: None,
            }),
            has_news: Condvar::new(),
            wakes_thread: event_fd()?,
            descriptor: event_fd()?,
        })
    }

    pub(super) fn nics(&self) -> NicSet {
        NicSet::from_bits_retain(self.nics.load(Relaxed))
    }

    pub(super) fn lock(&self) -> Guard<'_, Locked> {
        lock(&self.locked)
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        let mut locked = self.lock();
        locked.is_signalled.get_or_insert(false);
        self.tell_sleepers(&mut locked);
        self.descriptor.as_fd()
    }

    pub(super) fn wake_thread(&self) {
        let _ = self.wakes_thread.write(1);
    }

    /// Runs every task, each with the lock dropped. One at a time is taken, so that a callback
    /// which waits on this team finds the rest.
    fn run_tasks<'a>(&'a self, mut locked: Guard<'a, Locked>) -> Guard<'a, Locked> {
        while let Some(task) = locked.state.next_task() {
            drop(locked);
            assert_no_lock_held();
            let done = task();
            locked = self.lock();
            locked.state.end_task(done);
        }
        self.nics.store(locked.state.nics().bits(), Relaxed);
        locked
    }

    /// Follows any change, before the lock is dropped.
    fn tell_sleepers(&self, locked: &mut Locked) {
        let (has_news, has_unread) = (locked.state.take_news(), locked.state.has_unread());
        if has_news && locked.sleepers > 0 {
            self.has_news.notify_all();
        }
        if let Some(is_signalled) = &mut locked.is_signalled {
            match (has_unread, std::mem::replace(is_signalled, has_unread)) {
                (true, was_signalled) if has_news || !was_signalled => _ = self.descriptor.write(1),
                (false, true) => _ = self.descriptor.read(),
                _ => {}
            }
        }
        if locked.should_wake_thread() {
            locked.thread = ThreadState::Awake;
            self.wake_thread();
        }
    }

    /// Calls `change` under the lock, after polling if `polls`. Also says whether anything happened.
    pub(super) fn change<T>(
        &self,
        polls: bool,
        change: impl FnOnce(&mut EngineState) -> T,
    ) -> (bool, T) {
        let mut locked = self.lock();
        // After the process has been stopped, links may have ended that the thread has yet to hear of.
        let is_overdue = |deadline: Instant| deadline.elapsed() > LONGEST_SLEEP;
        let polls = polls || locked.state.next_deadline().is_some_and(is_overdue);
        let moved = polls && locked.state.poll();
        if polls {
            locked = self.run_tasks(locked);
        }
        let result = change(&mut locked.state);
        self.tell_sleepers(&mut self.run_tasks(locked));
        (moved, result)
    }

    /// Makes progress until `ready` gives something, or the deadline has passed.
    pub(super) fn wait_for<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut EngineState) -> Option<T>,
    ) -> Option<T> {
        let (mut locked, mut quiet_since) = (self.lock(), None);
        (locked.spinners, locked.has_spun) = (locked.spinners + 1, true);
        let found = loop {
            let moved = locked.state.poll();
            locked = self.run_tasks(locked);
            if let found @ Some(_) = ready(&mut locked.state) {
                break found;
            }
            let now = Instant::now();
            let left = deadline.map_or(Duration::MAX, |deadline| deadline - now);
            if left.is_zero() {
                break None;
            }
            let since = quiet_since.filter(|_| !moved).unwrap_or(now);
            quiet_since = Some(since);
            locked = match now - since < SPIN_TIME {
                true => self.spin(locked),
                // A callback may be running on the very thread that would poll.
                false if in_callback() => self.sleep(locked, left.min(SPIN_TIME)),
                false => self.sleep(locked, left.min(LONGEST_SLEEP)),
            };
        };
        locked.spinners -= 1;
        self.tell_sleepers(&mut self.run_tasks(locked));
        found
    }

    fn spin<'a>(&'a self, mut locked: Guard<'a, Locked>) -> Guard<'a, Locked> {
        locked.has_spun = true;
        self.tell_sleepers(&mut locked);
        drop(locked);
        // A peer or a software NIC may need this core.
        thread::yield_now();
        self.lock()
    }

    fn sleep<'a>(&'a self, mut locked: Guard<'a, Locked>, longest: Duration) -> Guard<'a, Locked> {
        (locked.spinners, locked.sleepers) = (locked.spinners - 1, locked.sleepers + 1);
        self.tell_sleepers(&mut locked);
        locked = wait(&self.has_news, locked, longest);
        (locked.spinners, locked.sleepers) = (locked.spinners + 1, locked.sleepers - 1);
        locked
    }

    /// The team's thread. It ends when the last rail has been closed.
    pub(super) fn drive(&self) {
        let (mut fds, mut is_lingering) = (Vec::new(), false);
        while let Some(at_work) = AtWork::begin() {
            let mut locked = self.lock();
            if locked.state.nics().is_empty() {
                return;
            }
            fds.clear();
            let has_spun = std::mem::take(&mut locked.has_spun);
            let longest = match has_spun && (locked.spinners > 0 || !locked.needs_thread()) {
                true => {
                    (locked.thread, is_lingering) = (ThreadState::Parked, false);
                    drop(locked);
                    PARK_TIME
                }
                false => {
                    is_lingering &= locked.state.is_a_target();
                    self.take_turn(locked, &mut fds)
                }
            };
            drop(at_work);
            if !longest.is_zero() {
                is_lingering = self.sleep_on(&fds, longest, is_lingering);
            }
        }
    }

    /// Says whether one of `fds` has ended the sleep.
    fn sleep_on(&self, fds: &[RawFd], longest: Duration, lingers: bool) -> bool {
        // SAFETY: they are only polled. One that is closed meanwhile wakes the thread at worst.
        let rails = fds.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let all = [self.wakes_thread.as_fd()].into_iter().chain(rails);
        let mut watched: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let mut wait = |time: Duration| {
            ppoll(
                &mut watched,
                (time < Duration::MAX).then(|| time.into()),
                None,
            ) != Ok(0)
        };
        let start = Instant::now();
        while !wait(if lingers && start.elapsed() < LINGER_TIME {
            Duration::ZERO
        } else {
            longest
        }) && start.elapsed() < longest
        {
            thread::yield_now();
        }
        if watched[0].any() == Some(true) {
            let _ = self.wakes_thread.read();
        }
        watched[1..].iter().any(|fd| fd.any() == Some(true))
    }

    /// Makes progress, and says for how long the thread may then sleep on `fds`.
    fn take_turn(&self, mut locked: Guard<'_, Locked>, fds: &mut Vec<RawFd>) -> Duration {
        locked.thread = ThreadState::Awake;
        let moved = locked.state.poll();
        let mut locked = self.run_tasks(locked);
        self.tell_sleepers(&mut locked);
        let hears_all = locked.needs_every_completion();
        let longest = match moved {
            true => Duration::ZERO,
            false => locked.state.prepare_to_sleep(hears_all, fds),
        };
        let until = locked.state.next_deadline();
        if !longest.is_zero() {
            locked.thread = ThreadState::Asleep { hears_all, until };
        }
        until.map_or(longest, |until| longest.min(until - Instant::now()))
    }
}
