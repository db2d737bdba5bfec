//! A team's jobs, from their start until their outcome is collected.

use std::collections::HashMap;

use super::job::Job;
use super::link::Chunk;
use super::task::Resources;
use crate::callback::in_callback;
use crate::rma::stats::TeamStats;
use crate::{Error, ErrorKind, Result};

pub(super) struct Jobs {
    by_id: HashMap<u64, Job>,
    /// Jobs with more to issue, oldest first.
    backlog: Vec<u64>,
    last_id: u64,
    limit: usize,
}

impl Jobs {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            by_id: HashMap::new(),
            backlog: Vec::new(),
            last_id: 0,
            limit,
        }
    }

    /// Gives the id of a job that will be launched.
    pub(super) fn admit(&mut self, may_refuse: bool) -> Result<u64> {
        if may_refuse && self.by_id.len() >= self.limit {
            let cause = format!(
                "the team's queue is full, with {} transfers out",
                self.by_id.len()
            );
            return Err(Error::new(ErrorKind::Busy, libc::EAGAIN, cause)
                .remedy("wait for some, put more blocks in each, or raise max_transfers"));
        }
        self.last_id += 1;
        self.by_id.insert(self.last_id, Job::default());
        Ok(self.last_id)
    }

    pub(super) fn launch(&mut self, id: u64, mut job: Job, resources: &mut Resources) {
        if !job.issue(resources) {
            self.backlog.push(id);
        }
        self.by_id.insert(id, job);
    }

    pub(super) fn issue_backlog(&mut self, resources: &mut Resources) {
        self.backlog.retain(|id| {
            self.by_id
                .get_mut(id)
                .is_some_and(|job| !job.issue(resources))
        });
    }

    pub(super) fn owner_of(&mut self, chunk: &Chunk) -> &mut Job {
        self.by_id
            .get_mut(&chunk.job)
            .expect("a job outlives its chunks")
    }

    pub(super) fn end_release(&mut self, id: u64) {
        self.by_id.entry(id).and_modify(Job::end_release);
    }

    /// A job's outcome, once only, if it has ended and its slots and leases are released.
    pub(super) fn collect(&mut self, id: u64, stats: &mut TeamStats) -> Option<Result<()>> {
        // A callback may be running as part of that very release.
        let is_over = |job: &&Job| job.has_ended() && (!job.is_releasing() || in_callback());
        self.by_id.get(&id).filter(is_over)?;
        let error = self.by_id.remove(&id)?.into_error();
        stats.failed_transfers += u64::from(error.is_some());
        Some(error.map_or(Ok(()), Err))
    }
}
