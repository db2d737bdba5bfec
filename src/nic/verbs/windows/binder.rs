//! The private queue pairs that bind windows.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::sys::sync::{lock, wait};
use crate::sys::verbs::ffi::{ibv_mw, ibv_mw_bind_info};
use crate::sys::verbs::queue::{CompletionQueue, Port, PortChoice, QueueOptions, RcQueue};
use crate::sys::verbs::{Owned, RawPd};
use crate::{Access, Error, Result};

/// More threads than this take turns.
const MOST_BINDERS: usize = 4;
/// A request that takes longer is given up.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// A queue pair for one request at a time, with its completion queue.
pub(super) fn small_queue(pd: &Arc<RawPd>) -> Result<(RcQueue, Arc<CompletionQueue>)> {
    let options = QueueOptions {
        send_depth: 2,
        receive_depth: 1,
        max_inline: 0,
        timeout: PATIENCE,
    };
    let port = Port::pick(pd, PortChoice::default())?;
    let completions = CompletionQueue::new(pd, 4)?;
    let queue = RcQueue::new(&port, &completions, &completions, &options)?;
    Ok((queue, completions))
}

/// Binding sends nothing, but needs a queue pair that is connected, so this one is its own peer.
pub(super) struct Binder {
    queue: RcQueue,
    completions: Arc<CompletionQueue>,
}

impl Binder {
    pub(super) fn new(pd: &Arc<RawPd>) -> Result<Self> {
        Error::unless_headroom()?;
        let (queue, completions) = small_queue(pd)?;
        queue.connect(&queue.address())?;
        Ok(Self { queue, completions })
    }

    /// Ends a window's key, and gives it another for `bytes`. With no bytes, that reaches nothing.
    /// After an error, neither the binder nor the window is of further use.
    ///
    /// # Safety
    /// `mr` is the address of an MR from `ibv_reg_mr` that outlasts the binding. It and the window
    /// are of this protection domain. Peers may use these rights until the next binding.
    pub(super) unsafe fn bind(
        &mut self,
        window: &mut Owned<ibv_mw>,
        mr: usize,
        bytes: Range<usize>,
        access: Access,
    ) -> Result<u64> {
        let target = ibv_mw_bind_info {
            // Soft-RoCE and irdma read it even when there are no bytes.
            mr: ptr::with_exposed_provenance_mut(mr),
            addr: bytes.start as u64,
            length: bytes.len() as u64,
            mw_access_flags: (access & Access::REMOTE).bits(),
        };
        // SAFETY: the caller's promise.
        let rkey = unsafe { self.queue.post_bind(window, target) }?;
        self.completions.wait(PATIENCE).map(|_| rkey)
    }
}

/// One protection domain's binders, which are made as threads need them.
#[derive(Default)]
pub(super) struct Binders {
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: [Option<Binder>; MOST_BINDERS],
    /// How many threads have one, or are making one.
    lent: usize,
}

impl Binders {
    /// Runs `work` with no lock held. The binder is destroyed if that fails.
    pub(super) fn with<R>(
        &self,
        pd: &Arc<RawPd>,
        work: impl FnOnce(&mut Binder) -> Result<R>,
    ) -> Result<R> {
        let mut state = lock(&self.state);
        while state.lent == MOST_BINDERS {
            state = wait(&self.returned, state, PATIENCE);
        }
        state.lent += 1;
        let idle = state.idle.iter_mut().find_map(Option::take);
        drop(state);

        let binder = idle.map_or_else(|| Binder::new(pd), Ok);
        let outcome = binder.and_then(|mut binder| Ok((work(&mut binder)?, binder)));

        let mut state = lock(&self.state);
        state.lent -= 1;
        self.returned.notify_one();
        outcome.map(|(result, binder)| {
            let place = state.idle.iter_mut().find(|place| place.is_none());
            *place.expect("each lent binder has left a place") = Some(binder);
            result
        })
    }

    /// Says whether there were any.
    pub(super) fn release_idle(&self) -> bool {
        let idle = std::mem::take(&mut lock(&self.state).idle);
        idle.iter().any(Option::is_some)
    }
}
