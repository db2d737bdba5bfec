//! The step of a peer's request that touches the segment. It is a task, so no lock is held.

use crate::rma::area::remote_at;
use crate::rma::engine::task::{Service, ServiceKind};
use crate::rma::segment::WeakSegment;
use crate::space::Slot;
use crate::wire::{Writer, packed};
use crate::{Error, ErrorKind, Nic, Result};

pub(super) fn destroyed() -> Error {
    Error::new(ErrorKind::Stale, libc::ESTALE, "the segment was destroyed")
}

/// Gives the bytes of the reply.
pub(super) fn serve(
    segment: Option<&WeakSegment>,
    service: &mut Service,
    nic: Nic,
) -> Result<Vec<u8>> {
    let segment = segment.ok_or_else(destroyed)?;
    match &mut service.kind {
        ServiceKind::Keys(_) => segment.with_slot(|slot| give_keys(slot, nic, &mut service.kind)),
        ServiceKind::Atomic(offset, atomic) => segment
            .apply(*offset, *atomic)
            .map(|old| old.map(|old| packed([old]))),
        ServiceKind::Copy {
            offset,
            is_put,
            buffer,
            ..
        } => {
            // SAFETY: the service owns its buffer.
            let copied = unsafe { segment.copy(*offset, buffer.area.bytes(), *is_put) };
            copied.map(|copied| copied.map(|()| Vec::new()))
        }
    }
    .ok_or_else(destroyed)?
}

fn give_keys(slot: &Slot, nic: Nic, kind: &mut ServiceKind) -> Result<Vec<u8>> {
    let (arena, bytes) = (slot.arena(), slot.bytes().range());
    arena.check_current()?;
    let (mut reply, mut given, mut addr) = (Writer::default(), Vec::new(), bytes.start);
    while addr < bytes.end {
        let (remote, reach) = remote_at(arena, nic, addr).ok_or_else(|| {
            let cause = format!("the segment is not registered with {nic}");
            Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause)
        })?;
        if let Ok(pd) = arena.domain.verbs(nic) {
            given.push(pd.published_keys().add(addr..addr + reach, remote.rkey));
        }
        addr += reach;
        reply.u64s([(addr - bytes.start) as u64, remote.addr, remote.rkey]);
    }
    *kind = ServiceKind::Keys(given);
    Ok(reply.finish())
}
