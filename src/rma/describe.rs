//! Describing this rank, and opening it to the peers that will read that.

use std::sync::Arc;

use super::announcement::Announcement;
use super::member::Member;
use super::nic_set::NicSet;
use super::segment::WeakSegment;
use super::status::{SegmentInfo, Status};
use crate::space::Slot;
use crate::{ErrorKind, Result};

/// Gives the whole announcement, and by endpoint the segment that it tells of.
pub(super) fn describe(
    member: &Member,
    named: &[u32],
) -> Result<(Announcement, Vec<Option<Arc<WeakSegment>>>)> {
    let identity = member.listen()?;
    let (version, snapshot) = member.bindings.snapshot(named)?;
    let (mut endpoints, mut own) = (Vec::new(), Vec::new());
    for (endpoint, index) in snapshot.iter().zip(0..) {
        let status = endpoint.status(false);
        own.push(match status {
            Status::Published(segment) => Some(Arc::clone(segment)),
            _ => None,
        });
        let describe = |segment: &Arc<WeakSegment>| {
            segment.with_slot(|slot| describe_segment(segment.id(), slot, endpoint.nics()))
        };
        endpoints.push((
            index,
            match status.map(describe) {
                // One that has lost its memory since it was published must not fail every later publish.
                Status::Published(Some(Err(error)))
                    if error.kind() == ErrorKind::Stale && !named.contains(&index) =>
                {
                    Status::Destroyed
                }
                Status::Published(Some(info)) => Status::Published(info?),
                Status::Published(None) | Status::Destroyed => Status::Destroyed,
                Status::Unbound => Status::Unbound,
                Status::Unpublished => Status::Unpublished,
            },
        ));
    }
    // A peer may leave the last all-gather, and send a request, before this rank does.
    own.iter()
        .flatten()
        .try_for_each(|segment| member.engine.expose(segment))?;
    let identity = Some((identity, member.fabric.clone()));
    Ok((
        Announcement {
            version,
            identity,
            endpoints,
        },
        own,
    ))
}

fn describe_segment(id: u64, slot: &Slot, mut nics: NicSet) -> Result<SegmentInfo> {
    let region = slot.arena().region.as_ref();
    if let Some(region) = region {
        region.check_watch()?;
        nics &= NicSet::of(region.nics().iter().copied());
    }
    Ok(SegmentInfo {
        id,
        addr: slot.addr() as u64,
        len: slot.len() as u64,
        nics,
        is_registered: region.is_some(),
    })
}
