//! A job is the engine's record of one transfer, from its start until its outcome is collected.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::part::Part;
use crate::{Error, ErrorKind, Result};

/// What a job is to do.
#[derive(Default)]
pub(in crate::rma) struct Plan {
    pub(in crate::rma) blocks: Vec<Part>,
    /// They leave once all the blocks have succeeded.
    pub(in crate::rma) notices: Vec<Part>,
}

struct Job {
    /// Parts and copies that have not ended. With none, nothing will touch its memory again.
    holds: usize,
    notices: Vec<Part>,
    error: Option<Error>,
    is_blocking: bool,
}

#[derive(Default)]
pub(super) struct Jobs {
    by_id: HashMap<u64, Job>,
    last_id: u64,
    limit: usize,
    /// Those whose notices are still to be sent.
    with_notices: usize,
    /// Non-blocking ones that have ended, and that the caller has not been told of.
    ended: BTreeSet<u64>,
    /// Parts that have no link.
    pub(super) unplaced: VecDeque<Part>,
    pub(super) has_news: bool,
}

impl Jobs {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    /// Gives the id of a job that will be launched.
    pub(super) fn admit(&mut self, is_blocking: bool) -> Result<u64> {
        if !is_blocking && self.by_id.len() >= self.limit {
            let cause = format!(
                "the team's queue is full, with {} transfers out",
                self.by_id.len()
            );
            return Err(Error::new(ErrorKind::Busy, libc::EAGAIN, cause)
                .remedy("wait for some, put more blocks in each, or raise max_transfers"));
        }
        self.last_id += 1;
        let job = Job {
            holds: 1,
            notices: Vec::new(),
            error: None,
            is_blocking,
        };
        self.by_id.insert(self.last_id, job);
        Ok(self.last_id)
    }

    fn job(&mut self, id: u64) -> &mut Job {
        self.by_id.get_mut(&id).expect("a job outlives its holds")
    }

    /// `so_far` is how the blocks that stay in this rank went.
    pub(super) fn launch(&mut self, id: u64, plan: Plan, so_far: Result<()>) {
        self.with_notices += usize::from(!plan.notices.is_empty());
        self.job(id).notices = plan.notices;
        if so_far.is_ok() {
            self.start(id, plan.blocks);
        }
        self.end_hold(id, so_far);
    }

    fn start(&mut self, id: u64, parts: Vec<Part>) {
        self.job(id).holds += parts.len();
        self.unplaced
            .extend(parts.into_iter().map(|part| Part { job: id, ..part }));
    }

    /// For a copy, which uses the job's memory whatever becomes of its part.
    pub(super) fn hold(&mut self, id: u64) {
        self.job(id).holds += 1;
    }

    pub(super) fn end_hold(&mut self, id: u64, outcome: Result<()>) {
        let job = self.job(id);
        job.error = job.error.take().or(outcome.err());
        job.holds -= 1;
        if job.holds > 0 {
            return;
        }
        let (notices, has_failed) = (std::mem::take(&mut job.notices), job.error.is_some());
        let is_blocking = job.is_blocking;
        self.with_notices -= usize::from(!notices.is_empty());
        if !notices.is_empty() && !has_failed {
            return self.start(id, notices);
        }
        self.ended.extend((!is_blocking).then_some(id));
        self.has_news = true;
    }

    /// A job's outcome, once only, if it has ended.
    pub(super) fn collect(&mut self, id: u64) -> Option<Result<()>> {
        self.by_id.get(&id).filter(|job| job.holds == 0)?;
        self.ended.remove(&id);
        Some(self.by_id.remove(&id)?.error.map_or(Ok(()), Err))
    }

    pub(super) fn next_ended(&mut self) -> Option<u64> {
        self.ended.pop_first()
    }

    pub(super) fn any_has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn any_has_notices(&self) -> bool {
        self.with_notices > 0
    }
}
