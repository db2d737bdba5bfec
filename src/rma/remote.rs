//! What a rank knows of another's endpoints.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::NicSet;
use super::segment::Gate;
use super::wire::{Reader, Writer, garbled};
use crate::{Descriptor, Error, ErrorKind, Result};

/// What a segment's owner says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) id: u64,
    pub(super) addr: u64,
    pub(super) len: u64,
    /// The NICs through which it can be reached.
    pub(super) nics: NicSet,
    /// Whether a write can be acknowledged before it is visible.
    pub(super) needs_read_back: bool,
    /// `None` if it could not be registered.
    pub(super) keys: Option<Descriptor>,
}

/// How far an endpoint had come at the last publish.
#[derive(Clone, Debug)]
pub(super) enum Stage<T> {
    Unbound,
    Unpublished,
    Destroyed,
    Published(T),
}

impl<T> Stage<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Stage<U> {
        match self {
            Self::Unbound => Stage::Unbound,
            Self::Unpublished => Stage::Unpublished,
            Self::Destroyed => Stage::Destroyed,
            Self::Published(value) => Stage::Published(change(value)),
        }
    }

    /// Names the step that is missing.
    pub(super) fn published(&self, rank: u32, endpoint: u32) -> Result<&T> {
        let (cause, remedy) = match self {
            Self::Published(value) => return Ok(value),
            Self::Destroyed => return Err(destroyed(rank, endpoint)),
            Self::Unbound => (
                "has no segment bound to it",
                "bind one there, then publish it",
            ),
            Self::Unpublished => (
                "has a segment that is bound but not published",
                "name that endpoint in a publish",
            ),
        };
        let cause = format!("endpoint {endpoint} of rank {rank} {cause}");
        Err(Error::new(ErrorKind::InvalidInput, libc::ENXIO, cause).remedy(remedy))
    }
}

pub(super) fn destroyed(rank: u32, endpoint: u32) -> Error {
    let cause = format!("the segment of endpoint {endpoint} of rank {rank} was destroyed");
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("create, bind and publish another, and look that up")
}

impl Stage<Offer> {
    pub(super) fn write(&self, out: &mut Writer) {
        match self {
            Self::Unbound => out.words([0]),
            Self::Unpublished => out.words([1]),
            Self::Destroyed => out.words([2]),
            Self::Published(offer) => out
                .words([
                    3,
                    offer.id,
                    offer.addr,
                    offer.len,
                    offer.nics.bits(),
                    offer.needs_read_back.into(),
                ])
                .bytes(
                    &offer
                        .keys
                        .as_ref()
                        .map(Descriptor::to_bytes)
                        .unwrap_or_default(),
                ),
        };
    }

    pub(super) fn read(from: &mut Reader<'_>) -> Result<Self> {
        Ok(match from.words()? {
            [0] => Self::Unbound,
            [1] => Self::Unpublished,
            [2] => Self::Destroyed,
            [3] => {
                let ([id, addr, len, nics, read_back], keys) = (from.words()?, from.bytes()?);
                Self::Published(Offer {
                    id,
                    addr,
                    len,
                    nics: NicSet::from_bits_retain(nics),
                    needs_read_back: read_back != 0,
                    keys: (!keys.is_empty())
                        .then(|| Descriptor::from_bytes(keys))
                        .transpose()?,
                })
            }
            _ => return Err(garbled()),
        })
    }
}

#[derive(Debug)]
pub(super) struct Target {
    pub(super) team: u64,
    pub(super) rank: u32,
    pub(super) endpoint: u32,
    pub(super) offer: Offer,
    /// The way in, if this rank owns it.
    pub(super) own: Option<Arc<Gate>>,
    /// A later publish has shown that it is gone.
    pub(super) is_gone: AtomicBool,
}

/// A published segment, of any rank: the far side of a put or a get.
#[derive(Clone, Debug)]
pub struct RemoteSegment(pub(super) Arc<Target>);

impl RemoteSegment {
    /// The rank that owns it.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// Its address in that rank.
    pub fn addr(&self) -> u64 {
        self.0.offer.addr
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.0.offer.len
    }

    /// False if its owner's NICs cannot reach it. Transfers with it then advance only while the
    /// owner is in [`Team::progress`](super::Team::progress), or waits in another call on its team.
    pub fn is_registered(&self) -> bool {
        self.0.offer.keys.is_some()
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

    pub(super) fn check_alive(&self) -> Result<()> {
        match self.0.is_gone.load(Relaxed)
            || self.0.own.as_ref().is_some_and(|gate| !gate.is_open())
        {
            true => Err(destroyed(self.0.rank, self.0.endpoint)),
            false => Ok(()),
        }
    }
}
