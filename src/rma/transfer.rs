//! A batch in flight.

use super::plan::Plan;
use super::{Batch, Endpoint, Team};
use crate::Result;

/// A batch that has started. Dropping it waits for it, and discards its outcome.
#[derive(Debug)]
#[must_use = "dropping a transfer waits for it, and hides its error"]
pub struct Transfer {
    team: Team,
    job: u64,
    outcome: Option<Result<()>>,
}

impl Transfer {
    /// `may_refuse`: whether it counts against the team's queue.
    ///
    /// # Safety
    /// The result must not be leaked, nor outlive the batch's lifetime.
    pub(super) unsafe fn start(
        endpoint: &Endpoint,
        batch: Batch<'_>,
        may_refuse: bool,
    ) -> Result<Self> {
        let team = endpoint.team.clone();
        let mut plan = Plan::new(endpoint, batch)?;
        let job = team.engine()?.admit(may_refuse)?;
        let copied = plan.copy_own();
        team.engine()?.launch(job, plan.legs, copied);
        Ok(Self {
            team,
            job,
            outcome: None,
        })
    }

    /// Makes progress, and says whether the transfer has completed. An error has ended it too.
    pub fn test(&mut self) -> Result<bool> {
        if self.outcome.is_none() {
            let mut engine = self.team.engine()?;
            engine.progress();
            self.outcome = engine.collect(self.job);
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
            self.outcome = self.team.wait_for(None, |engine| engine.collect(job))?;
        }
        self.outcome.clone().unwrap_or(Ok(()))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
