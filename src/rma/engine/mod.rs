//! The queues of one team, and the progress of all that is in them. It runs under the team's lock.
//!
//! Every request is signalled, and a connection completes in order, so each link keeps its
//! requests in a plain queue. Dropping a link stops the NIC at once: that is how a failure frees
//! memory without waiting for the peer.

mod datagram;
mod issue;
mod job;
mod link;
mod pool;
mod serve;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::datagram::Datagrams;
use self::job::Job;
pub(super) use self::job::{Leg, Path};
use self::link::{Link, LinkId, Sent, Tag};
use self::pool::Pool;
use super::queue::{Address, Completion, CompletionQueue, Port, PortChoice};
use super::segment::Gate;
use super::team::never_published;
use super::wire::garbled;
use super::{NicSet, TeamOptions, TeamStats};
use crate::{Domain, Error, ErrorKind, Nic, Result};

/// How often links are checked for silence.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// Bounds one call's work while peers keep sending.
const POLLS: usize = 64;

/// One NIC's share of a team.
struct Rail {
    port: Port,
    completions: Arc<CompletionQueue>,
}

// Queue pairs are dropped before the memory that they use.
pub(super) struct Engine {
    links: BTreeMap<LinkId, Link>,
    datagrams: Datagrams,
    rails: BTreeMap<Nic, Rail>,
    /// By rank: why there is no connection to it.
    failures: Vec<Option<Error>>,
    links_made: u32,
    /// Links with requests that are yet to be posted.
    unrung: Vec<LinkId>,
    /// Links whose peer waits to be served.
    needy: VecDeque<LinkId>,
    exposed: HashMap<u64, Arc<Gate>>,
    jobs: HashMap<u64, Job>,
    /// Jobs with more to post, oldest first.
    backlog: Vec<u64>,
    jobs_made: u64,
    max_jobs: usize,
    /// Something has happened that may let the backlog move.
    stirred: bool,
    timeout: Duration,
    next_tick: Instant,
    pool: Pool,
    pub(super) stats: TeamStats,
}

impl Engine {
    pub(super) fn new(domain: &Domain, size: u32, options: &TeamOptions) -> Result<Self> {
        let rails = open_rails(domain, size, options)?;
        let nics: Vec<_> = rails.keys().copied().collect();
        let receives = nics.len() * (size as usize * link::RECEIVE_BYTES + datagram::RECEIVE_BYTES);
        let mut pool = Pool::new(domain, &nics, options.bounce_bytes, receives)?;
        Ok(Self {
            links: BTreeMap::new(),
            datagrams: Datagrams::new(&rails, size, &mut pool)?,
            rails,
            failures: vec![Some(never_published()); size as usize],
            links_made: 0,
            unrung: Vec::new(),
            needy: VecDeque::new(),
            exposed: HashMap::new(),
            jobs: HashMap::new(),
            backlog: Vec::new(),
            jobs_made: 0,
            max_jobs: options.max_transfers,
            stirred: false,
            timeout: domain.settings().peer_timeout,
            next_tick: Instant::now(),
            pool,
            stats: TeamStats::default(),
        })
    }

    pub(super) fn nics(&self) -> NicSet {
        NicSet::of(self.rails.keys().copied())
    }

    pub(super) fn is_connected(&self, rank: u32) -> bool {
        self.failures[rank as usize].is_none()
    }

    /// Replaces the links to a rank, and gives the address of each new one.
    pub(super) fn open_links(&mut self, rank: u32, nics: NicSet) -> Result<Vec<Address>> {
        let cause = format!("the connection to rank {rank} had failed at its end");
        self.fail(rank, Error::new(ErrorKind::Peer, libc::ECONNRESET, cause));
        let open = |nic| {
            self.links_made += 1;
            let id = LinkId { rank, nic };
            let link = Link::new(
                id,
                self.links_made,
                &self.rails[&nic],
                self.timeout,
                &mut self.pool,
            )?;
            Ok(self.links.entry(id).or_insert(link).queue.address())
        };
        nics.nics().map(open).collect()
    }

    pub(super) fn connect_links(&mut self, rank: u32, ends: &[Address]) -> Result<()> {
        let links = self.links.range(LinkId::all_of(rank));
        if links.clone().count() != ends.len() {
            return Err(garbled());
        }
        for ((_, link), end) in links.zip(ends) {
            let connected = link.queue.connect(end);
            connected.map_err(|error| error.context(format_args!("connecting to rank {rank}")))?;
        }
        self.failures[rank as usize] = None;
        Ok(())
    }

    /// Closes every link to a rank, and ends what was on them.
    pub(super) fn fail(&mut self, rank: u32, error: Error) {
        let ids: Vec<_> = self
            .links
            .range(LinkId::all_of(rank))
            .map(|(&id, _)| id)
            .collect();
        for id in ids {
            let Some(link) = self.links.remove(&id) else {
                continue;
            };
            for sent in link.close(&mut self.pool) {
                match sent {
                    Sent::Chunk(chunk) => self.end_chunk(id.nic, chunk, Err(error.clone())),
                    Sent::Service(service) => self.pool.give(service.buffer),
                    Sent::Message => {}
                }
            }
        }
        self.failures[rank as usize] = Some(error);
        self.stirred = true;
    }

