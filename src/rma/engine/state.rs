//! The engine's locked state, which passes completions and finished tasks to its parts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::datagram::{self, Datagrams};
use super::job::{Job, RemoteBlock};
use super::jobs::Jobs;
use super::link::{self, Chunk, Sent};
use super::links::Links;
use super::pool::Pool;
use super::rail::{Rail, open_rails};
use super::serve::{self, Server};
use super::tag::{LinkId, Tag};
use super::task::{KeepAlive, Resources, Task};
use crate::rma::errors::reconnected;
use crate::rma::nic_set::NicSet;
use crate::rma::options::TeamOptions;
use crate::rma::queue::{Address, Completion};
use crate::rma::segment::WeakSegment;
use crate::rma::stats::TeamStats;
use crate::space::Arena;
use crate::{Domain, Error, ErrorKind, Nic, Result};

/// Bounds one call's work while peers keep sending.
const POLLS: usize = 64;

// Queue pairs are dropped before the jobs whose memory they use.
pub(in crate::rma) struct EngineState {
    resources: Resources,
    datagrams: Datagrams,
    rails: BTreeMap<Nic, Rail>,
    server: Server,
    jobs: Jobs,
    /// A buffer or a queue entry has been freed, or a link has failed, so waiting work may move.
    should_retry: bool,
}

impl EngineState {
    /// Also gives the memory of the bounce buffers, which must be dropped after the state.
    pub(super) fn new(
        domain: &Domain,
        size: u32,
        options: &TeamOptions,
        peer_timeout: Duration,
    ) -> Result<(Self, Arena)> {
        let rails = open_rails(
            domain,
            size * link::COMPLETIONS + datagram::COMPLETIONS,
            options,
        )?;
        let nics: Vec<_> = rails.keys().copied().collect();
        let receives = nics.len() * (size as usize * link::RECEIVE_BYTES + datagram::RECEIVE_BYTES);
        let (mut pool, memory) = Pool::new(domain, &nics, options.bounce_bytes, receives)?;
        let state = Self {
            datagrams: Datagrams::new(&rails, size, &mut pool)?,
            resources: Resources {
                links: Links::new(size, peer_timeout),
                pool,
                tasks: VecDeque::new(),
                stats: TeamStats::default(),
            },
            rails,
            server: Server::default(),
            jobs: Jobs::new(options.max_transfers),
            should_retry: false,
        };
        Ok((state, memory))
    }

    pub(in crate::rma) fn nics(&self) -> NicSet {
        NicSet::of(self.rails.keys().copied())
    }

    /// The least of the rails', or zero if there are none.
    pub(in crate::rma) fn mtu(&self) -> usize {
        self.rails
            .values()
            .map(|rail| rail.port.mtu())
            .min()
            .unwrap_or(0)
    }

    pub(in crate::rma) fn stats(&self) -> TeamStats {
        self.resources.stats.clone()
    }

    pub(in crate::rma) fn datagrams(&mut self) -> &mut Datagrams {
        &mut self.datagrams
    }

    pub(in crate::rma) fn max_datagram(&self) -> Result<usize> {
        self.datagrams.max_len()
    }

    pub(in crate::rma) fn send_datagram(&mut self, from: u32, to: u32, bytes: &[u8]) -> Result<()> {
        self.datagrams
            .send(from, to, bytes, &mut self.resources.pool)
    }

