//! Choosing each block's NICs and path, and leasing its memory. No lock of the team is held.

use super::batch::Block;
use super::engine::{Leg, Path};
use super::remote::destroyed;
use super::settings::Settings;
use super::{Batch, Endpoint, NicSet};
use crate::space::cannot_be_registered;
use crate::{Access, Domain, Error, ErrorKind, Result};

/// A block is not spread so thinly that a NIC gets less than this.
const SHORTEST_STRIPE: usize = 32 << 10;

pub(super) struct Plan {
    /// What goes to other ranks.
    pub(super) legs: Vec<Leg>,
    /// What stays in this one.
    own: Vec<Block>,
}

impl Plan {
    /// Checks every block, and moves nothing.
    pub(super) fn new(endpoint: &Endpoint, batch: Batch<'_>) -> Result<Self> {
        let team = &endpoint.team.0;
        team.domain.check_usable()?;
        let (mut legs, mut own) = (Vec::with_capacity(batch.blocks.len()), Vec::new());
        for (index, block) in batch.blocks.into_iter().enumerate() {
            let target = &block.remote.0;
            if target.team != team.id {
                return Err(Error::invalid("the segment was published in another team")
                    .remedy("use an endpoint of the team in which it was looked up"));
            }
            block.remote.check_alive()?;
            if target.own.is_some() {
                own.push(block);
            } else if block.local.bytes.len > 0 {
                let usable = usable_nics(endpoint, &block, &batch.nics)?;
                // The same batch takes the same NICs each time, and so needs no new registration.
                let first = (index + team.rank as usize + target.rank as usize) % usable.len();
                let stripes = (block.local.bytes.len / SHORTEST_STRIPE).clamp(1, usable.len());
                let nics = NicSet::of(usable.nics().cycle().skip(first).take(stripes));
                let path = path(&team.domain, &block, nics)?;
                legs.push(Leg { block, nics, path });
            }
        }
        Ok(Self { legs, own })
    }

    /// Copies the blocks whose segment is this rank's own, and says how many bytes that was.
    pub(super) fn copy_own(&mut self) -> Result<u64> {
        let mut copied = 0;
        for block in self.own.drain(..) {
            let (target, local) = (&block.remote.0, block.local.bytes);
            let copy = |segment: &crate::space::Slot| {
                let remote = segment.bytes().part(block.offset as usize, local.len)?;
                let (to, from) = if block.is_put {
                    (remote, local)
                } else {
                    (local, remote)
                };
                // SAFETY: the gate keeps the segment, and a source or a sink vouches for the rest.
                unsafe { to.copy_from(from) }
            };
            let outcome = target.own.as_ref().and_then(|gate| gate.enter(copy));
            outcome.ok_or_else(|| destroyed(target.rank, target.endpoint))??;
            copied += local.len as u64;
        }
        Ok(copied)
    }
}

fn usable_nics(endpoint: &Endpoint, block: &Block, named: &[crate::Nic]) -> Result<NicSet> {
    let (ours, theirs) = (endpoint.nics, block.remote.0.offer.nics);
    let shared = ours & theirs;
    let lacking = match named.iter().find(|&&nic| !shared.has(nic)) {
        Some(nic) => format!("do not share {nic}"),
        None if shared.is_empty() => "share no NIC".into(),
        None if named.is_empty() => return Ok(shared),
        None => return Ok(NicSet::of(named.iter().copied())),
    };
    let cause = format!(
        "this endpoint, with NICs {:?}, and rank {}'s segment, with {:?}, {lacking}",
        ours.numbers(),
        block.remote.rank(),
        theirs.numbers()
    );
    Err(
        Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause).remedy(
            "add RDMA devices in the same order on every rank, before making teams and segments",
        ),
    )
}

fn path(domain: &Domain, block: &Block, nics: NicSet) -> Result<Path> {
    let bytes = block.local.bytes;
    if !block.remote.is_registered() {
        return Ok(Path::Served);
    }
    let arena = block.local.slot.as_ref().map(|slot| slot.arena());
    if let Some(arena) = arena.filter(|arena| arena.domain.is(domain)) {
        if arena.region.is_none() {
            return Ok(Path::Bounced);
        }
        if nics
            .nics()
            .all(|nic| arena.keys_at(nic, bytes.addr).is_some())
        {
            return Ok(Path::Slot);
        }
    }
    if bytes.len as u64 <= Settings::resolve(domain.config()).bounce_threshold {
        return Ok(Path::Bounced);
    }
    lease(domain, block, nics).or_else(|error| {
        if !cannot_be_registered(&error) && error.kind() != ErrorKind::Limit {
            return Err(error);
        }
        // Copying what is not there would crash.
        bytes.check_mapped(!block.is_put)?;
        log::debug!("copying instead: {error}");
        Ok(Path::Bounced)
    })
}

fn lease(domain: &Domain, block: &Block, nics: NicSet) -> Result<Path> {
    let (bytes, first) = (
        block.local.bytes,
        nics.nics().next().expect("a leg has a NIC"),
    );
    let access = if block.is_put {
        Access::LOCAL_READ
    } else {
        Access::LOCAL_WRITE
    };
    // SAFETY: no remote right is asked for.
    let lease = unsafe { domain.acquire_raw(first, bytes.as_ptr(), bytes.len, access) }?;
    let lkeys = nics.nics().map(|nic| Ok(lease.keys_for(nic)?.lkey));
    Ok(Path::Leased {
        lkeys: lkeys.collect::<Result<_>>()?,
        _lease: lease,
    })
}
