//! This rank's endpoints, and the segment that is bound to each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::errors::no_endpoint;
use super::nic_set::NicSet;
use super::segment::WeakSegment;
use super::status::Status;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

struct Bound {
    segment: Arc<WeakSegment>,
    is_published: bool,
}

#[derive(Default)]
struct Endpoints {
    /// By number.
    nics: Vec<NicSet>,
    /// One whose segment has been destroyed leaves this at the next snapshot.
    current: BTreeMap<u32, Option<Bound>>,
    snapshots: u64,
}

impl Endpoints {
    fn status(&self, index: u32) -> Status<&Arc<WeakSegment>> {
        match self.current.get(&index) {
            Some(None) => Status::Unbound,
            Some(Some(bound)) if bound.segment.is_alive() => match bound.is_published {
                true => Status::Published(&bound.segment),
                false => Status::Unpublished,
            },
            Some(Some(_)) | None => Status::Destroyed,
        }
    }
}

pub(super) struct Snapshot {
    /// From 1.
    pub(super) version: u64,
    pub(super) count: u32,
    /// Each with its number and its NICs, but for those whose segments have been destroyed.
    pub(super) endpoints: Vec<(u32, NicSet, Status<Arc<WeakSegment>>)>,
}

pub(super) struct Bindings {
    rank: u32,
    endpoints: Mutex<Endpoints>,
}

impl Bindings {
    pub(super) fn new(rank: u32) -> Self {
        Self {
            rank,
            endpoints: Mutex::default(),
        }
    }

    /// Makes the next endpoint, and gives its index.
    pub(super) fn add(&self, nics: NicSet) -> u32 {
        let mut endpoints = lock(&self.endpoints);
        let index = endpoints.nics.len() as u32;
        endpoints.nics.push(nics);
        endpoints.current.insert(index, None);
        index
    }

    pub(super) fn nics(&self, index: u32) -> Result<NicSet> {
        let found = lock(&self.endpoints).nics.get(index as usize).copied();
        found.ok_or_else(|| no_endpoint(self.rank, index))
    }

    /// Names the step that is missing, if one is.
    pub(super) fn check_published(&self, index: u32) -> Result<()> {
        self.nics(index)?;
        lock(&self.endpoints)
            .status(index)
            .published(self.rank, index)
            .map(drop)
    }

    /// The segments of `named` are published from now on, since a peer may hear of them whatever
    /// becomes of the call.
    pub(super) fn snapshot(&self, named: &[u32]) -> Result<Snapshot> {
        named
            .iter()
            .try_for_each(|&index| self.nics(index).map(drop))?;
        let endpoints = &mut *lock(&self.endpoints);
        for &index in named {
            if let status @ (Status::Unbound | Status::Destroyed) = endpoints.status(index) {
                status.published(self.rank, index)?;
            }
        }
        for index in named {
            let bound = endpoints.current.get_mut(index).and_then(Option::as_mut);
            bound
                .into_iter()
                .for_each(|bound| bound.is_published = true);
        }
        (endpoints.current)
            .retain(|_, bound| bound.as_ref().is_none_or(|bound| bound.segment.is_alive()));
        endpoints.snapshots += 1;
        let describe = |&index: &u32| {
            (
                index,
                endpoints.nics[index as usize],
                endpoints.status(index).map(Arc::clone),
            )
        };
        Ok(Snapshot {
            version: endpoints.snapshots,
            count: endpoints.nics.len() as u32,
            endpoints: endpoints.current.keys().map(describe).collect(),
        })
    }

    pub(super) fn bind(&self, index: u32, segment: &Arc<WeakSegment>) -> Result<()> {
        let mut endpoints = lock(&self.endpoints);
        let bound = endpoints.current.entry(index).or_default();
        match bound.as_ref().filter(|bound| bound.segment.is_alive()) {
            Some(bound) if Arc::ptr_eq(&bound.segment, segment) => {}
            Some(_) => {
                let cause = format!("endpoint {index} has a segment bound to it already");
                return Err(Error::new(ErrorKind::InvalidInput, libc::EEXIST, cause)
                    .remedy("make another endpoint, or destroy that segment first"));
            }
            None => {
                *bound = Some(Bound {
                    segment: Arc::clone(segment),
                    is_published: false,
                })
            }
        }
        Ok(())
    }
}
