//! Choosing each block's NICs and keys, and leasing its memory. No lock is held.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batch::{Action, Batch, Block};
use super::engine::{LocalKey, Part, Plan, Step, Stripe};
use super::errors::no_shared_nic;
use super::local::LocalMemory;
use super::member::Member;
use super::nic_set::NicSet;
use super::peer::{Peer, PeerId};
use crate::space::{Arena, Bytes, cannot_be_registered};
use crate::{Access, Error, ErrorKind, Lease, Nic, Result};

/// A block is not spread so thinly that a NIC gets less than this.
const SHORTEST_STRIPE: usize = 32 << 10;

/// The slots and leases that a transfer's remote blocks depend on.
pub(super) type KeepAlive = Vec<(Option<Lease>, LocalMemory)>;

/// One for each peer and NIC.
#[derive(Default)]
struct Parts(BTreeMap<(PeerId, Nic), Part>);

impl Parts {
    fn push(&mut self, peer: &Arc<Peer>, nic: Nic, step: Step, usable: NicSet) {
        let part = self
            .0
            .entry((peer.id(), nic))
            .or_insert_with(|| Part::new(peer, nic));
        part.push(step, usable);
    }
}

/// A batch whose blocks have all been checked, and of which nothing has moved.
#[derive(Default)]
pub(super) struct Prepared {
    /// The blocks whose segment is this rank's own.
    own: Vec<Block>,
    remote: Parts,
    notices: Parts,
    keep_alive: KeepAlive,
}

impl Prepared {
    /// `nics` are those of the endpoint that starts the batch.
    pub(super) fn new(member: &Member, nics: NicSet, batch: Batch<'_>) -> Result<Self> {
        member.domain.check_usable()?;
        let (mut prepared, contents) = (Self::default(), batch.into_contents());
        let working = |peer: &Peer| peer.working(member.engine.nics());
        for (index, block) in contents.blocks.into_iter().enumerate() {
            block.remote.check_usable_in(member.team_id)?;
            if let Some(slot) = block.local.slot() {
                slot.arena().check_current()?;
            }
            if block.remote.own().is_some() {
                prepared.own.push(block);
            } else if block.local.bytes().len > 0 {
                let usable = usable_nics(nics, &block, &contents.nics)?;
                let best = usable.preferring(working(block.remote.peer()));
                // The same batch takes the same NICs each time, and so needs no new registration.
                let first =
                    (index + member.rank as usize + block.remote.rank() as usize) % best.len();
                let stripes = (block.local.bytes().len / SHORTEST_STRIPE).clamp(1, best.len());
                let nics = NicSet::of(best.nics().cycle().skip(first).take(stripes));
                prepared.add_remote(member, block, nics, usable)?;
            }
        }
        for (rank, bytes) in contents.notices {
            let peer = member.directory.peer(rank)?;
            let named = NicSet::of(contents.nics.iter().copied());
            let usable = (nics & peer.nics()).preferring(named);
            // Always the first, so that a sender's notices keep their order.
            let nic = usable.preferring(working(&peer)).nics().next();
            let nic = nic.or((rank == member.rank).then_some(Nic::new(0)));
            prepared.notices.push(
                &peer,
                nic.ok_or_else(|| no_shared_nic(rank))?,
                Step::Notice(bytes),
                usable,
            );
        }
        Ok(prepared)
    }

    /// Gives each of `nics` an equal share, so that all finish together.
    fn add_remote(
        &mut self,
        member: &Member,
        block: Block,
        nics: NicSet,
        usable: NicSet,
    ) -> Result<()> {
        let (mut keys, lease) = local_keys(member, &block, nics)?;
        let bytes = block.local.bytes();
        let share = bytes.len.div_ceil(nics.len());
        for (nic, start) in nics.nics().zip((0..bytes.len).step_by(share)) {
            let is_last = start + share >= bytes.len;
            let stripe = Stripe {
                local: bytes.part(start, share.min(bytes.len - start))?,
                keys: if is_last {
                    std::mem::take(&mut keys)
                } else {
                    keys.clone()
                },
                segment: block.remote.clone(),
                offset: block.offset + start as u64,
                action: block.action,
            };
            self.remote
                .push(block.remote.peer(), nic, Step::Stripe(stripe), usable);
        }
        if lease.is_some() || block.local.slot().is_some() {
            self.keep_alive.push((lease, block.local));
        }
        Ok(())
    }

