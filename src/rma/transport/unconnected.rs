//! libfabric's reliable datagram endpoints, as `efa`, `cxi`, `shm` and `ofi_rxm` have them.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::fabric::{FabricQueue, Scope};
use super::mailbox::Network;
use crate::Result;
use crate::nic::fabric::FabricNic;
use crate::rma::errors::garbled;
use crate::rma::queue::{Local, Work};
use crate::sys::fabric::{Completions, Endpoint};
use crate::sys::sync::lock;
use crate::wire::{Reader, Writer};

/// For a provider with no descriptor to sleep on: how often it is polled while it has connections,
/// and while it has none.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(10)];

pub(super) struct Unconnected {
    mailbox: Endpoint,
    /// By address. None is removed, since some providers then lose track of that peer for good.
    routes: Mutex<HashMap<Vec<u8>, u64>>,
    scope: Scope,
    completions: Arc<Completions>,
    nic: Arc<FabricNic>,
}

impl Unconnected {
    pub(super) fn new(nic: Arc<FabricNic>) -> Result<Self> {
        let (completions, info) = (Completions::new(nic.domain())?, nic.domain().info());
        let mailbox = match nic.place() {
            Some(place) => {
                Endpoint::unconnected(&completions, &info.between(Some(place), None)?, 0)
            }
            None => Endpoint::unconnected(&completions, info, 0),
        };
        let scope = match info.source() {
            Some(own) if own.ip().is_loopback() => Scope::Loopback,
            _ if nic.provider().uses_shared_memory() => Scope::Machine,
            _ => Scope::Anywhere,
        };
        Ok(Self {
            mailbox: mailbox?,
            routes: Mutex::default(),
            scope,
            completions,
            nic,
        })
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<Completions>> {
        let of_regions = self
            .nic
            .region_endpoint()
            .map(|(_, completions)| completions);
        [&self.completions].into_iter().chain(of_regions)
    }
}

impl Network for Unconnected {
    type Route = u64;
    type End = FabricQueue;
    const HEADER: usize = 0;

    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.scope.wrap(&self.mailbox.address()?))
    }

    fn route_to(&self, mailbox: &[u8]) -> Result<u64> {
        let mut routes = lock(&self.routes);
        if let Some(&route) = routes.get(mailbox) {
            return Ok(route);
        }
        let route = self.mailbox.route_to(Scope::unwrap(mailbox)?)?;
        routes.insert(mailbox.to_vec(), route);
        Ok(route)
    }

    unsafe fn send(&self, &route: &u64, work: Work) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.post(&work, route) }
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.post_receive(id, local) }
    }

    fn open(&self) -> Result<(FabricQueue, Vec<u8>)> {
        let info = self.nic.domain().info();
        let endpoint = Endpoint::unconnected(&self.completions, info, 4)?;
        let mut address = Writer::default();
        address.prefixed(&endpoint.address()?);
        if let Some((of_regions, _)) = self.nic.region_endpoint() {
            address.raw(&of_regions.address()?);
        }
        Ok((FabricQueue::new(endpoint, info), address.finish()))
    }

    fn join(end: &mut FabricQueue, other: &[u8]) -> Result<()> {
        let mut other = Reader::new(other, garbled);
        end.routes = [end.endpoint.route_to(other.prefixed()?)?; 2];
        if let of_regions @ [_, ..] = other.rest() {
            end.routes[1] = end.endpoint.route_to(of_regions)?;
        }
        Ok(())
    }

    fn poll(&self, mut take: impl FnMut(u64, Result<usize>)) -> Result<bool> {
        (self.queues()).try_fold(true, |is_drained, queue| {
            Ok(queue.poll(&mut take)? && is_drained)
        })
    }

    fn prepare_to_sleep(&self, _: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        // Each endpoint holds the queue, and so does this.
        let has_connections = Arc::strong_count(&self.completions) > 2;
        let longest = self.queues().map(|queue| match queue.fd() {
            None => POLL_INTERVALS[usize::from(!has_connections)],
            Some(_) if !queue.may_sleep() => Duration::ZERO,
            Some(fd) => {
                fds.push(fd);
                Duration::MAX
            }
        });
        Ok(longest.min().unwrap_or(Duration::MAX))
    }
}
