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
mod progress;
mod rail;
mod serve;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::datagram::Datagrams;
use self::job::Job;
pub(super) use self::job::{Leg, Path};
use self::link::{Link, LinkId, Sent};
use self::pool::Pool;
use self::rail::{Rail, open_rails};
use super::queue::Address;
use super::segment::Gate;
use super::settings::Settings;
use super::team::never_published;
use super::wire::garbled;
use super::{NicSet, TeamOptions, TeamStats};
use crate::{Domain, Error, ErrorKind, Nic, Result};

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
            timeout: Settings::resolve(domain.config()).peer_timeout,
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
}