    /// Does the blocks whose segment is this rank's own, and says how many bytes they had.
    pub(super) fn copy_own(&mut self) -> Result<u64> {
        let mut copied = 0;
        for Block {
            local,
            remote,
            offset,
            action,
        } in self.own.drain(..)
        {
            let bytes = local.bytes();
            // SAFETY: a source's bytes may be read, and a sink's written. An atomic's are the host's.
            let outcome = remote.own().and_then(|own| unsafe {
                match action {
                    Action::Put => own.copy(offset, bytes, true),
                    Action::Get => own.copy(offset, bytes, false),
                    Action::Atomic(atomic) => (own.apply(offset, atomic)).map(|old| {
                        old.map(|old| bytes.as_ptr().cast::<u64>().write_unaligned(old))
                    }),
                }
            });
            outcome.ok_or_else(|| remote.destroyed())??;
            copied += bytes.len as u64;
        }
        Ok(copied)
    }

    pub(super) fn into_plan(self) -> (Plan, KeepAlive) {
        let plan = Plan {
            blocks: self.remote.0.into_values().collect(),
            notices: self.notices.0.into_values().collect(),
        };
        (plan, self.keep_alive)
    }
}

fn usable_nics(ours: NicSet, block: &Block, named: &[Nic]) -> Result<NicSet> {
    let theirs = block.remote.info().nics;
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
    Err(Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause)
        .remedy("add devices in the same order on every rank, before making teams and segments"))
}

/// The keys by which the NICs reach a block's local bytes, and their lease unless they are a slot's.
/// A block with no keys is bounced.
fn local_keys(
    member: &Member,
    block: &Block,
    nics: NicSet,
) -> Result<(Vec<LocalKey>, Option<Lease>)> {
    let (bytes, bounced) = (block.local.bytes(), (Vec::new(), None));
    if !block.remote.is_registered() || matches!(block.action, Action::Atomic(_)) {
        return Ok(bounced);
    }
    if let Some(slot) = block
        .local
        .slot()
        .filter(|slot| slot.arena().domain.is(&member.domain))
    {
        if !slot.is_registered() {
            return Ok(bounced);
        }
        if let Some(keys) = arena_keys(slot.arena(), bytes, nics) {
            return Ok((keys, None));
        }
    }
    if bytes.len as u64 <= member.settings.bounce_threshold {
        return Ok(bounced);
    }
    match lease(member, block, nics) {
        Ok((keys, lease)) => Ok((keys, Some(lease))),
        // A NIC that has been removed gives `EIO`, and its share then moves to another.
        Err(error)
            if cannot_be_registered(&error)
                || error.kind() == ErrorKind::Limit
                || error.errno() == libc::EIO =>
        {
            // Copying what is not mapped would crash.
            bytes.check_mapped(matches!(block.action, Action::Get))?;
            log::debug!("copying instead: {error}");
            Ok(bounced)
        }
        Err(error) => Err(error),
    }
}

/// `None` if the arena is not registered with all of these NICs.
fn arena_keys(arena: &Arena, bytes: Bytes, nics: NicSet) -> Option<Vec<LocalKey>> {
    let mut all = Vec::with_capacity(nics.len());
    for nic in nics.nics() {
        let mut addr = bytes.addr;
        while addr < bytes.range().end {
            let (keys, reach) = arena.keys_at(nic, addr)?;
            all.push(LocalKey {
                nic,
                range: addr..addr + reach,
                lkey: keys.lkey,
            });
            addr += reach;
        }
    }
    Some(all)
}

fn lease(member: &Member, block: &Block, nics: NicSet) -> Result<(Vec<LocalKey>, Lease)> {
    let (bytes, first) = (
        block.local.bytes(),
        nics.nics().next().expect("a block has a NIC"),
    );
    let access = match block.action {
        Action::Put => Access::LOCAL_READ,
        Action::Get | Action::Atomic(_) => Access::LOCAL_WRITE,
    };
    let (domain, addr, len) = (&member.domain, bytes.as_ptr(), bytes.len);
    // SAFETY: no remote right is asked for.
    let lease = unsafe {
        if !block.local.is_promised() && domain.store().validators().trusts_caller() {
            domain.acquire_verified(first, addr, len, access)?
        } else if let Some(strict) = domain.try_acquire(first, addr, len, access) {
            // Such as a pre-registered region's, which is better than registering again.
            strict
        } else {
            domain.acquire_raw(first, addr, len, access | member.settings.ordering)?
        }
    };
    let key = |nic| {
        Ok(LocalKey {
            nic,
            range: bytes.range(),
            lkey: lease.keys_for(nic)?.lkey,
        })
    };
    Ok((nics.nics().map(key).collect::<Result<_>>()?, lease))
}
