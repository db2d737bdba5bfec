//! Transfers with a segment that no NIC can reach.
//!
//! The peer names a bounce buffer of its own in a request. This rank reads or writes that buffer,
//! copies between its own and the segment, and replies with an `errno` as immediate data.

use std::sync::Arc;

use super::Engine;
use super::link::{CREDITS, LinkId, Sent};
use super::pool::{Buffer, CHUNK, Use};
use crate::rma::queue::{Completion, Local, Operation, Remote};
use crate::rma::segment::Gate;
use crate::rma::wire::{Reader, garbled, packed};
use crate::{Error, ErrorKind, Result};

/// The room for one request.
pub(super) const MESSAGE_LEN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) segment: u64,
    pub(super) offset: u64,
    pub(super) len: usize,
    pub(super) is_put: bool,
    pub(super) buffer: Remote,
}

impl Request {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        packed([
            self.segment,
            self.offset,
            self.len as u64,
            self.is_put.into(),
            self.buffer.addr,
            self.buffer.rkey,
        ])
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let [segment, offset, len, is_put, addr, rkey] = Reader(bytes).words()?;
        if len > CHUNK as u64 {
            return Err(garbled());
        }
        Ok(Self {
            segment,
            offset,
            len: len as usize,
            is_put: is_put != 0,
            buffer: Remote { addr, rkey },
        })
    }
}

/// A request whose bytes are moving between the two ranks' buffers.
pub(super) struct Service {
    request: Request,
    pub(super) buffer: Buffer,
}

impl Engine {
    /// Sets the segments that peers may ask about.
    pub(in crate::rma) fn expose<'a>(&mut self, gates: impl Iterator<Item = &'a Arc<Gate>>) {
        self.exposed = gates.map(|gate| (gate.id, Arc::clone(gate))).collect();
    }

    /// Takes in a request or a reply.
    pub(super) fn receive(
        &mut self,
        id: LinkId,
        buffer: usize,
        completion: &Completion,
    ) -> Result<()> {
        let link = self.links.get_mut(&id).expect("the caller has checked");
        let message = link
            .receives
            .read(buffer * MESSAGE_LEN, completion.received().min(MESSAGE_LEN));
        link.post_receive(buffer, &self.pool)?;
        let Some(errno) = completion.immediate() else {
            if link.requests.len() == CREDITS {
                return Err(garbled());
            }
            link.requests.push_back(Request::from_bytes(&message)?);
            if link.requests.len() == 1 {
                self.needy.push_back(id);
            }
            return Ok(());
        };
        let (chunk, rank) = (link.unanswered.pop().ok_or_else(garbled)?, id.rank);
        let outcome = match errno as i32 {
            0 => Ok(()),
            libc::ESTALE => Err(Error::new(
                ErrorKind::Stale,
                libc::ESTALE,
                format!("rank {rank} has destroyed the segment"),
            )
            .remedy("publish again, which shows what is left")),
            errno => Err(Error::new(
                ErrorKind::Peer,
                errno,
                format!("rank {rank} cannot copy to or from its segment"),
            )
            .remedy("see its log")),
        };
        self.end_chunk(id.nic, chunk, outcome);
        Ok(())
    }

    /// Starts on the next request of each link that has room.
    pub(super) fn serve(&mut self) {
        for _ in 0..self.needy.len() {
            let Some(id) = self.needy.pop_front() else {
                return;
            };
            while self.start_service(id).is_some() {}
            if self
                .links
                .get(&id)
                .is_some_and(|link| !link.requests.is_empty())
            {
                self.needy.push_back(id);
            }
        }
    }

    fn start_service(&mut self, id: LinkId) -> Option<()> {
        let link = self
            .links
            .get_mut(&id)
            .filter(|link| !link.is_serving && link.has_room_to_serve())?;
        let buffer = self.pool.take(Use::Serving, link.requests.front()?.len)?;
        let request = link.requests.pop_front()?;
        link.is_serving = true;
        let (local, service) = (
            self.pool.local(id.nic, buffer.bytes),
            Service { request, buffer },
        );
        if request.is_put {
            self.post(
                id,
                Operation::Read(request.buffer),
                local,
                Sent::Service(service),
            );
        } else if let Err(errno) = self.copy(&service) {
            self.reply(id, service, errno);
        } else {
            self.post(
                id,
                Operation::Write(request.buffer),
                local,
                Sent::Service(service),
            );
        }
        Some(())
    }

    /// The reply takes the place in the send queue that the service has just left.
    pub(super) fn end_service(&mut self, id: LinkId, service: Service) {
        let copied = if service.request.is_put {
            self.copy(&service)
        } else {
            Ok(())
        };
        self.reply(id, service, copied.err().unwrap_or(0));
    }

    fn copy(&mut self, Service { request, buffer }: &Service) -> Result<(), i32> {
        let gate = self.exposed.get(&request.segment).ok_or(libc::ESTALE)?;
        let copied = gate.enter(|slot| {
            let bytes = slot
                .bytes()
                .part(request.offset.try_into().unwrap_or(usize::MAX), request.len)?;
            let (to, from) = if request.is_put {
                (bytes, buffer.bytes)
            } else {
                (buffer.bytes, bytes)
            };
            // SAFETY: the gate keeps the segment, which peers may read and write.
            unsafe { to.copy_from(from) }
        });
        copied.ok_or(libc::ESTALE)?.map_err(|error| {
            log::warn!("cannot serve a peer: {error}");
            error.errno()
        })?;
        self.stats.served_bytes += request.len as u64;
        Ok(())
    }

    fn reply(&mut self, id: LinkId, service: Service, errno: i32) {
        self.pool.give(service.buffer);
        self.links
            .entry(id)
            .and_modify(|link| link.is_serving = false);
        self.post(id, Operation::Send, Local::default(), Sent::Message)
            .immediate = Some(errno as u32);
    }
}
