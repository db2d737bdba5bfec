//! A batch in flight.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::batch::Batch;
use super::member::Member;
use super::nic_set::NicSet;
use super::prepare::{KeepAlive, Prepared};
use crate::Result;

/// A batch that has started. Dropping it waits for it, and discards its outcome.
#[must_use = "dropping a transfer waits for it, and hides its error"]
pub struct Transfer {
    member: Arc<Member>,
    job: u64,
    outcome: Option<Result<()>>,
    /// Dropped with the outcome. The lock is never taken: it only makes the transfer `Sync`.
    keep_alive: Mutex<KeepAlive>,
}

impl Transfer {
    /// `nics` are the endpoint's. The team's `max_transfers` does not apply to one that `is_blocking`.
    ///
    /// # Safety
    /// The result must not be leaked, nor outlive the batch's lifetime.
    pub(super) unsafe fn start(
        member: &Arc<Member>,
        nics: NicSet,
        batch: Batch<'_>,
        is_blocking: bool,
    ) -> Result<Self> {
        let mut prepared = Prepared::new(member, nics, batch)?;
        let job = member.engine.change(|engine| engine.admit(is_blocking))??;
        let copied = prepared.copy_own();
        let (plan, keep_alive) = prepared.into_plan();
        // Made before the launch, so that unwinding waits for the NIC too.
        let transfer = Self {
            member: Arc::clone(member),
            job,
            outcome: None,
            keep_alive: Mutex::new(keep_alive),
        };
        member
            .engine
            .change(|engine| engine.launch(job, plan, copied))?;
        Ok(transfer)
    }

    /// Tells it from its team's other transfers, as in [`Team::next_ended`](super::Team::next_ended).
    /// It is never 0.
    pub fn id(&self) -> u64 {
        self.job
    }

    /// Makes progress, and says whether the transfer has completed. An error has ended it too.
    pub fn test(&mut self) -> Result<bool> {
        if self.outcome.is_none() {
            (_, self.outcome) = self
                .member
                .engine
                .progress(|engine| engine.collect(self.job))?;
        }
        self.has_ended()
    }

    /// Waits until a put's bytes are visible at the target, and a get's are here.
    ///
    /// After an error, any part of the bytes may have moved. Either way its memory is free again.
    /// Over a socket some may still arrive, until the target removes this peer or destroys the segment.
    pub fn wait(mut self) -> Result<()> {
        self.wait_timeout(Duration::MAX).map(drop)
    }

    /// As [`test`](Self::test), but it waits up to `limit`. After that the transfer goes on.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<bool> {
        if self.outcome.is_none() {
            self.outcome =
                (self.member.engine).wait_for(limit, |engine| engine.collect(self.job))?;
        }
        self.has_ended()
    }

    fn has_ended(&mut self) -> Result<bool> {
        if self.outcome.is_some() {
            self.keep_alive = Mutex::default();
        }
        Ok(self.outcome.clone().transpose()?.is_some())
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (out.debug_struct("Transfer").field("id", &self.job))
            .field("outcome", &self.outcome)
            .finish_non_exhaustive()
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.wait_timeout(Duration::MAX);
    }
}
