//! This rank's endpoints, and the segment that is bound to each.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::errors::no_endpoint;
use super::nic_set::NicSet;
use super::segment::WeakSegment;
use super::status::Status;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(super) struct EndpointState {
    nics: NicSet,
    segment: Option<Arc<WeakSegment>>,
    is_published: bool,
}

impl EndpointState {
    pub(super) fn nics(&self) -> NicSet {
        self.nics
    }

    /// `is_named`: whether a publish or an export that is under way names this endpoint.
    pub(super) fn status(&self, is_named: bool) -> Status<&Arc<WeakSegment>> {
        match &self.segment {
            None => Status::Unbound,
            Some(segment) if !segment.is_alive() => Status::Destroyed,
            Some(segment) if self.is_published || is_named => Status::Published(segment),
            Some(_) => Status::Unpublished,
        }
    }
}

pub(super) struct Bindings {
    rank: u32,
    endpoints: Mutex<Vec<EndpointState>>,
    snapshots: AtomicU64,
}

impl Bindings {
    pub(super) fn new(rank: u32) -> Self {
        Self {
            rank,
            endpoints: Mutex::default(),
            snapshots: AtomicU64::new(0),
        }
    }

    /// Makes the next endpoint, and gives its index.
    pub(super) fn add(&self, nics: NicSet) -> u32 {
        let mut endpoints = lock(&self.endpoints);
        endpoints.push(EndpointState {
            nics,
            segment: None,
            is_published: false,
        });
        endpoints.len() as u32 - 1
    }

    pub(super) fn read<T>(&self, index: u32, read: fn(&EndpointState) -> T) -> Result<T> {
        let found = lock(&self.endpoints).get(index as usize).map(read);
        found.ok_or_else(|| no_endpoint(self.rank, index))
    }

    /// Also its version, from 1. Those of `named` that have live segments are published from now on,
    /// since a peer may hear of them whatever becomes of the call.
    pub(super) fn snapshot(&self, named: &[u32]) -> Result<(u64, Vec<EndpointState>)> {
        let mut endpoints = lock(&self.endpoints);
        for &index in named {
            let endpoint = endpoints
                .get(index as usize)
                .ok_or_else(|| no_endpoint(self.rank, index))?;
            endpoint.status(true).published(self.rank, index)?;
        }
        for &index in named {
            endpoints[index as usize].is_published = true;
        }
        Ok((self.snapshots.fetch_add(1, Relaxed) + 1, endpoints.clone()))
    }

    pub(super) fn bind(&self, index: u32, segment: &Arc<WeakSegment>) -> Result<()> {
        let endpoint = &mut lock(&self.endpoints)[index as usize];
        match endpoint.segment.as_ref().filter(|bound| bound.is_alive()) {
            Some(bound) if Arc::ptr_eq(bound, segment) => {}
            Some(_) => {
                let cause = format!("endpoint {index} has a segment bound to it already");
                return Err(Error::new(ErrorKind::InvalidInput, libc::EEXIST, cause)
                    .remedy("make another endpoint, or destroy that segment first"));
            }
            None => (endpoint.segment, endpoint.is_published) = (Some(Arc::clone(segment)), false),
        }
        Ok(())
    }
}
