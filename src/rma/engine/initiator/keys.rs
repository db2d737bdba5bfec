//! The keys that a target has given one link for its segments, until it revokes them.

use std::collections::HashMap;

use crate::Result;
use crate::rma::errors::garbled;
use crate::rma::queue::Remote;
use crate::rma::remote::RemoteSegment;
use crate::wire::Reader;

/// The part of a segment that one key reaches. It starts where the one before it ends.
struct Piece {
    end: u64,
    start: Remote,
}

#[derive(Default)]
pub(super) struct SegmentKeys(HashMap<u64, (RemoteSegment, Option<Vec<Piece>>)>);

impl SegmentKeys {
    /// Says whether the target must be asked for this segment's keys, and takes it that it then is.
    pub(super) fn must_ask(&mut self, segment: &RemoteSegment) -> bool {
        let (id, known) = (segment.info().id, self.0.len());
        self.0.entry(id).or_insert_with(|| (segment.clone(), None));
        self.0.len() > known
    }

    pub(super) fn has(&self, segment: &RemoteSegment) -> bool {
        matches!(self.0.get(&segment.info().id), Some((_, Some(_))))
    }

    pub(super) fn take_reply(&mut self, id: u64, reply: &[u8]) -> Result<()> {
        let Some((segment, keys)) = self.0.get_mut(&id) else {
            return Ok(());
        };
        let pieces = Reader::new(reply, garbled).list(reply.len() as u64 / 24, |from| {
            let [end, addr, rkey] = from.u64s()?;
            Ok(Piece {
                end,
                start: Remote { addr, rkey },
            })
        })?;
        if !pieces.is_sorted_by(|a, b| a.end < b.end)
            || pieces.last().is_none_or(|last| last.end < segment.size())
        {
            return Err(garbled());
        }
        *keys = Some(pieces);
        Ok(())
    }

    /// The target has said that the segment is gone.
    pub(super) fn remove(&mut self, id: u64) {
        if let Some((segment, _)) = self.0.remove(&id) {
            segment.mark_destroyed();
        }
    }

    /// The place of a byte within the segment, and how many bytes its key reaches.
    pub(super) fn resolve(&self, segment: &RemoteSegment, offset: u64) -> Option<(Remote, usize)> {
        let pieces = self.0.get(&segment.info().id)?.1.as_ref()?;
        let at = pieces.partition_point(|piece| piece.end <= offset);
        let (piece, start) = (
            pieces.get(at)?,
            at.checked_sub(1).map_or(0, |before| pieces[before].end),
        );
        let remote = Remote {
            addr: piece.start.addr.wrapping_add(offset - start),
            ..piece.start
        };
        Some((
            remote,
            (piece.end - offset).try_into().unwrap_or(usize::MAX),
        ))
    }
}
