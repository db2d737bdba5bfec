//! A team: this rank's connections to the others.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::endpoint::Berth;
use super::engine::Engine;
use super::remote::Stage;
use super::{Endpoint, NicSet, RemoteSegment, TeamStats};
use crate::sys::sync::{lock, read_lock};
use crate::{Domain, Error, ErrorKind, Nic, Result};

/// Publishing gathers an address for every pair of ranks.
const MOST_RANKS: u32 = 1 << 14;
/// A waiter that has seen nothing for this long sleeps between polls.
const PATIENCE: Duration = Duration::from_millis(1);

/// How to make a [`Team`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TeamOptions {
    /// The NICs to connect through. By default, or with none, all RDMA devices whose link is up.
    pub nics: Vec<Nic>,
    /// The port of each. By default its first that is active.
    pub port: Option<u8>,
    /// The index in that port's GID table. By default the one most likely to be routable.
    pub gid_index: Option<u8>,
    /// The bytes of bounce buffers for puts and gets; at least 256 KiB. Default: 1 MiB.
    pub bounce_bytes: usize,
    /// How many non-blocking transfers may be out at once. Default: 16,384.
    pub max_transfers: usize,
}

impl Default for TeamOptions {
    fn default() -> Self {
        Self {
            nics: Vec::new(),
            port: None,
            gid_index: None,
            bounce_bytes: 1 << 20,
            max_transfers: 1 << 14,
        }
    }
}

/// One rank's part in a group of processes. Clones share it.
///
/// Threads may share a team, and take turns at its queues. For queues of their own, give them
/// teams of their own, on the same domain.
#[derive(Clone)]
pub struct Team(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) id: u64,
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) nics: NicSet,
    engine: ManuallyDrop<Mutex<Engine>>,
    pub(super) berths: Mutex<Vec<Berth>>,
    /// By rank and endpoint. Empty before the first publish.
    pub(super) directory: RwLock<Vec<Vec<Stage<RemoteSegment>>>>,
    pub(super) publishing: Mutex<()>,
    pub(super) domain: Domain,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child would destroy its parent's queues.
        if !self.domain.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.engine) };
        }
    }
}

