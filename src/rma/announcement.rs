//! What a rank tells its peers of itself, in a publish or an export.

use super::errors::garbled;
use super::peer::{Identity, PeerId};
use super::status::{SegmentInfo, Status};
use crate::cache::MAX_NICS;
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Nic, Result};

/// Starts exported bytes. Their version follows, and a checksum ends them.
const EXPORTED: &[u8] = b"pinfold peer";
const EXPORT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Announcement {
    /// A later one of the same team has a greater one.
    pub(super) version: u64,
    /// With the name of its fabric. `None` where only what has changed is told.
    pub(super) identity: Option<(Identity, String)>,
    /// How many endpoints there are.
    pub(super) count: u32,
    /// In order of number. With an identity, those that are left out have had their segments destroyed.
    pub(super) endpoints: Vec<(u32, Status<SegmentInfo>)>,
}

impl Announcement {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.u64s([self.version]).u32(self.identity.is_some().into());
        if let Some((identity, fabric)) = &self.identity {
            out.u64s(identity.id.0)
                .u64s([identity.born])
                .prefixed(fabric.as_bytes());
            out.prefixed(identity.name.as_deref().unwrap_or_default().as_bytes());
            out.u32(identity.addresses.len() as u32);
            for (nic, address) in &identity.addresses {
                out.u32(nic.index()).prefixed(address);
            }
        }
        out.u32(self.count).u32(self.endpoints.len() as u32);
        for (index, status) in &self.endpoints {
            status.write(out.u32(*index));
        }
        out.finish()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(bytes, garbled);
        let (version, identity) = match (from.u64()?, from.u32()?) {
            (version, 0) => (version, None),
            (version, 1) => (version, Some(read_identity(&mut from)?)),
            _ => return Err(garbled()),
        };
        let (count, listed) = (from.u32()?, from.u32()?);
        let endpoints = from.list(listed.into(), |from| Ok((from.u32()?, Status::read(from)?)))?;
        let numbers = endpoints.iter().map(|&(index, _)| index);
        let is_in_order = numbers.chain([count]).is_sorted_by(|a, b| a < b);
        match is_in_order && from.rest().is_empty() {
            true => Ok(Self {
                version,
                identity,
                count,
                endpoints,
            }),
            false => Err(garbled()),
        }
    }

    /// Bytes that may travel any way, and be kept.
    pub(super) fn export(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.raw(EXPORTED).u32(EXPORT_VERSION).raw(&self.to_bytes());
        out.u32(crc32fast::hash(out.written())).finish()
    }

    pub(super) fn import(bytes: &[u8]) -> Result<Self> {
        let damaged = || {
            Error::new(
                ErrorKind::InvalidInput,
                libc::EBADMSG,
                "the peer's bytes are damaged or cut short",
            )
            .remedy("pass them whole and unchanged, as its export gave them")
        };
        let after_start =
            bytes
                .strip_prefix(EXPORTED)
                .ok_or_else(|| match EXPORTED.starts_with(bytes) {
                    true => damaged(),
                    false => Error::invalid("these are not the bytes of a pinfold peer").remedy(
                        "pass what its team's export gave, not a descriptor or an encoding of it",
                    ),
                })?;
        let (checked, checksum) = bytes.split_last_chunk().ok_or_else(damaged)?;
        if crc32fast::hash(checked) != u32::from_le_bytes(*checksum) {
            return Err(damaged());
        }
        let (body, _) = after_start.split_last_chunk::<4>().ok_or_else(damaged)?;
        let (version, body) = body.split_first_chunk().ok_or_else(damaged)?;
        match u32::from_le_bytes(*version) {
            EXPORT_VERSION => {
                let whole = Self::from_bytes(body)
                    .ok()
                    .filter(|read| read.identity.is_some());
                whole.ok_or_else(damaged)
            }
            version => {
                let cause = format!(
                    "the peer's bytes have format {version}, and this release reads {EXPORT_VERSION}"
                );
                Err(
                    Error::new(ErrorKind::Unavailable, libc::EPROTONOSUPPORT, cause)
                        .remedy("upgrade pinfold here"),
                )
            }
        }
    }
}

fn read_identity(from: &mut Reader<'_>) -> Result<(Identity, String)> {
    let text =
        |from: &mut Reader<'_>| String::from_utf8(from.prefixed()?.to_vec()).map_err(|_| garbled());
    let (id, born, fabric, name) = (PeerId(from.u64s()?), from.u64()?, text(from)?, text(from)?);
    let count = from.u32()?;
    let addresses = from.list(count.into(), |from| match from.u32()? {
        nic if (nic as usize) < MAX_NICS => Ok((Nic::new(nic), from.prefixed()?.to_vec())),
        _ => Err(garbled()),
    })?;
    let name = Some(name).filter(|name| !name.is_empty());
    Ok((
        Identity {
            id,
            name,
            born,
            addresses,
        },
        fabric,
    ))
}
