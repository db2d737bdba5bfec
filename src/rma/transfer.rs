//! A batch in flight.

use std::sync::Arc;

use super::batch::Batch;
use super::member::Member;
use super::nic_set::NicSet;
use super::prepare::Prepared;
use crate::Result;

/// A batch that has started. Dropping it waits for it, and discards its outcome.
#[derive(Debug)]
#[must_use = "dropping a transfer waits for it, and hides its error"]
pub struct Transfer {
    member: Arc<Member>,
    job: u64,
    outcome: Option<Result<()>>,
}

impl Transfer {
    /// `nics` are the endpoint's. `may_refuse`: whether the team's `max_transfers` applies.
    ///
    /// # Safety
    /// The result must not be leaked, nor outlive the batch's lifetime.
    pub(super) unsafe fn start(
        member: &Arc<Member>,
        nics: NicSet,
        batch: Batch<'_>,
        may_refuse: bool,
    ) -> Result<Self> {
        let mut prepared = Prepared::new(member, nics, batch)?;
        let job = member.engine.change(|engine| engine.admit(may_refuse))??;
        let copied = prepared.copy_own();
        let (blocks, keep_alive) = prepared.into_remote();
        // Made before the launch, so that unwinding waits for the NIC too.
        let transfer = Self {
            member: Arc::clone(member),
            job,
            outcome: None,
        };
        member
            .engine
            .change(|engine| engine.launch(job, blocks, keep_alive, copied))?;
        Ok(transfer)
    }

    /// Makes progress, and says whether the transfer has completed. An error has ended it too.
    pub fn test(&mut self) -> Result<bool> {
        if self.outcome.is_none() {
            (_, self.outcome) = self
                .member
                .engine
                .progress(|engine| engine.collect(self.job))?;
        }
        Ok(self.outcome.clone().transpose()?.is_some())
    }

    /// Waits until a put's bytes are visible at the target, and a get's are here.
    ///
    /// After an error, any part of the bytes may have moved. Either way its memory is free again.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let job = self.job;
        if self.outcome.is_none() {
            self.outcome = self
                .member
                .engine
                .wait_for(None, |engine| engine.collect(job))?;
        }
        self.outcome.clone().unwrap_or(Ok(()))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
