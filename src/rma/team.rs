//! A team: this rank's connections to the others.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::announcement::Announcement;
use super::describe::describe;
use super::endpoint::{Binding, Endpoint};
use super::engine::EngineState;
use super::errors::no_fabric;
use super::gather::AllGather;
use super::member::Member;
use super::nic_set::NicSet;
use super::notice::Notice;
use super::options::TeamOptions;
use super::publish::publish;
use super::remote::RemoteSegment;
use super::stats::TeamStats;
use crate::sys::sync::lock;
use crate::{Domain, Error, ErrorKind, Nic, Result};

const MOST_RANKS: u32 = 1 << 20;
const LONGEST_DATAGRAM: usize = 4096;

/// One rank's part in a group of processes. Clones share it.
///
/// Threads may share a team, and take turns at its queues. For queues of their own, give them
/// teams of their own, on the same domain.
#[derive(Clone)]
pub struct Team(Arc<Member>);

impl Team {
    /// Makes rank `rank` of `size`, on the NICs that the domain has now. The call is local: the
    /// first transfer with a peer connects to it. A process that belongs to no job is rank 0 of 1,
    /// and [adds](Self::add_peer) its peers.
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

    /// How many ranks its job has. Peers that are added do not count.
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
        let nics = self.0.bindings.nics(index)?;
        Ok(Endpoint::new(&self.0, index, nics))
    }

    /// Makes bound segments known to every rank. It is collective: each rank calls it, with any
    /// number of its own, none included. If it fails on one rank, it fails on all.
    ///
    /// What was published before stays so. Only what has changed since is sent.
    pub fn publish(&self, bindings: &[Binding<'_>], gather: &mut impl AllGather) -> Result<()> {
        self.publish_endpoints(self.endpoints_of(bindings), gather)
    }

    fn endpoints_of(&self, bindings: &[Binding<'_>]) -> Result<Vec<u32>> {
        bindings
            .iter()
            .map(|binding| binding.endpoint_in(self.0.team_id))
            .collect()
    }

    /// As [`publish`](Self::publish), by index. An error in `endpoints` is passed to the other ranks.
    pub(crate) fn publish_endpoints(
        &self,
        endpoints: Result<Vec<u32>>,
        gather: &mut dyn AllGather,
    ) -> Result<()> {
        publish(&self.0, endpoints, gather)
    }

    /// Publishes bound segments with no collective call. The bytes, which may travel any way, have
    /// this team's address and all its published segments, for a peer to [add](Self::add_peer).
    ///
    /// Whoever has them can read and write those segments, and any that this team publishes later.
    pub fn export(&self, bindings: &[Binding<'_>]) -> Result<Vec<u8>> {
        self.export_endpoints(&self.endpoints_of(bindings)?)
    }

    /// As [`export`](Self::export), by index.
    pub(crate) fn export_endpoints(&self, endpoints: &[u32]) -> Result<Vec<u8>> {
        self.check_has_fabric()?;
        let (announced, own) = describe(&self.0, endpoints)?;
        let bytes = announced.export();
        self.0.directory.update_own(announced, &own);
        Ok(bytes)
    }

    /// Adds the peer that has [exported](Self::export) these bytes, or updates it, and gives its rank
    /// in this team. The call is local, and the peer need not add this team.
    ///
    /// New peers get ranks from [`size`](Self::size) up, of which none is used twice. A process that
    /// has restarted is a new peer. Bytes that are older than a peer's last change nothing.
    ///
    /// # Errors
    /// `EINVAL` for bytes of anything else, `EBADMSG` for damaged ones, and `ESTALE` for those of a
    /// team that a later one of its [name](TeamOptions::name) has replaced.
    pub fn add_peer(&self, bytes: &[u8]) -> Result<u32> {
        let announced = Announcement::import(bytes)?;
        self.check_has_fabric()?;
        self.0.check_fabric(&announced)?;
        let (rank, replaced) = self.0.directory.add(announced)?;
        if let Some(replaced) = replaced {
            self.0.engine.change(|engine| engine.hang_up_on(replaced))?;
        }
        Ok(rank)
    }

    /// Forgets a peer, and hangs up on it. Transfers with it end at once, with `ESTALE`.
    ///
    /// It can still connect to this team. A rank of the job comes back with the next publish.
    pub fn remove_peer(&self, rank: u32) -> Result<()> {
        self.check_usable()?;
        let peer = self.0.directory.remove(rank)?;
        if rank < self.size() {
            lock(&self.0.last_publish).take();
        }
        self.0.engine.change(|engine| engine.hang_up_on(peer))
    }

    /// Looks up the segment that a rank has published on one of its endpoints. If there is none,
    /// the error names the step that was missing at its last publish or export.
    pub fn remote(&self, rank: u32, endpoint: u32) -> Result<RemoteSegment> {
        self.check_usable()?;
        if rank == self.rank() {
            self.0.bindings.check_published(endpoint)?;
        }
        self.0.directory.look_up(rank, endpoint)
    }

    /// Advances transfers. It does not wait, and says whether anything happened. A target need not
    /// call it, since the team's thread serves its peers.
    pub fn progress(&self) -> Result<bool> {
        self.0.engine.progress(|_| ()).map(|(moved, ())| moved)
    }

    /// Waits up to `limit` for a [notice](super::Batch::notify).
    pub fn receive_notice(&self, limit: Duration) -> Result<Option<Notice>> {
        self.receive_notice_within(usize::MAX, limit)
    }

    /// A notice that is longer than `room` is an error, and stays for the next call.
    pub(crate) fn receive_notice_within(
        &self,
        room: usize,
        limit: Duration,
    ) -> Result<Option<Notice>> {
        let taken = self
            .0
            .engine
            .wait_for(limit, |engine| engine.take_notice(room))?;
        Ok(taken.transpose()?.map(|(sender, bytes)| Notice {
            rank: self.0.directory.rank_of(sender),
            bytes,
        }))
    }

    /// A descriptor for `poll` or an event loop. It is readable while
    /// [`receive_notice`](Self::receive_notice), [`receive`](Self::receive) or
    /// [`next_ended`](Self::next_ended) has something to give.
    ///
    /// It is an eventfd. Reading it is not needed, and clears it until something more comes. From this
    /// call on, the team's thread drives every transfer to its end.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.engine.descriptor()
    }

    /// The [id](super::Transfer::id) of a non-blocking transfer that has ended, and whose outcome has
    /// not been asked for. Each is given once. It does not wait.
    pub fn next_ended(&self) -> Result<Option<u64>> {
        match self.0.engine.change(EngineState::next_ended)? {
            None => self
                .0
                .engine
                .progress(EngineState::next_ended)
                .map(|(_, id)| id),
            found => Ok(found),
        }
    }

    /// The longest datagram that every rank can take.
    pub fn max_datagram(&self) -> Result<usize> {
        self.check_usable()?;
        self.0.directory.check_started().map(|()| LONGEST_DATAGRAM)
    }

    /// Sends a datagram, which may be lost or overtaken. `EAGAIN` means that the queue is full.
    pub fn send(&self, rank: u32, bytes: &[u8]) -> Result<()> {
        self.check_usable()?;
        let peer = self.0.directory.peer(rank)?;
        if bytes.len() > LONGEST_DATAGRAM {
            let cause = format!(
                "a datagram of {} bytes is past the limit of {LONGEST_DATAGRAM}",
                bytes.len()
            );
            return Err(Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause)
                .remedy("split it, or use a put"));
        }
        self.0
            .engine
            .progress(|engine| engine.send_datagram(&peer, bytes))?
            .1
    }

    /// Waits up to `limit` for a datagram, and gives its sender and its length. One that is longer
    /// than `room` is an error, and stays for the next call.
    pub fn receive(&self, room: &mut [u8], limit: Duration) -> Result<Option<(u32, usize)>> {
        self.max_datagram()?;
        let taken = self
            .0
            .engine
            .wait_for(limit, |engine| engine.take_datagram(room))?;
        Ok(taken
            .transpose()?
            .map(|(sender, len)| (self.0.directory.rank_of(sender), len)))
    }

    /// Ends every transfer at once with `ECANCELED`, hangs up on every peer, and stops the team's
    /// thread. Dropping its last handle, endpoint and transfer does the same.
    ///
    /// It gives datagrams and acknowledgements up to a second to leave.
    pub fn close(&self) {
        self.0.engine.close();
    }

    /// Reads the counters. In a forked child all are zero.
    pub fn stats(&self) -> TeamStats {
        self.0.engine.read(EngineState::stats).unwrap_or_default()
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        self.0.domain.check_usable()
    }

    fn check_has_fabric(&self) -> Result<()> {
        self.check_usable()?;
        self.0.engine.read(EngineState::check_open)??;
        (!self.0.nics.is_empty())
            .then_some(())
            .ok_or_else(no_fabric)
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
