//! The queues of one team, and the progress of all that is in them.
//!
//! Every work request is signalled, and a connection completes in order, so each link keeps its
//! requests in a plain queue. Dropping a link stops the NIC at once: that is how a failure frees
//! memory without waiting for the peer.
//!
//! The locked [`EngineState`] has no domain, and never touches a transfer's memory. Whatever may run
//! the caller's code it hands back as a [`task`], which [`Engine`] runs with the lock dropped.

mod datagram;
mod job;
mod jobs;
mod link;
mod links;
mod pool;
mod rail;
mod request;
mod serve;
mod state;
mod tag;
mod task;

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

pub(super) use self::job::{LocalKey, RemoteBlock};
pub(super) use self::state::EngineState;
pub(super) use self::task::KeepAlive;
use super::deadline::nap;
use super::options::TeamOptions;
use crate::space::Arena;
use crate::sys::sync::{Guard, lock};
use crate::{Domain, Error, Result};

/// A waiter that has seen nothing for this long sleeps between polls.
const SPIN_TIME: Duration = Duration::from_millis(1);

pub(super) struct Engine {
    /// The state, and the memory of its bounce buffers, which is dropped after it.
    parts: ManuallyDrop<(Mutex<EngineState>, Arena)>,
    domain: Domain,
}

impl Engine {
    pub(super) fn new(
        domain: &Domain,
        size: u32,
        options: &TeamOptions,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let (state, memory) = EngineState::new(domain, size, options, peer_timeout)?;
        Ok(Self {
            parts: ManuallyDrop::new((Mutex::new(state), memory)),
            domain: domain.clone(),
        })
    }

    /// It works in a closed domain, since a transfer's memory is in use until the transfer has ended.
    fn lock(&self) -> Result<Guard<'_, EngineState>> {
        match self.domain.is_inherited() {
            true => Err(Error::inherited("domain")),
            false => Ok(lock(&self.parts.0)),
        }
    }

    /// Runs every task, each with the lock dropped. One at a time is taken, so that a callback
    /// which waits on this team finds the rest.
    fn run_tasks<'a>(&'a self, mut state: Guard<'a, EngineState>) -> Guard<'a, EngineState> {
        while let Some(mut task) = state.next_task() {
            drop(state);
            let outcome = task.run();
            state = lock(&self.parts.0);
            state.end_task(task, outcome);
        }
        state
    }

    /// Calls `read` under the lock, and makes no progress.
    pub(super) fn read<T>(&self, read: impl FnOnce(&EngineState) -> T) -> Result<T> {
        self.lock().map(|state| read(&state))
    }

    /// Calls `change` under the lock, then runs the tasks that it has left.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut EngineState) -> T) -> Result<T> {
        let mut state = self.lock()?;
        let result = change(&mut state);
        drop(self.run_tasks(state));
        Ok(result)
    }

    /// Makes progress, then is as [`change`](Self::change). Also says whether anything happened.
    pub(super) fn progress<T>(
        &self,
        then: impl FnOnce(&mut EngineState) -> T,
    ) -> Result<(bool, T)> {
        let mut state = self.lock()?;
        let moved = state.poll();
        let mut state = self.run_tasks(state);
        let result = then(&mut state);
        drop(self.run_tasks(state));
        Ok((moved, result))
    }

    /// Makes progress until `ready` gives something, or the deadline has passed.
    pub(super) fn wait_for<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut EngineState) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut quiet_since = None;
        loop {
            let (moved, found) = self.progress(&mut ready)?;
            if found.is_some() {
                return Ok(found);
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            // A peer or a software NIC may need this core.
            match now - *quiet_since.get_or_insert(now) {
                _ if moved => quiet_since = None,
                quiet if quiet < SPIN_TIME => thread::yield_now(),
                quiet => nap((quiet / 8).min(SPIN_TIME)),
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A forked child would destroy its parent's queues.
        if !self.domain.is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}
