//! A team: this rank's connections to the others.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bindings::EndpointState;
use super::endpoint::{Binding, Endpoint};
use super::engine::EngineState;
use super::gather::AllGather;
use super::member::Member;
use super::nic_set::NicSet;
use super::options::TeamOptions;
use super::publish::publish;
use super::remote::RemoteSegment;
use super::stats::TeamStats;
use crate::{Domain, Error, Nic, Result};

/// Publishing gathers an address for every pair of ranks.
const MOST_RANKS: u32 = 1 << 14;

/// One rank's part in a group of processes. Clones share it.
///
/// Threads may share a team, and take turns at its queues. For queues of their own, give them
/// teams of their own, on the same domain.
#[derive(Clone)]
pub struct Team(Arc<Member>);

impl Team {
    /// Makes rank `rank` of `size`, on the NICs that the domain has now. The call is local: the
    /// first [`publish`](Self::publish) connects.
    ///
    /// A NIC talks to the NIC of the same number in each peer's domain.
    pub fn new(domain: &Domain, rank: u32, size: u32, options: &TeamOptions) -> Result<Self> {
        domain.check_usable()?;
        if rank >= size || size > MOST_RANKS {
            return Err(
                Error::invalid(format!("there can be no rank {rank} of {size}")).remedy(format!(
                    "ranks count from 0, and a team has 1 to {MOST_RANKS}"
                )),
            );
        }
        Member::new(domain, rank, size, options).map(|member| Self(Arc::new(member)))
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
        Ok(Endpoint::new(team, team.bindings.add(nics), nics))
    }

    /// An endpoint that was made earlier.
    pub(crate) fn endpoint_at(&self, index: u32) -> Result<Endpoint> {
        self.check_usable()?;
        let nics = self.0.bindings.read(index, EndpointState::nics)?;
        Ok(Endpoint::new(&self.0, index, nics))
    }

    /// Makes bound segments known to every rank. It is collective: each rank calls it, with any
    /// number of its own, none included. If it fails on one rank, it fails on all.
    ///
    /// What was published before stays so. Peers learn which of those have been destroyed, and
    /// connections that have failed are made anew.
    pub fn publish(&self, bindings: &[Binding<'_>], gather: &mut impl AllGather) -> Result<()> {
        let endpoints = bindings
            .iter()
            .map(|binding| binding.endpoint_in(self.0.team_id));
        self.publish_endpoints(endpoints.collect(), gather)
    }

    /// As [`publish`](Self::publish), by index. An error in `endpoints` is passed to the other ranks.
    pub(crate) fn publish_endpoints(
        &self,
        endpoints: Result<Vec<u32>>,
        gather: &mut dyn AllGather,
    ) -> Result<()> {
        publish(&self.0, endpoints, gather)
    }

    /// Looks up the segment that a rank has published on one of its endpoints. If there is none,
    /// the error names the step that was missing at the last publish.
    pub fn remote(&self, rank: u32, endpoint: u32) -> Result<RemoteSegment> {
        self.check_rank(rank)?;
        if rank == self.rank() {
            let status = self
                .0
                .bindings
                .read(endpoint, |state| state.status(false).map(drop))?;
            status.published(rank, endpoint)?;
        }
        self.0.directory.look_up(rank, endpoint)
    }

    /// Advances transfers, takes in datagrams, and serves peers that use this rank's unregistered
    /// segments. It does not wait, and says whether anything happened.
    pub fn progress(&self) -> Result<bool> {
        self.0.engine.progress(|_| ()).map(|(moved, ())| moved)
    }

    /// The longest datagram that every rank can take: the least of their MTUs.
    pub fn max_datagram(&self) -> Result<usize> {
        self.0.engine.read(EngineState::max_datagram)?
    }

    /// Sends a datagram, which may be lost or overtaken. `EAGAIN` means that the queue is full.
    pub fn send(&self, rank: u32, bytes: &[u8]) -> Result<()> {
        self.check_rank(rank)?;
        let send = |engine: &mut EngineState| engine.send_datagram(self.rank(), rank, bytes);
        self.0.engine.progress(send)?.1
    }

    /// Waits up to `limit` for a datagram, and gives its sender and its length. One that is longer
    /// than `room` is an error, and stays for the next call.
    pub fn receive(&self, room: &mut [u8], limit: Duration) -> Result<Option<(u32, usize)>> {
        let taken = self
            .0
            .engine
            .wait_for(Instant::now().checked_add(limit), |engine| {
                engine.datagrams().take(room)
            })?;
        taken.transpose()
    }

    /// Reads the counters. In a forked child all are zero.
    pub fn stats(&self) -> TeamStats {
        self.0.engine.read(EngineState::stats).unwrap_or_default()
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
}

impl fmt::Debug for Team {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
