//! The thread that tells libfabric to drop entries.
//!
//! libfabric calls its monitor with the lock held that `notify` takes, so no callback can do it.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use nix::errno::Errno;

use super::subscriptions::{Span, Subscriptions};
use crate::heap::try_box;
use crate::threads;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Between the steps of a sweep, so that libfabric's hits get the lock.
const REST: Duration = Duration::from_millis(1);
/// A thread that exits from a signal handler may hold this lock, or the one that `notify` takes.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn leak<T>(value: T) -> Result<&'static T, Errno> {
    Ok(Box::leak(try_box(value).ok_or(Errno::ENOMEM)?))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    /// Until there is a subscription.
    Parked,
    /// Until the next sweep.
    Asleep,
    Working,
    Stopping,
    Stopped,
}

struct State {
    subscriptions: Subscriptions,
    phase: Phase,
}

/// Its lock is taken under libfabric's, and pinfold's under it.
pub(super) struct Notifier {
    state: Mutex<State>,
    changed: Condvar,
    notify: &'static (dyn Fn(Span) + Sync),
}

impl Notifier {
    /// The result lasts as long as the process.
    pub(super) fn start(
        subscriptions: Subscriptions,
        notify: impl Fn(Span) + Sync + 'static,
    ) -> Result<&'static Self, Errno> {
        extern "C" fn run(notifier: *mut c_void) -> *mut c_void {
            // SAFETY: it is never freed.
            let notifier = unsafe { &*notifier.cast::<Notifier>() };
            let _ = nix::sys::prctl::set_name(threads::MONITOR);
            // Its arena is mapped now, and not later in a hole that the program is about to fill.
            drop(hint::black_box(try_box(0u8)));
            notifier.enter(Phase::Working);
            let _ = catch_unwind(AssertUnwindSafe(|| notifier.work()));
            notifier.enter(Phase::Stopped);
            ptr::null_mut()
        }
        let phase = Phase::Starting;
        let notifier = leak(Self {
            state: Mutex::new(State {
                subscriptions,
                phase,
            }),
            changed: Condvar::new(),
            notify: leak(notify)?,
        })?;
        // SAFETY: `run` takes a notifier.
        unsafe { threads::spawn(run, ptr::from_ref(notifier).cast_mut().cast()) }?;
        let is_starting = |state: &mut State| state.phase == Phase::Starting;
        drop(notifier.changed.wait_while(notifier.lock(), is_starting));
        Ok(notifier)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, phase: Phase) {
        self.lock().phase = phase;
        self.changed.notify_all();
    }

    /// Runs `work` under the lock, and wakes the thread if that has left it something to do.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Subscriptions) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state.subscriptions);
        let subscriptions = &state.subscriptions;
        let has_cause = match state.phase {
            Phase::Parked => subscriptions.len() > 0,
            Phase::Asleep => subscriptions.has_work(),
            _ => false,
        };
        if has_cause {
            state.phase = Phase::Working;
            self.changed.notify_all();
        }
        result
    }

    fn work(&self) {
        let (mut state, mut swept) = (self.lock(), Instant::now());
        while state.phase != Phase::Stopping {
            state.phase = Phase::Working;
            if let Some(span) = state.subscriptions.next_retired() {
                drop(state);
                (self.notify)(span);
                state = self.lock();
                state.subscriptions.forget(span);
                continue;
            }
            let time_limit;
            (state.phase, time_limit) = match state.subscriptions.len() {
                _ if state.subscriptions.has_work() => (Phase::Working, REST),
                0 => (Phase::Parked, Duration::MAX),
                _ => (
                    Phase::Asleep,
                    SWEEP_INTERVAL.saturating_sub(swept.elapsed()),
                ),
            };
            let woken = self.changed.wait_timeout(state, time_limit);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            if swept.elapsed() >= SWEEP_INTERVAL {
                state.subscriptions.start_sweep();
                swept = Instant::now();
            }
            state.subscriptions.sweep_step();
        }
    }

    /// Ends the thread, ahead of libfabric's destructor. It gives up after a while.
    pub(super) fn stop<T>(&self, last_look: impl FnOnce(&Subscriptions) -> T) -> Option<T> {
        let deadline = Instant::now() + EXIT_PATIENCE;
        while Instant::now() < deadline {
            if let Ok(mut state) = self.state.try_lock() {
                if state.phase == Phase::Stopped {
                    return Some(last_look(&state.subscriptions));
                }
                state.phase = Phase::Stopping;
                self.changed.notify_all();
            }
            std::thread::sleep(REST);
        }
        None
    }
}
