//! Every rank's endpoints, as of the last publish.

use std::sync::{Arc, RwLock};

use super::errors::{never_published, no_endpoint};
use super::remote::RemoteSegment;
use super::segment::WeakSegment;
use super::status::{SegmentInfo, Status};
use crate::Result;
use crate::sys::sync::{read_lock, write_lock};

pub(super) struct Directory {
    team: u64,
    own_rank: u32,
    /// By rank and endpoint. Empty before the first publish.
    ranks: RwLock<Vec<Vec<Status<RemoteSegment>>>>,
}

impl Directory {
    pub(super) fn new(team: u64, own_rank: u32) -> Self {
        Self {
            team,
            own_rank,
            ranks: RwLock::default(),
        }
    }

    pub(super) fn look_up(&self, rank: u32, endpoint: u32) -> Result<RemoteSegment> {
        let ranks = read_lock(&self.ranks);
        let endpoints = ranks.get(rank as usize).ok_or_else(never_published)?;
        let status = endpoints
            .get(endpoint as usize)
            .ok_or_else(|| no_endpoint(rank, endpoint))?;
        status.published(rank, endpoint).cloned()
    }

    /// Takes in what each rank announced. `own` has this rank's segments, by endpoint.
    pub(super) fn update(
        &self,
        announced: Vec<Vec<Status<SegmentInfo>>>,
        own: &[Option<Arc<WeakSegment>>],
    ) {
        let mut ranks = write_lock(&self.ranks);
        ranks.resize(announced.len(), Vec::new());
        for ((known, endpoints), rank) in ranks.iter_mut().zip(announced).zip(0..) {
            let mut before = std::mem::take(known);
            for (status, endpoint) in endpoints.into_iter().zip(0..) {
                let at = endpoint as usize;
                known.push(status.map(|info| match before.get(at) {
                    Some(Status::Published(same)) if *same.info() == info => {
                        let same = same.clone();
                        before[at] = Status::Unbound;
                        same
                    }
                    _ => {
                        let own = own.get(at).filter(|_| rank == self.own_rank);
                        RemoteSegment::new(self.team, rank, endpoint, info, own.cloned().flatten())
                    }
                }));
            }
            for status in before {
                status.map(|gone| gone.mark_destroyed());
            }
        }
    }
}
