//! What an address points at.

use std::ops::Range;

use super::{AllocationInfo, Flags, Kind, ipc};
use crate::sys::gpu::loaded;
use crate::{Error, ErrorKind, Result};

/// What [`classify`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressInfo {
    /// The kind whose driver knows the address, else [`Kind::System`].
    pub kind: Kind,
    /// The device of that kind.
    pub device: u32,
    /// What is special about the memory.
    pub flags: Flags,
    /// Its allocation. Host memory that no driver knows has none.
    pub allocation: Option<Range<usize>>,
}

/// Says what an address points at. It asks only drivers that the process has already initialised,
/// and takes an address that none of them knows for host memory.
pub fn classify(addr: usize) -> Result<AddressInfo> {
    let found = locate(addr)?;
    Ok(AddressInfo {
        kind: found.map_or(Kind::System, |(kind, _)| kind),
        device: found.map_or(0, |(_, info)| info.device),
        flags: found.map_or(Flags::empty(), |(_, info)| info.flags),
        allocation: found
            .map(|(_, info)| info.base..info.end())
            .filter(|range| !range.is_empty()),
    })
}

/// The allocation of any kind that holds `addr`.
pub(super) fn locate(addr: usize) -> Result<Option<(Kind, AllocationInfo)>> {
    if let Some(peer) = ipc::opened_at(addr) {
        return Ok(Some(peer));
    }
    let found = ask_devices(addr, None)?;
    if found.is_some_and(|(_, info)| !info.flags.contains(Flags::HOST_PINNED)) {
        return Ok(found);
    }
    // A system allocation stays one when a GPU's driver is told of it.
    let system = Kind::System.backend().query(addr)?.map(|mut info| {
        info.flags.set(Flags::HOST_PINNED, found.is_some());
        (Kind::System, info)
    });
    Ok(system.or(found))
}

/// Asks each active driver but the system's, starting with `first`.
pub(super) fn ask_devices(
    addr: usize,
    first: Option<Kind>,
) -> Result<Option<(Kind, AllocationInfo)>> {
    let any_gpu = loaded::any();
    let rest = Kind::all().filter(|&kind| Some(kind) != first);
    for kind in first.into_iter().chain(rest) {
        let possible = match kind {
            Kind::System => false,
            Kind::Custom(_) => true,
            _ => any_gpu,
        };
        if possible
            && kind.backend().is_active()
            && let Some(info) = kind.backend().query(addr)?
        {
            return Ok(Some((kind, info)));
        }
    }
    Ok(None)
}

/// Visits the allocations under `addr..addr + len`, from `first`, which holds `addr`, and returns
/// where the last one ends.
pub(super) fn walk_chunks(
    kind: Kind,
    first: AllocationInfo,
    addr: usize,
    len: usize,
    mut visit: impl FnMut(&AllocationInfo),
) -> Result<usize> {
    let mut chunk = first;
    loop {
        visit(&chunk);
        let end = chunk.end();
        if end.saturating_sub(addr) >= len {
            return Ok(end);
        }
        let next = match chunk.flags.contains(Flags::CHUNK) {
            true => kind.backend().query(end)?,
            false => None,
        };
        chunk = next
            .filter(|next| next.flags == chunk.flags && next.end() > end)
            .ok_or_else(|| {
                let cause = format!(
                    "{len} bytes at {addr:#x} run past their {kind} allocation, which ends at {end:#x}"
                );
                Error::new(ErrorKind::BadMemory, libc::EFAULT, cause)
                    .remedy("check the length, or map the whole of a virtual range first")
            })?;
    }
}
