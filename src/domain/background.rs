//! Registering on a thread of its own, which starts at the first request. The reaper never waits
//! for it.

use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use crate::cache::Query;
use crate::callback::in_callback;
use crate::store::{self, Miss, NicEntry, Purpose, SharedStore, Store, Witness};
use crate::sys::heap::UnlockedHeap;
use crate::sys::numa::Placement;
use crate::sys::sync::{lock, locks_held, wait};
use crate::sys::thread::{CALLBACK_STACK, NoCancel, Thread};
use crate::{Access, Error, ErrorKind, Result};

const MOST_WAITING: usize = 1024;
/// Every wait is ended by a signal.
const NO_LIMIT: Duration = Duration::MAX;

struct Job {
    query: Query,
    /// Another NIC may get its number meanwhile.
    nic: Weak<NicEntry>,
    witness: Arc<Witness>,
    placement: Placement,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    /// The NIC of the job that is being done.
    busy_with: Option<u32>,
    thread: Option<Thread>,
    is_started: bool,
    is_stopped: bool,
}

pub(super) struct Background {
    store: Weak<SharedStore>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Background {
    pub(super) fn new(store: Weak<SharedStore>) -> Arc<Self> {
        Arc::new(Self {
            store,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(super) fn submit(self: &Arc<Self>, store: &Store, query: Query) -> Result<()> {
        let nic = Arc::downgrade(&store.nics().get(query.nic)?);
        let witness = Witness::new(store, &(query.addr..query.addr + query.len))?;
        let job = Job {
            query,
            nic,
            witness: Arc::clone(&witness),
            placement: Placement::of_this_thread(),
        };
        (self.start().and_then(|()| self.push(job))).inspect_err(|_| witness.release(store))
    }

    fn push(&self, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        if state.waiting.len() == MOST_WAITING {
            let cause = "too many ranges are waiting already";
            return Err(Error::new(ErrorKind::Busy, libc::EAGAIN, cause)
                .remedy("try again later, or acquire it"));
        }
        (state.waiting.try_reserve(1)).map_err(|_| Error::out_of_memory())?;
        state.waiting.push_back(job);
        drop(state);
        self.changed.notify_all();
        Ok(())
    }

    /// With no lock held, since making a thread may wait for the loader.
    fn start(self: &Arc<Self>) -> Result<()> {
        let is_first = !std::mem::replace(&mut lock(&self.state).is_started, true);
        let Some(owner) = is_first.then(|| self.store.upgrade()).flatten() else {
            return Ok(());
        };
        let this = Arc::clone(self);
        let work = move |_heap| this.run((*owner).as_ref());
        let thread = Thread::spawn(c"pinfold-ahead", CALLBACK_STACK, UnlockedHeap::new, work);
        let mut state = lock(&self.state);
        state.is_started = thread.is_ok();
        state.thread = Some(thread.map_err(Error::out_of_resources)?);
        Ok(())
    }

    fn run(&self, store: &Store) {
        let mut state = lock(&self.state);
        while !state.is_stopped {
            let Some(job) = state.waiting.pop_front() else {
                state = wait(&self.changed, state, NO_LIMIT);
                continue;
            };
            state.busy_with = Some(job.query.nic);
            drop(state);
            job.serve(store);
            job.witness.release(store);
            drop(job);
            state = lock(&self.state);
            state.busy_with = None;
            self.changed.notify_all();
        }
    }

    /// Drops the jobs of one NIC or of all, and waits for one that has begun: it holds a lease that
    /// the caller knows nothing of.
    pub(super) fn cancel(&self, store: &Store, nic: Option<u32>) {
        if store.is_inherited() || locks_held() > 0 {
            return;
        }
        let _no_cancel = NoCancel::new();
        let is_meant = |number: u32| nic.is_none_or(|nic| nic == number);
        let mut state = lock(&self.state);
        // Jobs that come during the wait would take such a lease too.
        loop {
            state.waiting.retain(|job| {
                let is_dropped = is_meant(job.query.nic);
                is_dropped.then(|| job.witness.release(store)).is_none()
            });
            if !state.busy_with.is_some_and(is_meant) || in_callback() {
                return;
            }
            state = wait(&self.changed, state, NO_LIMIT);
        }
    }

    /// Waits for its thread to end.
    pub(super) fn stop(&self, store: &Store) {
        self.cancel(store, None);
        let mut state = lock(&self.state);
        state.is_stopped = true;
        let thread = state.thread.take();
        drop(state);
        self.changed.notify_all();
        thread.into_iter().for_each(Thread::join);
    }
}

impl Job {
    /// A failure is only logged: the caller's own acquire will meet it again.
    fn serve(&self, store: &Store) {
        let Ok(nic) = store.nics().enter(self.query.nic) else {
            return;
        };
        if !ptr::eq(&*nic, self.nic.as_ptr()) || !self.witness.is_unchanged(store) {
            return;
        }
        self.placement.adopt();
        let mut miss = Miss::new(self.query, Purpose::Cache).ahead_of_use();
        // The module's pin can pass for a change, by breaking copy-on-write, and it sees any real one.
        // So there the witness is asked again only where a mistake would expose something.
        if store.validators().module().is_none()
            || Access::from_bits_retain(self.query.rights).intersects(Access::REMOTE)
        {
            miss = miss.witnessed_by(Arc::clone(&self.witness));
        }
        if let Err(error) = store::miss(store, miss) {
            log::debug!("in the background: {error}");
        }
    }
}