    /// Sets the segments that peers may ask this rank to copy to and from.
    pub(in crate::rma) fn expose<'a>(
        &mut self,
        segments: impl Iterator<Item = &'a Arc<WeakSegment>>,
    ) {
        self.server.expose(segments);
    }

    pub(in crate::rma) fn is_connected(&self, rank: u32) -> bool {
        self.resources.links.is_connected(rank)
    }

    /// Replaces the links to a rank, and gives the address of each new one.
    pub(in crate::rma) fn open_links(&mut self, rank: u32, nics: NicSet) -> Result<Vec<Address>> {
        self.close_links(rank, reconnected(rank));
        let Resources { links, pool, .. } = &mut self.resources;
        nics.nics()
            .map(|nic| links.open(LinkId { rank, nic }, &self.rails[&nic], pool))
            .collect()
    }

    pub(in crate::rma) fn connect_links(&mut self, rank: u32, ends: &[Address]) -> Result<()> {
        self.resources.links.connect(rank, ends)
    }

    /// Closes every link to a rank, and ends what was on them with this error.
    pub(in crate::rma) fn close_links(&mut self, rank: u32, error: Error) {
        let Resources { links, pool, .. } = &mut self.resources;
        for chunk in links.close(rank, error.clone(), pool) {
            self.end_chunk(chunk, Err(error.clone()));
        }
        self.should_retry = true;
    }

    /// Gives the id of a job that will be launched. `may_refuse`: whether the team's limit applies.
    pub(in crate::rma) fn admit(&mut self, may_refuse: bool) -> Result<u64> {
        self.jobs.admit(may_refuse)
    }

    /// `copied` is how the blocks that stay in this rank went.
    pub(in crate::rma) fn launch(
        &mut self,
        id: u64,
        blocks: Vec<RemoteBlock>,
        keep_alive: Option<KeepAlive>,
        copied: Result<u64>,
    ) {
        self.resources.stats.local_bytes += copied.as_ref().unwrap_or(&0);
        let job = Job::new(id, blocks, keep_alive, copied.err());
        self.jobs.launch(id, job, &mut self.resources);
    }

    /// A job's outcome, once only, if it has ended.
    pub(in crate::rma) fn collect(&mut self, id: u64) -> Option<Result<()>> {
        self.jobs.collect(id, &mut self.resources.stats)
    }

    /// The next task. With none left, waiting work is retried, and the NICs get what was enqueued.
    pub(super) fn next_task(&mut self) -> Option<Task> {
        if self.resources.tasks.is_empty() && std::mem::take(&mut self.should_retry) {
            self.server.start_services(&mut self.resources);
            self.jobs.issue_backlog(&mut self.resources);
        }
        if self.resources.tasks.is_empty()
            && let Err((rank, error)) = self.resources.links.post()
        {
            // This queues a log task, so the caller calls again and the other links get posted.
            self.lose_rank(rank, error);
        }
        self.resources.tasks.pop_front()
    }

    pub(super) fn end_task(&mut self, task: Task, outcome: Result<()>) {
        match task {
            Task::CopyIn {
                chunk,
                carrier,
                reservation,
                ..
            } => {
                let job = self.jobs.owner_of(&chunk);
                self.should_retry |=
                    !job.end_copy_in(chunk, carrier, reservation, outcome, &mut self.resources);
            }
            Task::CopyOut { chunk, .. } => self.end_chunk(chunk, outcome),
            Task::Serve {
                service,
                reservation,
                ..
            } => {
                serve::end_copy(service, reservation, outcome, &mut self.resources);
                self.should_retry = true;
            }
            Task::Release { job, .. } => self.jobs.end_release(job),
            Task::Log(..) => {}
        }
    }

    fn end_chunk(&mut self, chunk: Chunk, outcome: Result<()>) {
        self.jobs
            .owner_of(&chunk)
            .end_chunk(chunk, outcome, &mut self.resources);
        self.should_retry = true;
    }

    /// Takes completions and notices silent peers. Says whether there were any completions.
    pub(super) fn poll(&mut self) -> bool {
        let (mut moved, mut drained) = (false, true);
        for nic in self.nics().nics() {
            let (any, all) = self.poll_rail(nic);
            (moved, drained) = (moved | any, drained & all);
        }
        // An answer that has come, but has not been polled, is not silence.
        if drained {
            for (rank, error) in self.resources.links.silent_ranks() {
                self.lose_rank(rank, error);
            }
        }
        moved
    }

    /// Says whether there were any completions, and whether it took them all.
    fn poll_rail(&mut self, nic: Nic) -> (bool, bool) {
        let mut room = [Completion::default(); 16];
        for round in 0..POLLS {
            match self.rails[&nic].completions.poll(&mut room) {
                Ok([]) => return (round > 0, true),
                Ok(completions) => completions
                    .iter()
                    .for_each(|completion| self.complete(nic, completion)),
                Err(error) => {
                    (0..self.resources.links.ranks())
                        .for_each(|rank| self.close_links(rank, error.clone()));
                    return (false, true);
                }
            }
        }
        (true, false)
    }

    fn complete(&mut self, nic: Nic, completion: &Completion) {
        self.should_retry = true;
        let outcome = self.rails[&nic].completions.check(completion);
        let tag = Tag::from_id(completion.id());
        let Some(rank) = tag.rank else {
            let outcome = outcome.map(|()| completion);
            return self
                .datagrams
                .complete(nic, tag.receive, outcome, &mut self.resources);
        };
        let id = LinkId { rank, nic };
        let Some(link) = self
            .resources
            .links
            .get(id)
            .filter(|link| link.serial() == tag.serial)
        else {
            return;
        };
        let handled = match (outcome, tag.receive) {
            // The work request that broke the link has the better explanation.
            (Err(_), Some(_)) if link.has_sent() => Ok(()),
            (Err(error), _) if error.errno() == libc::EACCES => Err(Error::new(
                ErrorKind::Peer,
                libc::ESTALE,
                "it refused a key, so it has destroyed a segment, unmapped one or is exiting",
            )
            .remedy("publish again, which reconnects and shows what is left")),
            (Err(error), _) => Err(error),
            (Ok(()), Some(buffer)) => self.receive(id, buffer, completion),
            (Ok(()), None) => {
                match link.pop_sent() {
                    Some(Sent::Chunk(chunk)) => self.end_chunk(chunk, Ok(())),
                    Some(Sent::Service(service)) => {
                        self.server.end_exchange(id, service, &mut self.resources)
                    }
                    Some(Sent::Message) | None => {}
                }
                Ok(())
            }
        };
        if let Err(error) = handled {
            self.lose_rank(rank, error);
        }
    }

    /// Takes in a copy request or a reply.
    fn receive(&mut self, id: LinkId, buffer: usize, completion: &Completion) -> Result<()> {
        let Resources { links, pool, .. } = &mut self.resources;
        let message = links
            .at(id)
            .take_message(buffer, completion.received(), pool)?;
        let Some(errno) = completion.immediate() else {
            return self.server.accept(id, &message, links);
        };
        let chunk = links.at(id).pop_unanswered()?;
        self.end_chunk(chunk, serve::outcome_of_reply(id.rank, errno as i32));
        Ok(())
    }

    fn lose_rank(&mut self, rank: u32, error: Error) {
        let error = error.context(format_args!("lost the connection to rank {rank}"));
        self.resources
            .tasks
            .push_back(Task::Log(log::Level::Info, error.to_string()));
        self.close_links(rank, error);
    }
}
