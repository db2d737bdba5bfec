//! Endpoints: where segments are bound, and transfers start.

use std::marker::PhantomData;
use std::sync::Arc;

use super::batch::Batch;
use super::gather::AllGather;
use super::kind::MemoryKind;
use super::local::{Sink, Source};
use super::member::Member;
use super::nic_set::NicSet;
use super::publish::publish;
use super::remote::RemoteSegment;
use super::segment::Segment;
use super::transfer::Transfer;
use crate::{Error, Nic, Result};

/// Some of a team's NICs, and a place for one segment. It lasts as long as its team.
#[derive(Clone, Debug)]
pub struct Endpoint {
    member: Arc<Member>,
    index: u32,
    nics: NicSet,
}

/// Proof that a live segment is bound to an endpoint, which [`Team::publish`](super::Team::publish) and
/// [`Team::export`](super::Team::export) ask for.
///
/// So a program that publishes an unbound or a destroyed segment does not compile.
#[derive(Clone, Copy, Debug)]
#[must_use = "peers cannot reach the segment until this is published"]
pub struct Binding<'a> {
    team: u64,
    endpoint: u32,
    segment: PhantomData<&'a Segment>,
}

impl Binding<'_> {
    pub(super) fn endpoint_in(&self, team: u64) -> Result<u32> {
        match self.team == team {
            true => Ok(self.endpoint),
            false => Err(Error::invalid("a segment is bound in another team")
                .remedy("bind it to an endpoint of this one")),
        }
    }
}

impl Endpoint {
    pub(super) fn new(member: &Arc<Member>, index: u32, nics: NicSet) -> Self {
        Self {
            member: Arc::clone(member),
            index,
            nics,
        }
    }

    /// Its number, by which peers look its segment up. They count from 0 on each rank.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its NICs.
    pub fn nics(&self) -> impl Iterator<Item = Nic> + use<> {
        self.nics.nics()
    }

    /// Binds a segment to it, until that is destroyed. A segment may be bound to several endpoints.
    pub fn bind<'a>(&self, segment: &'a Segment) -> Result<Binding<'a>> {
        let member = &self.member;
        member.domain.check_usable()?;
        if !segment.arena().domain.is(&member.domain) {
            return Err(Error::invalid("the segment belongs to another domain")
                .remedy("make its memory kind on the team's domain"));
        }
        member.bindings.bind(self.index, segment.weak())?;
        Ok(Binding {
            team: member.team_id,
            endpoint: self.index,
            segment: PhantomData,
        })
    }

    /// Allocates a segment, binds it and publishes it. It is collective, and counts as a
    /// [`publish`](super::Team::publish): if it fails on one rank, it fails on all.
    pub fn attach(
        &self,
        kind: &MemoryKind,
        len: usize,
        gather: &mut impl AllGather,
    ) -> Result<Segment> {
        let segment = kind
            .allocate(len)
            .and_then(|segment| self.bind(&segment).map(drop).map(|()| segment));
        let endpoints = segment
            .as_ref()
            .map(|_| vec![self.index])
            .map_err(Error::clone);
        publish(&self.member, endpoints, gather).and(segment)
    }

    /// Copies `from` to `offset` in a segment, and waits until it is visible there.
    pub fn put<'a>(
        &self,
        to: &RemoteSegment,
        offset: u64,
        from: impl Into<Source<'a>>,
    ) -> Result<()> {
        let mut batch = Batch::new();
        batch.put(to, offset, from)?;
        self.run(batch)
    }

    /// Fills `to` from `offset` in a segment, and waits for that.
    pub fn get<'a>(
        &self,
        from: &RemoteSegment,
        offset: u64,
        to: impl Into<Sink<'a>>,
    ) -> Result<()> {
        let mut batch = Batch::new();
        batch.get(from, offset, to)?;
        self.run(batch)
    }

    /// As [`put`](Self::put), and the segment's owner then gets a [notice](Batch::notify).
    pub fn put_and_notify<'a>(
        &self,
        to: &RemoteSegment,
        offset: u64,
        from: impl Into<Source<'a>>,
        notice: &[u8],
    ) -> Result<()> {
        let mut batch = Batch::new();
        batch.put(to, offset, from)?;
        batch.notify(to.rank(), notice)?;
        self.run(batch)
    }

    /// Runs one [`Batch::fetch_add`], and gives what the word was.
    pub fn fetch_add(&self, at: &RemoteSegment, offset: u64, value: u64) -> Result<u64> {
        let (mut old, mut batch) = ([0; 8], Batch::new());
        batch.fetch_add(at, offset, value, &mut old)?;
        self.run(batch).map(|()| u64::from_ne_bytes(old))
    }

    /// Runs one [`Batch::compare_swap`], and gives what the word was.
    pub fn compare_swap(
        &self,
        at: &RemoteSegment,
        offset: u64,
        expected: u64,
        desired: u64,
    ) -> Result<u64> {
        let (mut old, mut batch) = ([0; 8], Batch::new());
        batch.compare_swap(at, offset, expected, desired, &mut old)?;
        self.run(batch).map(|()| u64::from_ne_bytes(old))
    }

    /// Runs a batch, and waits for all of it.
    pub fn run(&self, batch: Batch<'_>) -> Result<()> {
        // SAFETY: the transfer ends within this call.
        unsafe { Transfer::start(&self.member, self.nics, batch, true) }?.wait()
    }

    /// Starts a put, as [`start`](Self::start) does.
    pub fn start_put(
        &self,
        to: &RemoteSegment,
        offset: u64,
        from: impl Into<Source<'static>>,
    ) -> Result<Transfer> {
        let mut batch = Batch::new();
        batch.put(to, offset, from)?;
        self.start(batch)
    }

    /// Starts a get, as [`start`](Self::start) does.
    pub fn start_get(
        &self,
        from: &RemoteSegment,
        offset: u64,
        to: impl Into<Sink<'static>>,
    ) -> Result<Transfer> {
        let mut batch = Batch::new();
        batch.get(from, offset, to)?;
        self.start(batch)
    }

    /// Starts a batch. What does not fit in the NICs' queues now goes in later calls on the team,
    /// or from its thread once [`Team::poll_fd`](super::Team::poll_fd) has been called.
    /// If a block is refused, none has moved. `EAGAIN` means that too many transfers are out.
    ///
    /// Its memory must be slots and segments, or come from `from_raw`, since a borrow could end
    /// while the NIC is still at work.
    pub fn start(&self, batch: Batch<'static>) -> Result<Transfer> {
        // SAFETY: the batch's memory lasts for ever, even if the transfer is leaked.
        unsafe { Transfer::start(&self.member, self.nics, batch, false) }
    }
}
