//! What ranks tell each other about one endpoint.

use super::errors::{destroyed, garbled};
use super::nic_set::NicSet;
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Result};

/// What a segment's owner says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SegmentInfo {
    pub(super) id: u64,
    pub(super) addr: u64,
    pub(super) len: u64,
    /// The NICs through which it can be reached.
    pub(super) nics: NicSet,
    /// Whether it has keys, which a peer asks for when it first uses it.
    pub(super) is_registered: bool,
}

/// How far an endpoint has come towards a published segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Status<T> {
    Unbound,
    Unpublished,
    Destroyed,
    Published(T),
}

impl<T> Status<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Status<U> {
        match self {
            Self::Unbound => Status::Unbound,
            Self::Unpublished => Status::Unpublished,
            Self::Destroyed => Status::Destroyed,
            Self::Published(value) => Status::Published(change(value)),
        }
    }

    /// The published value, or an error that names the step that is missing.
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
                "name that endpoint in a publish or an export",
            ),
        };
        let cause = format!("endpoint {endpoint} of rank {rank} {cause}");
        Err(Error::new(ErrorKind::InvalidInput, libc::ENXIO, cause).remedy(remedy))
    }
}

impl Status<SegmentInfo> {
    pub(super) fn write(&self, out: &mut Writer) {
        match self {
            Self::Unbound => out.u32(0),
            Self::Unpublished => out.u32(1),
            Self::Destroyed => out.u32(2),
            Self::Published(info) => out.u32(3 + u32::from(info.is_registered)).u64s([
                info.id,
                info.addr,
                info.len,
                info.nics.bits(),
            ]),
        };
    }

    pub(super) fn read(from: &mut Reader<'_>) -> Result<Self> {
        Ok(match from.u32()? {
            0 => Self::Unbound,
            1 => Self::Unpublished,
            2 => Self::Destroyed,
            stage @ (3 | 4) => {
                let [id, addr, len, nics] = from.u64s()?;
                addr.checked_add(len).ok_or_else(garbled)?;
                Self::Published(SegmentInfo {
                    id,
                    addr,
                    len,
                    nics: NicSet::from_bits_retain(nics),
                    is_registered: stage == 4,
                })
            }
            _ => return Err(garbled()),
        })
    }
}
