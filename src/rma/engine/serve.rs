//! Copying for peers, to and from segments that no NIC can reach.
//!
//! The peer names a bounce buffer of its own in a request. This rank reads or writes that buffer,
//! copies between its own and the segment, and replies with an `errno` as immediate data.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::link::{Reservation, Sent, Service};
use super::links::Links;
use super::request::CopyRequest;
use super::tag::LinkId;
use super::task::{Resources, Task};
use crate::rma::queue::{Local, Operation};
use crate::rma::segment::WeakSegment;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Server {
    /// The segments that peers may ask about, by id.
    segments: HashMap<u64, Arc<WeakSegment>>,
    /// Links with requests that have not been started.
    waiting: VecDeque<LinkId>,
}

impl Server {
    pub(super) fn expose<'a>(&mut self, segments: impl Iterator<Item = &'a Arc<WeakSegment>>) {
        self.segments = segments
            .map(|segment| (segment.id(), Arc::clone(segment)))
            .collect();
    }

    pub(super) fn accept(&mut self, id: LinkId, message: &[u8], links: &mut Links) -> Result<()> {
        let link = links.at(id);
        if !link.has_requests() {
            self.waiting.push_back(id);
        }
        link.push_request(CopyRequest::from_bytes(message)?)
    }

    /// Starts on the next request of each link that has room.
    pub(super) fn start_services(&mut self, resources: &mut Resources) {
        for _ in 0..self.waiting.len() {
            let Some(id) = self.waiting.pop_front() else {
                return;
            };
            let Some(link) = resources.links.get(id) else {
                continue;
            };
            let service = link.start_service(&mut resources.pool);
            if link.has_requests() {
                self.waiting.push_back(id);
            }
            match service {
                Some(service) if service.request.is_put => exchange_buffers(id, service, resources),
                Some(service) => self.start_copy(id, service, resources),
                None => {}
            }
        }
    }

    /// Follows the completion of the read or the write between the two ranks' buffers. What comes
    /// next takes the entry of the send queue that this has left.
    pub(super) fn end_exchange(&self, id: LinkId, service: Service, resources: &mut Resources) {
        match service.request.is_put {
            true => self.start_copy(id, service, resources),
            false => reply(id, service, 0, resources),
        }
    }

    fn start_copy(&self, id: LinkId, service: Service, resources: &mut Resources) {
        resources.tasks.push_back(Task::Serve {
            segment: self.segments.get(&service.request.segment).cloned(),
            reservation: resources.links.at(id).reserve(false),
            service,
        });
    }
}

/// Follows a [`Task::Serve`].
pub(super) fn end_copy(
    service: Service,
    reservation: Reservation,
    copied: Result<()>,
    resources: &mut Resources,
) {
    let id = reservation.link();
    if copied.is_ok() {
        resources.stats.served_bytes += service.request.len as u64;
    }
    if resources.links.redeem(reservation).is_err() {
        return resources.pool.give(service.buffer);
    }
    match copied {
        Err(error) => reply(id, service, error.errno(), resources),
        Ok(()) if service.request.is_put => reply(id, service, 0, resources),
        Ok(()) => exchange_buffers(id, service, resources),
    }
}

fn exchange_buffers(id: LinkId, service: Service, resources: &mut Resources) {
    let operation = match service.request.is_put {
        true => Operation::Read(service.request.buffer),
        false => Operation::Write(service.request.buffer),
    };
    let local = resources.pool.local(id.nic, service.buffer.bytes());
    resources
        .links
        .enqueue(id, operation, local, Sent::Service(service));
}

fn reply(id: LinkId, service: Service, errno: i32, Resources { links, pool, .. }: &mut Resources) {
    pool.give(service.buffer);
    links.at(id).end_service();
    links
        .enqueue(id, Operation::Send, Local::default(), Sent::Message)
        .immediate = Some(errno as u32);
}

/// What a reply from `rank` means to the rank that asked.
pub(super) fn outcome_of_reply(rank: u32, errno: i32) -> Result<()> {
    match errno {
        0 => Ok(()),
        libc::ESTALE => Err(Error::new(
            ErrorKind::Stale,
            errno,
            format!("rank {rank} has destroyed the segment"),
        )
        .remedy("publish again, which shows what is left")),
        _ => Err(Error::new(
            ErrorKind::Peer,
            errno,
            format!("rank {rank} cannot copy to or from its segment"),
        )
        .remedy("see its log")),
    }
}
