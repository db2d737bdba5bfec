//! A published segment, as any rank sees it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::errors::destroyed;
use super::peer::Peer;
use super::segment::WeakSegment;
use super::status::SegmentInfo;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
struct Published {
    team: u64,
    peer: Arc<Peer>,
    endpoint: u32,
    info: SegmentInfo,
    /// The segment itself, if this rank owns it.
    own: Option<Arc<WeakSegment>>,
    /// Its owner has said that it is gone.
    is_destroyed: AtomicBool,
}

/// A published segment, of any rank: the far side of a put or a get.
#[derive(Clone, Debug)]
pub struct RemoteSegment(Arc<Published>);

impl RemoteSegment {
    pub(super) fn new(
        team: u64,
        peer: &Arc<Peer>,
        endpoint: u32,
        info: SegmentInfo,
        own: Option<Arc<WeakSegment>>,
    ) -> Self {
        Self(Arc::new(Published {
            team,
            peer: Arc::clone(peer),
            endpoint,
            info,
            own,
            is_destroyed: false.into(),
        }))
    }

    /// The rank that owns it.
    pub fn rank(&self) -> u32 {
        self.0.peer.rank()
    }

    /// Its address in that rank.
    pub fn addr(&self) -> u64 {
        self.0.info.addr
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.0.info.len
    }

    /// False if its owner's NICs cannot reach it. The owner's team then copies for its peers.
    pub fn is_registered(&self) -> bool {
        self.0.info.is_registered
    }

    pub(super) fn check_bounds(&self, offset: u64, len: usize) -> Result<()> {
        if offset
            .checked_add(len as u64)
            .is_some_and(|end| end <= self.size())
        {
            return Ok(());
        }
        let cause = format!(
            "{len} bytes at offset {offset} are out of the bounds of rank {}'s segment",
            self.rank()
        );
        Err(
            Error::new(ErrorKind::InvalidInput, libc::ERANGE, cause).remedy(format!(
                "it has {} bytes; give an offset in it, not an address",
                self.size()
            )),
        )
    }

    pub(super) fn peer(&self) -> &Arc<Peer> {
        &self.0.peer
    }

    pub(super) fn info(&self) -> &SegmentInfo {
        &self.0.info
    }

    pub(super) fn own(&self) -> Option<&WeakSegment> {
        self.0.own.as_deref()
    }

    pub(super) fn mark_destroyed(&self) {
        self.0.is_destroyed.store(true, Relaxed);
    }

    pub(super) fn check_usable_in(&self, team: u64) -> Result<()> {
        if self.0.team != team {
            return Err(Error::invalid("the segment was published in another team")
                .remedy("use an endpoint of the team in which it was looked up"));
        }
        self.check_alive()
    }

    pub(super) fn destroyed(&self) -> Error {
        destroyed(self.rank(), self.0.endpoint)
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        self.0.peer.check_present()?;
        match self.0.is_destroyed.load(Relaxed) || self.own().is_some_and(|own| !own.is_alive()) {
            true => Err(self.destroyed()),
            false => Ok(()),
        }
    }
}
