//! A transfer's books, from its start until its outcome is collected.

use super::Engine;
use super::link::LinkId;
use super::pool::Buffer;
use crate::rma::NicSet;
use crate::rma::batch::Block;
use crate::rma::queue::Remote;
use crate::space::Bytes;
use crate::{Error, ErrorKind, Lease, Nic, Result};

/// How a block's bytes travel.
pub(in crate::rma) enum Path {
    /// Straight, with the keys of its slot.
    Slot,
    /// Straight, with a key for each of the leg's NICs.
    Leased { lkeys: Vec<u64>, _lease: Lease },
    /// Through this rank's bounce buffers.
    Bounced,
    /// Through those of both ranks.
    Served,
}

/// A block that goes to another rank.
pub(in crate::rma) struct Leg {
    pub(in crate::rma) block: Block,
    pub(in crate::rma) nics: NicSet,
    pub(in crate::rma) path: Path,
}

#[derive(Default)]
pub(super) struct Job {
    pub(super) legs: Vec<Leg>,
    /// The next leg to post, the bytes of it that are, and in how many chunks.
    pub(super) leg: usize,
    pub(super) done: usize,
    pub(super) chunks: usize,
    /// A byte to read on each link whose writes may still be on their way to memory.
    pub(super) read_backs: Vec<(LinkId, Remote)>,
    pub(super) outstanding: usize,
    /// Nothing more will be posted.
    pub(super) is_issued: bool,
    pub(super) error: Option<Error>,
}

/// The part of a job that one work request moves.
pub(super) struct Chunk {
    pub(super) job: u64,
    /// Zero for a read-back.
    pub(super) len: usize,
    pub(super) buffer: Option<Buffer>,
    /// Where a bounced get's bytes belong.
    pub(super) sink: Option<Bytes>,
}

impl Job {
    fn has_ended(&self) -> bool {
        self.is_issued && self.outstanding == 0
    }

    /// Lets go of the memory, once the NIC has.
    pub(super) fn settle(&mut self) {
        if self.has_ended() {
            self.legs = Vec::new();
        }
    }
}

impl Engine {
    /// Takes a place in the queue for a job that will be launched.
    pub(in crate::rma) fn admit(&mut self, may_refuse: bool) -> Result<u64> {
        if may_refuse && self.jobs.len() >= self.max_jobs {
            let cause = format!(
                "the team's queue is full, with {} transfers out",
                self.jobs.len()
            );
            return Err(Error::new(ErrorKind::Busy, libc::EAGAIN, cause)
                .remedy("wait for some, put more blocks in each, or raise max_transfers"));
        }
        self.jobs_made += 1;
        self.jobs.insert(self.jobs_made, Job::default());
        Ok(self.jobs_made)
    }

    /// `copied` is how the blocks that stay in this rank went.
    pub(in crate::rma) fn launch(&mut self, id: u64, legs: Vec<Leg>, copied: Result<u64>) {
        self.stats.local_bytes += copied.as_ref().unwrap_or(&0);
        self.jobs.insert(
            id,
            Job {
                legs,
                error: copied.err(),
                ..Job::default()
            },
        );
        if !self.issue(id) {
            self.backlog.push(id);
        }
        self.ring();
    }

    /// A job's outcome, once only, if it has ended.
    pub(in crate::rma) fn collect(&mut self, id: u64) -> Option<Result<()>> {
        self.jobs.get(&id).filter(|job| job.has_ended())?;
        let error = self.jobs.remove(&id)?.error;
        self.stats.failed_transfers += u64::from(error.is_some());
        Some(error.map_or(Ok(()), Err))
    }

    pub(super) fn end_chunk(&mut self, nic: Nic, chunk: Chunk, mut outcome: Result<()>) {
        if let (Ok(()), Some(sink), Some(buffer)) = (&outcome, chunk.sink, &chunk.buffer) {
            // SAFETY: the job's leg vouches for the sink, and the NIC is done with the buffer.
            outcome = unsafe { sink.copy_from(buffer.part(0, chunk.len)) };
        }
        match (&outcome, &chunk.buffer) {
            (Err(_), _) => {}
            _ if chunk.len == 0 => self.stats.read_backs += 1,
            (_, Some(_)) => self.stats.bounced_bytes += chunk.len as u64,
            (_, None) => self.stats.count_zero_copy(nic, chunk.len),
        }
        if let Some(buffer) = chunk.buffer {
            self.pool.give(buffer);
        }
        let job = self
            .jobs
            .get_mut(&chunk.job)
            .expect("a job outlives its chunks");
        job.outstanding -= 1;
        job.error = job.error.take().or(outcome.err());
        job.settle();
    }
}
