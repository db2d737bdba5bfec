//! A team's engine, from its start to its end.

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::jobs::Jobs;
use super::pool::Pool;
use super::resources::{Agenda, Resources};
use super::shared::Shared;
use super::state::EngineState;
use crate::rma::nic_set::NicSet;
use crate::rma::options::TeamOptions;
use crate::rma::peer::PeerId;
use crate::rma::segment::{Exposure, WeakSegment};
use crate::rma::settings::Settings;
use crate::rma::stats::TeamStats;
use crate::rma::transport::Rails;
use crate::sys::sync::lock;
use crate::sys::thread::{CALLBACK_STACK, Thread};
use crate::{Domain, Error, Result};

/// How long a peer gets to let go of a segment, or to take a closing team's last frames.
const GRACE: Duration = Duration::from_secs(1);

/// What a segment knows of a team that it was published in.
struct Withdrawal {
    shared: Weak<Shared>,
    /// Whether the end of a key may leave a peer's request running, as it does in software.
    must_wait: bool,
}

impl Exposure for Withdrawal {
    fn withdraw(&self, segment: u64) {
        let Some(shared) = self.shared.upgrade() else {
            return;
        };
        let (_, has_users) = shared.change(false, |state| {
            state.withdraw(segment);
            state.has_users(segment)
        });
        if has_users && self.must_wait {
            shared.wait_for(Some(Instant::now() + GRACE), |state| {
                (!state.has_users(segment)).then_some(())
            });
            shared.change(false, |state| state.hang_up_on_users(segment));
        }
    }

    fn has_ended(&self) -> bool {
        self.shared.strong_count() == 0
    }
}

pub(in crate::rma) struct Engine {
    shared: ManuallyDrop<Arc<Shared>>,
    exposure: Arc<dyn Exposure>,
    thread: Mutex<Option<Thread>>,
    domain: Domain,
}

impl Engine {
    pub(in crate::rma) fn new(
        domain: &Domain,
        own_id: PeerId,
        rails: Rails,
        options: &TeamOptions,
    ) -> Result<Self> {
        let nics: Vec<_> = rails.keys().copied().collect();
        let shared = Arc::new(Shared::new(EngineState::new(Resources {
            own_id,
            peer_timeout: Settings::resolve(domain.config()).peer_timeout,
            pool: Pool::new(domain, &nics, options.bounce_bytes)?,
            rails,
            jobs: Jobs::new(options.max_transfers),
            inbox: Inbox::default(),
            stats: TeamStats::default(),
            agenda: Agenda::new(PeerId::random()?.0[0] as u32 >> 1),
        }))?);
        let driven = Arc::clone(&shared);
        let spawn = || {
            Thread::spawn(
                c"pinfold-team",
                CALLBACK_STACK,
                || (),
                move |()| driven.drive(),
            )
        };
        let thread = (!nics.is_empty())
            .then(spawn)
            .transpose()
            .map_err(|error| {
                Error::system(error, "cannot start the team's thread")
                    .remedy("check `ulimit -u` and `ulimit -v`")
            })?;
        Ok(Self {
            exposure: Arc::new(Withdrawal {
                shared: Arc::downgrade(&shared),
                must_wait: nics.iter().any(|&nic| domain.fabric(nic).is_some()),
            }),
            shared: ManuallyDrop::new(shared),
            thread: Mutex::new(thread),
            domain: domain.clone(),
        })
    }

    /// It works in a closed domain, since a transfer's memory is in use until the transfer has ended.
    fn shared(&self) -> Result<&Shared> {
        match self.domain.is_inherited() {
            true => Err(Error::inherited("domain")),
            false => Ok(&self.shared),
        }
    }

    /// Those that still work.
    pub(in crate::rma) fn nics(&self) -> NicSet {
        self.shared.nics()
    }

    pub(in crate::rma) fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.shared().map(Shared::descriptor)
    }

    /// Calls `read` under the lock, and makes no progress.
    pub(in crate::rma) fn read<T>(&self, read: impl FnOnce(&EngineState) -> T) -> Result<T> {
        self.shared().map(|shared| read(&shared.lock().state))
    }

    /// Calls `change` under the lock, then does the work that it has left.
    pub(in crate::rma) fn change<T>(
        &self,
        change: impl FnOnce(&mut EngineState) -> T,
    ) -> Result<T> {
        self.shared().map(|shared| shared.change(false, change).1)
    }

    /// Makes progress, then is as [`change`](Self::change). Also says whether anything happened.
    pub(in crate::rma) fn progress<T>(
        &self,
        then: impl FnOnce(&mut EngineState) -> T,
    ) -> Result<(bool, T)> {
        self.shared().map(|shared| shared.change(true, then))
    }

    /// Makes progress until `ready` gives something, or `limit` has passed.
    pub(in crate::rma) fn wait_for<T>(
        &self,
        limit: Duration,
        ready: impl FnMut(&mut EngineState) -> Option<T>,
    ) -> Result<Option<T>> {
        self.shared()
            .map(|shared| shared.wait_for(Instant::now().checked_add(limit), ready))
    }

    /// Lets peers ask about a segment, until it is destroyed.
    pub(in crate::rma) fn expose(&self, segment: &Arc<WeakSegment>) -> Result<()> {
        self.change(|state| state.expose(segment))?;
        if !segment.add_exposure(&self.exposure) {
            self.exposure.withdraw(segment.id());
        }
        Ok(())
    }

    /// Ends every transfer, hangs up on every peer, and stops the thread.
    pub(in crate::rma) fn close(&self) {
        let Ok(shared) = self.shared() else {
            return;
        };
        shared.change(false, EngineState::begin_to_close);
        // Above all, the sender of a notice that has been taken must hear that it was.
        shared.wait_for(Some(Instant::now() + GRACE), |state| {
            state.is_flushed().then_some(())
        });
        shared.change(false, EngineState::close);
        shared.wake_thread();
        let thread = lock(&self.thread).take();
        thread.into_iter().for_each(Thread::join);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A forked child would destroy its parent's queues, and has not its thread.
        if self.domain.is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.thread));
        }
        self.close();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.shared) };
    }
}
