//! libfabric's reliable datagram endpoints, as `efa`, `cxi`, `shm` and `ofi_rxm` have them.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::fabric::{FabricQueue, Scope, poll_each};
use super::interface::Queue;
use super::mailbox::Network;
use super::shared_memory;
use crate::Result;
use crate::libfabric::{Completions, Endpoint, Info};
use crate::nic::fabric::FabricNic;
use crate::rma::errors::{garbled, peer_has_ended};
use crate::rma::queue::{Local, Work};
use crate::sys::sync::lock;
use crate::wire::{Reader, Writer};

/// For a provider with no descriptor to sleep on: how often it is polled while it has connections,
/// and while it has none.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(10)];

/// The completion queues of a rail's live endpoints.
type Polled = Arc<Mutex<Vec<Arc<Completions>>>>;

/// An endpoint that is polled for as long as it lives.
pub(super) struct End {
    queue: ManuallyDrop<FabricQueue>,
    polled: Polled,
    is_shared_memory: bool,
    /// See [`shared_memory`].
    must_leak: bool,
}

impl End {
    fn open(nic: &FabricNic, info: &Info, peers: usize, polled: &Polled) -> Result<Self> {
        let endpoint = Endpoint::unconnected(nic.domain(), info, peers)?;
        lock(polled).push(Arc::clone(endpoint.completions()));
        Ok(Self {
            queue: ManuallyDrop::new(FabricQueue::new(endpoint, info)),
            polled: Arc::clone(polled),
            is_shared_memory: nic.provider().uses_shared_memory(),
            must_leak: false,
        })
    }

    fn route_to(&self, address: &[u8]) -> Result<u64> {
        let route = self.queue.endpoint.route_to(address)?;
        match self.is_shared_memory && !shared_memory::has_region(address) {
            true => Err(peer_has_ended()),
            false => Ok(route),
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let FabricQueue { endpoint, .. } = unsafe { ManuallyDrop::take(&mut self.queue) };
        lock(&self.polled).retain(|queue| !Arc::ptr_eq(queue, endpoint.completions()));
        if self.must_leak {
            shared_memory::leak(endpoint);
        }
    }
}

pub(super) struct Unconnected {
    mailbox: End,
    /// By address. None is removed, since some providers then lose track of that peer for good.
    routes: Mutex<HashMap<Vec<u8>, u64>>,
    scope: Scope,
    nic: Arc<FabricNic>,
}

impl Unconnected {
    pub(super) fn new(nic: Arc<FabricNic>) -> Result<Self> {
        let info = nic.domain().info();
        let of_regions = nic
            .region_endpoint()
            .map(|endpoint| Arc::clone(endpoint.completions()));
        let polled = Arc::new(Mutex::new(Vec::from_iter(of_regions)));
        let placed = nic
            .place()
            .map(|place| info.between(Some(place), None))
            .transpose()?;
        let mut mailbox = End::open(&nic, placed.as_ref().unwrap_or(info), 0, &polled)?;
        // Anyone may write to it, and be gone before the letter is read.
        if mailbox.is_shared_memory {
            mailbox.must_leak = true;
            shared_memory::remove_files_at_exit();
        }
        let scope = match info.source() {
            Some(own) if own.ip().is_loopback() => Scope::Loopback,
            _ if nic.provider().uses_shared_memory() => Scope::Machine,
            _ => Scope::Anywhere,
        };
        Ok(Self {
            mailbox,
            routes: Mutex::default(),
            scope,
            nic,
        })
    }
}

impl Network for Unconnected {
    type Route = u64;
    type End = End;
    const HEADER: usize = 0;

    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.scope.wrap(&self.mailbox.queue.endpoint.address()?))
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
        unsafe { self.mailbox.queue.endpoint.post(work.id, &[work], route) }
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.queue.post_receive(id, local) }
    }

    fn open(&self) -> Result<(End, Vec<u8>)> {
        let end = End::open(&self.nic, self.nic.domain().info(), 4, &self.mailbox.polled)?;
        let mut address = Writer::default();
        address.prefixed(&end.queue.endpoint.address()?);
        if let Some(of_regions) = self.nic.region_endpoint() {
            address.raw(&of_regions.address()?);
        }
        Ok((end, address.finish()))
    }

    fn join(end: &mut End, other: &[u8]) -> Result<()> {
        let mut other = Reader::new(other, garbled);
        let address = other.prefixed()?;
        let route = end.route_to(address);
        end.must_leak =
            end.is_shared_memory && (route.is_err() || shared_memory::is_of_this_process(address));
        end.queue.routes = [route?; 2];
        if let of_regions @ [_, ..] = other.rest() {
            end.queue.routes[1] = end.route_to(of_regions)?;
        }
        Ok(())
    }

    fn queue(end: &End) -> &dyn Queue {
        &*end.queue
    }

    fn poll(&self, take: impl FnMut(u64, Result<usize>)) -> Result<bool> {
        poll_each(&lock(&self.mailbox.polled), take)
    }

    fn prepare_to_sleep(&self, _: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        let polled = lock(&self.mailbox.polled);
        let is_idle = polled.len() == 1 + usize::from(self.nic.region_endpoint().is_some());
        let longest = polled.iter().map(|queue| match queue.fd() {
            None => POLL_INTERVALS[usize::from(is_idle)],
            Some(_) if !queue.may_sleep() => Duration::ZERO,
            Some(fd) => {
                fds.push(fd);
                Duration::MAX
            }
        });
        Ok(longest.min().unwrap_or(Duration::MAX))
    }
}
