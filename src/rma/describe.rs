//! Describing this rank, and opening it to the peers that will read that.

use std::sync::Arc;

use super::announcement::Announcement;
use super::directory::OwnSegments;
use super::member::Member;
use super::nic_set::NicSet;
use super::segment::WeakSegment;
use super::status::{SegmentInfo, Status};
use crate::space::Slot;
use crate::{ErrorKind, Result};

/// Gives the whole announcement, and the segments that it tells of.
pub(super) fn describe(member: &Member, named: &[u32]) -> Result<(Announcement, OwnSegments)> {
    let identity = member.listen()?;
    let snapshot = member.bindings.snapshot(named)?;
    let (mut endpoints, mut own) = (Vec::new(), OwnSegments::new());
    for (index, nics, status) in snapshot.endpoints {
        let describe = |segment: Arc<WeakSegment>| {
            let info = segment.with_slot(|slot| describe_segment(segment.id(), slot, nics));
            own.insert(index, segment);
            info
        };
        let status = match status.map(describe) {
            // One that has lost its memory since it was published must not fail every later publish.
            Status::Published(Some(Err(error)))
                if error.kind() == ErrorKind::Stale && !named.contains(&index) =>
            {
                continue;
            }
            Status::Published(Some(info)) => Status::Published(info?),
            Status::Published(None) | Status::Destroyed => continue,
            Status::Unbound => Status::Unbound,
            Status::Unpublished => Status::Unpublished,
        };
        endpoints.push((index, status));
    }
    // A peer may leave the last all-gather, and send a request, before this rank does.
    own.values()
        .try_for_each(|segment| member.engine.expose(segment))?;
    let announced = Announcement {
        version: snapshot.version,
        identity: Some((identity, member.fabric.clone())),
        count: snapshot.count,
        endpoints,
    };
    Ok((announced, own))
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