impl Team {
    /// Makes rank `rank` of `size`, on the NICs that the domain has now. The call is local: the
    /// first [`publish`](Self::publish) connects.
    ///
    /// A NIC talks to the NIC of the same number in each peer's domain.
    pub fn new(domain: &Domain, rank: u32, size: u32, options: &TeamOptions) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        domain.check_usable()?;
        if rank >= size || size > MOST_RANKS {
            return Err(
                Error::invalid(format!("there can be no rank {rank} of {size}")).remedy(format!(
                    "ranks count from 0, and a team has 1 to {MOST_RANKS}"
                )),
            );
        }
        let engine = Engine::new(domain, size, options)?;
        Ok(Self(Arc::new(Shared {
            id: MADE.fetch_add(1, Relaxed),
            rank,
            size,
            nics: engine.nics(),
            engine: ManuallyDrop::new(Mutex::new(engine)),
            berths: Mutex::default(),
            directory: RwLock::default(),
            publishing: Mutex::default(),
            domain: domain.clone(),
        })))
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.0.size
    }

    /// Makes the next endpoint, on some of the team's NICs; with none named, on all.
    pub fn endpoint(&self, nics: &[Nic]) -> Result<Endpoint> {
        let team = &self.0;
        team.domain.check_usable()?;
        if let Some(nic) = nics.iter().find(|&&nic| !team.nics.has(nic)) {
            return Err(Error::invalid(format!("{nic} is not in this team"))
                .remedy(format!("choose from NICs {:?}", team.nics.numbers())));
        }
        let nics = if nics.is_empty() {
            team.nics
        } else {
            NicSet::of(nics.iter().copied())
        };
        let mut berths = lock(&team.berths);
        let index = berths.len() as u32;
        berths.push(Berth {
            nics,
            segment: None,
            is_published: false,
        });
        Ok(Endpoint {
            team: self.clone(),
            index,
            nics,
        })
    }

    /// An endpoint that was made earlier.
    pub(crate) fn endpoint_at(&self, index: u32) -> Result<Endpoint> {
        self.0.domain.check_usable()?;
        let berths = lock(&self.0.berths);
        let Berth { nics, .. } = *berths
            .get(index as usize)
            .ok_or_else(|| no_endpoint(self.rank(), index))?;
        Ok(Endpoint {
            team: self.clone(),
            index,
            nics,
        })
    }

    /// Looks up the segment that a rank has published on one of its endpoints. If there is none,
    /// the error names the step that was missing at the last publish.
    pub fn remote(&self, rank: u32, endpoint: u32) -> Result<RemoteSegment> {
        self.check_rank(rank)?;
        if rank == self.rank() {
            let berths = lock(&self.0.berths);
            let berth = berths
                .get(endpoint as usize)
                .ok_or_else(|| no_endpoint(rank, endpoint))?;
            berth.stage().published(rank, endpoint)?;
        }
        let directory = read_lock(&self.0.directory);
        let stages = directory.get(rank as usize).ok_or_else(never_published)?;
        let stage = stages
            .get(endpoint as usize)
            .ok_or_else(|| no_endpoint(rank, endpoint))?;
        stage.published(rank, endpoint).cloned()
    }

    /// Advances transfers, takes in datagrams, and serves peers that use this rank's unregistered
    /// segments. It does not wait, and says whether anything happened.
    pub fn progress(&self) -> Result<bool> {
        Ok(self.engine()?.progress())
    }

    /// The longest datagram that every rank can take: the least of their MTUs.
    pub fn max_datagram(&self) -> Result<usize> {
        self.engine()?.max_datagram()
    }

    /// Sends a datagram, which may be lost or overtaken. `EAGAIN` means that the queue is full.
    pub fn send(&self, rank: u32, bytes: &[u8]) -> Result<()> {
        self.check_rank(rank)?;
        self.engine()?.send_datagram(self.rank(), rank, bytes)
    }

    /// Waits up to `limit` for a datagram, and gives its sender and its length. One that is longer
    /// than `room` is an error, and stays for the next call.
    pub fn receive(&self, room: &mut [u8], limit: Duration) -> Result<Option<(u32, usize)>> {
        let taken = self.wait_for(Instant::now().checked_add(limit), |engine| {
            engine.take_datagram(room)
        })?;
        taken.transpose()
    }

    /// Reads the counters. In a forked child all are zero.
    pub fn stats(&self) -> TeamStats {
        self.engine()
            .map(|engine| engine.stats.clone())
            .unwrap_or_default()
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        self.0.domain.check_usable()
    }

    fn check_rank(&self, rank: u32) -> Result<()> {
        self.0.domain.check_usable()?;
        if rank < self.size() {
            return Ok(());
        }
        Err(Error::invalid(format!("there is no rank {rank}"))
            .remedy(format!("the last is {}", self.size() - 1)))
    }

    pub(super) fn engine(&self) -> Result<crate::sys::sync::Guard<'_, Engine>> {
        self.0.domain.check_usable().map(|()| lock(&self.0.engine))
    }

    /// Makes progress until `ready` gives something, or the deadline has passed.
    pub(super) fn wait_for<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut quiet_since = None;
        loop {
            let mut engine = self.engine()?;
            let moved = engine.progress();
            if let Some(found) = ready(&mut engine) {
                return Ok(Some(found));
            }
            drop(engine);
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            // A peer or a software NIC may need this core.
            match now - *quiet_since.get_or_insert(now) {
                _ if moved => quiet_since = None,
                quiet if quiet < PATIENCE => thread::yield_now(),
                quiet => thread::sleep((quiet / 8).min(PATIENCE)),
            }
        }
    }
}

pub(super) fn never_published() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        libc::ENOTCONN,
        "this team has not published yet",
    )
    .remedy("call publish or attach on every rank first, even on those with no segment")
}

fn no_endpoint(rank: u32, endpoint: u32) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        libc::ENXIO,
        format!("rank {rank} has no endpoint {endpoint}"),
    )
    .remedy("create it there, bind a segment to it, and publish that")
}

impl fmt::Debug for Team {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (out.debug_struct("Team").field("rank", &self.0.rank))
            .field("size", &self.0.size)
            .finish_non_exhaustive()
    }
}
