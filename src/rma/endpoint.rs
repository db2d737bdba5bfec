//! Endpoints: where segments are bound, and transfers start.

use std::marker::PhantomData;
use std::sync::Arc;

use super::remote::Stage;
use super::segment::Gate;
use super::{
    AllGather, Batch, MemoryKind, NicSet, RemoteSegment, Segment, Sink, Source, Team, Transfer,
};
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Nic, Result};

/// What a team keeps of each of its endpoints.
pub(super) struct Berth {
    pub(super) nics: NicSet,
    pub(super) segment: Option<Arc<Gate>>,
    pub(super) is_published: bool,
}

impl Berth {
    pub(super) fn stage(&self) -> Stage<&Arc<Gate>> {
        match &self.segment {
            None => Stage::Unbound,
            Some(gate) if !gate.is_open() => Stage::Destroyed,
            Some(_) if !self.is_published => Stage::Unpublished,
            Some(gate) => Stage::Published(gate),
        }
    }
}

/// Some of a team's NICs, and a place for one segment. It lasts as long as its team.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(super) team: Team,
    pub(super) index: u32,
    pub(super) nics: NicSet,
}

/// Proof that a live segment is bound to an endpoint, which [`Team::publish`] asks for.
///
/// A segment that was never bound cannot be published:
///
/// ```compile_fail,E0308
/// # use pinfold::rma::*;
/// fn forgetful(team: &Team, segment: &Segment, gather: &mut TcpGather) {
///     team.publish(&[segment], gather);
/// }
/// ```
///
/// Nor can one that was destroyed:
///
/// ```compile_fail,E0505
/// # use pinfold::rma::*;
/// fn hasty(team: &Team, endpoint: &Endpoint, segment: Segment, gather: &mut TcpGather) {
///     let binding = endpoint.bind(&segment).unwrap();
///     segment.destroy();
///     team.publish(&[binding], gather);
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "peers cannot reach the segment until this is published"]
pub struct Binding<'a> {
    pub(super) team: u64,
    pub(super) endpoint: u32,
    segment: PhantomData<&'a Segment>,
}

impl Endpoint {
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
        let team = &self.team.0;
        team.domain.check_usable()?;
        if !segment.arena().domain.is(&team.domain) {
            return Err(Error::invalid("the segment belongs to another domain")
                .remedy("make its memory kind on the team's domain"));
        }
        let berth = &mut lock(&team.berths)[self.index as usize];
        match berth.segment.as_ref().filter(|gate| gate.is_open()) {
            Some(gate) if Arc::ptr_eq(gate, &segment.gate) => {}
            Some(_) => {
                let cause = format!("endpoint {} has a segment bound to it already", self.index);
                return Err(Error::new(ErrorKind::InvalidInput, libc::EEXIST, cause)
                    .remedy("make another endpoint, or destroy that segment first"));
            }
            None => (berth.segment, berth.is_published) = (Some(Arc::clone(&segment.gate)), false),
        }
        Ok(Binding {
            team: team.id,
            endpoint: self.index,
            segment: PhantomData,
        })
    }

    /// Allocates a segment, binds it and publishes it. It is collective, and counts as a
    /// [`publish`](Team::publish): if it fails on one rank, it fails on all.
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
        self.team.publish_endpoints(endpoints, gather).and(segment)
    }

    /// Copies `from` to `offset` in a segment, and waits until it is visible there.
    ///
    /// Only a published segment can be named:
    ///
    /// ```compile_fail,E0308
    /// # use pinfold::rma::*;
    /// fn forgetful(endpoint: &Endpoint, segment: &Segment) {
    ///     endpoint.put(segment, 0, b"hello");
    /// }
    /// ```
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

    /// Runs a batch, and waits for all of it.
    pub fn run(&self, batch: Batch<'_>) -> Result<()> {
        // SAFETY: it ends within this call.
        unsafe { Transfer::start(self, batch, false) }?.wait()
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

    /// Starts a batch. What does not fit in the NICs' queues now goes in later calls on the team.
    /// If a block is refused, none has moved. `EAGAIN` means that too many transfers are out.
    ///
    /// Its memory must be slots and segments, or come from `from_raw`, since a borrow could end
    /// while the NIC is still at work:
    ///
    /// ```compile_fail,E0597
    /// # use pinfold::rma::*;
    /// fn dangling(endpoint: &Endpoint, remote: &RemoteSegment) -> pinfold::Result<()> {
    ///     let mut bytes = vec![0; 100];
    ///     std::mem::forget(endpoint.start_get(remote, 0, &mut bytes)?);
    ///     Ok(())
    /// }
    /// ```
    pub fn start(&self, batch: Batch<'static>) -> Result<Transfer> {
        // SAFETY: the batch's memory has no end to outlive.
        unsafe { Transfer::start(self, batch, true) }
    }
}