    /// Says whether anything happened.
    pub(super) fn progress(&mut self) -> bool {
        let (mut moved, mut drained) = (false, true);
        for nic in self.nics().nics() {
            let (any, all) = self.poll(nic);
            (moved, drained) = (moved | any, drained & all);
        }
        // An answer that has come, but has not been polled, is not silence.
        if drained && !self.links.is_empty() {
            self.end_silent_links();
        }
        if std::mem::take(&mut self.stirred) {
            self.serve();
            let mut backlog = std::mem::take(&mut self.backlog);
            backlog.retain(|&job| !self.issue(job));
            self.backlog = backlog;
        }
        self.ring();
        moved
    }

    /// Says whether there were any completions, and whether it took them all.
    fn poll(&mut self, nic: Nic) -> (bool, bool) {
        let mut room = [Completion::default(); 16];
        for round in 0..POLLS {
            match self.rails[&nic].completions.poll(&mut room) {
                Ok([]) => return (round > 0, true),
                Ok(completions) => completions
                    .iter()
                    .for_each(|completion| self.complete(nic, completion)),
                Err(error) => {
                    (0..self.failures.len() as u32).for_each(|rank| self.fail(rank, error.clone()));
                    return (false, true);
                }
            }
        }
        (true, false)
    }

    fn complete(&mut self, nic: Nic, completion: &Completion) {
        self.stirred = true;
        let outcome = self.rails[&nic].completions.check(completion);
        let tag = Tag::from_id(completion.id());
        let Some(rank) = tag.rank else {
            return self.complete_datagram(nic, tag.receive, outcome.map(|()| completion));
        };
        let id = LinkId { rank, nic };
        let Some(link) = self
            .links
            .get_mut(&id)
            .filter(|link| link.tag.serial == tag.serial)
        else {
            return;
        };
        let handled = match (outcome, tag.receive) {
            // The request that broke the link has the better explanation.
            (Err(_), Some(_)) if !link.sent.is_empty() => Ok(()),
            (Err(error), _) if error.errno() == libc::EACCES => Err(Error::new(
                ErrorKind::Peer,
                libc::ESTALE,
                "it refused a key, so it has destroyed a segment or is exiting",
            )
            .remedy("publish again, which reconnects and shows what is left")),
            (Err(error), _) => Err(error),
            (Ok(()), Some(buffer)) => self.receive(id, buffer, completion),
            (Ok(()), None) => {
                match link.sent.pop() {
                    Some(Sent::Chunk(chunk)) => self.end_chunk(nic, chunk, Ok(())),
                    Some(Sent::Service(service)) => self.end_service(id, service),
                    Some(Sent::Message) | None => {}
                }
                Ok(())
            }
        };
        if let Err(error) = handled {
            self.lose(rank, error);
        }
    }

    fn lose(&mut self, rank: u32, error: Error) {
        let error = error.context(format_args!("lost the connection to rank {rank}"));
        log::info!("{error}");
        self.fail(rank, error);
    }

    fn end_silent_links(&mut self) {
        let (now, timeout) = (Instant::now(), self.timeout);
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + CLOCK_TICK;
        let silent = |(id, link): (&LinkId, &Link)| {
            let remedy = match () {
                () if link.sent.waited(now) > timeout => {
                    "check that it is running, or raise PINFOLD_PEER_TIMEOUT"
                }
                () if link.unanswered.waited(now) > timeout => {
                    "its segment is not registered, so it must call progress within PINFOLD_PEER_TIMEOUT"
                }
                () => return None,
            };
            let cause = format!("it has not answered on {} in {timeout:?}", id.nic);
            Some((
                id.rank,
                Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause).remedy(remedy),
            ))
        };
        for (rank, error) in self.links.iter().filter_map(silent).collect::<Vec<_>>() {
            self.lose(rank, error);
        }
    }

    /// Posts what has gathered, with one doorbell for many requests.
    fn ring(&mut self) {
        while let Some(id) = self.unrung.pop() {
            if let Some(Err(error)) = self.links.get_mut(&id).map(Link::ring) {
                self.lose(id.rank, error);
            }
        }
    }
}

fn open_rails(domain: &Domain, size: u32, options: &TeamOptions) -> Result<BTreeMap<Nic, Rail>> {
    let choice = PortChoice {
        port: options.port,
        gid_index: options.gid_index,
    };
    let is_named = !options.nics.is_empty();
    let nics = match is_named {
        true => options.nics.clone(),
        false => domain
            .nics()
            .filter(|&nic| domain.verbs(nic).is_ok())
            .collect(),
    };
    let (mut rails, mut down) = (BTreeMap::new(), None);
    for nic in nics {
        let pd = domain.verbs(nic)?;
        match Port::pick(&pd, choice) {
            Ok(port) => {
                let completions =
                    CompletionQueue::new(&pd, size * link::COMPLETIONS + datagram::COMPLETIONS)?;
                rails.insert(nic, Rail { port, completions });
            }
            Err(error) if !is_named && error.kind() == ErrorKind::Unavailable => {
                log::info!("leaving {nic} out of the team: {error}");
                down = Some(error);
            }
            Err(error) => return Err(error),
        }
    }
    down.filter(|_| rails.is_empty()).map_or(Ok(rails), Err)
}
