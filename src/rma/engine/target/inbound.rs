//! A link that a peer has made, and its requests, which are served one at a time.
//!
//! For a copy, the peer names a bounce buffer of its own. This rank reads or writes that buffer,
//! and copies between its own and the segment.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::serve::serve;
use crate::Result;
use crate::callback::call_out;
use crate::nic::verbs::PublishedKey;
use crate::rma::engine::frame::{Frame, Hello, Request};
use crate::rma::engine::link::Link;
use crate::rma::engine::resources::Resources;
use crate::rma::engine::task::{Done, Service, ServiceKind, log};
use crate::rma::queue::{Operation, Remote};
use crate::rma::segment::WeakSegment;

/// The segments that peers may ask about, by id.
pub(super) type Exposed = HashMap<u64, Arc<WeakSegment>>;

pub(super) struct Inbound {
    pub(super) link: Link<Service>,
    pub(super) hello: Hello,
    /// Each with its id and its segment.
    requests: VecDeque<(u64, u64, Request)>,
    is_serving: bool,
    /// The segments whose keys the peer has.
    pub(super) given: HashMap<u64, Vec<Arc<PublishedKey>>>,
}

impl Inbound {
    pub(super) fn new(link: Link<Service>, hello: Hello) -> Self {
        Self {
            link,
            hello,
            requests: VecDeque::new(),
            is_serving: false,
            given: HashMap::new(),
        }
    }

    /// Whether the peer is waiting for something that only a completion here lets go.
    pub(super) fn owes_peer(&self) -> bool {
        self.is_serving || !self.requests.is_empty() || self.link.unsent() > 0
    }

    pub(super) fn push_request(&mut self, id: u64, segment: u64, request: Request) {
        self.requests.push_back((id, segment, request));
    }

    pub(super) fn reply(&mut self, id: u64, outcome: Result<Vec<u8>>) {
        let (errno, bytes) = match outcome {
            Ok(bytes) => (0, bytes),
            Err(error) => (error.errno(), error.cause().into()),
        };
        self.link.send(&Frame::Reply { id, errno, bytes });
    }

    /// Starts on the next request, if it can.
    pub(super) fn advance(&mut self, exposed: &Exposed, resources: &mut Resources) {
        let can_start = !self.is_serving && self.link.has_room();
        let Some(&(id, segment, request)) = self.requests.front().filter(|_| can_start) else {
            return;
        };
        let kind = match request {
            Request::Keys => ServiceKind::Keys(Vec::new()),
            Request::Atomic(offset, atomic) => ServiceKind::Atomic(offset, atomic),
            Request::Copy {
                offset,
                len,
                is_put,
                buffer: far,
            } => match self.link.take_buffer(len, resources) {
                Some(buffer) => ServiceKind::Copy {
                    offset,
                    len,
                    is_put,
                    far,
                    buffer,
                },
                None => return,
            },
        };
        self.requests.pop_front();
        self.is_serving = true;
        let service = Service { id, segment, kind };
        match service.kind {
            ServiceKind::Copy {
                is_put: true,
                far,
                ref buffer,
                ..
            } => {
                self.link
                    .enqueue(Operation::Read(far), buffer.area.local(), service);
            }
            _ => self.use_segment(service, exposed, resources),
        }
    }

    fn use_segment(&self, mut service: Service, exposed: &Exposed, resources: &mut Resources) {
        let (segment, serial, nic) = (
            exposed.get(&service.segment).cloned(),
            self.link.serial,
            self.link.nic,
        );
        resources.agenda.push(move || {
            let reply = call_out(|| serve(segment.as_deref(), &mut service, nic));
            if let Some(error) = reply
                .as_ref()
                .err()
                .filter(|error| error.errno() != libc::ESTALE)
            {
                log(log::Level::Warn, &format!("cannot serve a peer: {error}"));
            }
            Done::Served(serial, service, reply)
        });
    }

    /// Follows the read or the write between the two ranks' buffers.
    pub(super) fn end_exchange(
        &mut self,
        service: Service,
        exposed: &Exposed,
        resources: &mut Resources,
    ) {
        match service.kind {
            ServiceKind::Copy { is_put: true, .. } => self.use_segment(service, exposed, resources),
            _ => self.finish(service, Ok(Vec::new()), resources),
        }
    }

    /// Follows the task that has used the segment.
    pub(super) fn end_use(
        &mut self,
        service: Service,
        reply: Result<Vec<u8>>,
        resources: &mut Resources,
    ) {
        match service.kind {
            ServiceKind::Copy {
                is_put: false,
                far,
                ref buffer,
                ..
            } if reply.is_ok() => {
                self.link
                    .enqueue(Operation::Write(far), buffer.area.local(), service);
            }
            _ => self.finish(service, reply, resources),
        }
    }

    fn finish(
        &mut self,
        Service { id, segment, kind }: Service,
        reply: Result<Vec<u8>>,
        resources: &mut Resources,
    ) {
        self.is_serving = false;
        match kind {
            ServiceKind::Keys(keys) if reply.is_ok() => drop(self.given.insert(segment, keys)),
            ServiceKind::Keys(_) | ServiceKind::Atomic(..) => {}
            ServiceKind::Copy {
                offset,
                len,
                is_put,
                far,
                buffer,
            } => {
                let done = if reply.is_ok() { buffer.area.len() } else { 0 };
                resources.stats.served_bytes += done as u64;
                self.link.give_buffer(buffer, resources);
                if (1..len).contains(&done) {
                    let buffer = Remote {
                        addr: far.addr.wrapping_add(done as u64),
                        ..far
                    };
                    let rest = Request::Copy {
                        offset: offset + done as u64,
                        len: len - done,
                        is_put,
                        buffer,
                    };
                    return self.requests.push_front((id, segment, rest));
                }
            }
        }
        self.reply(id, reply);
    }
}

/// Gives back the buffer of a service whose link has been closed.
pub(super) fn abandon(service: Service, resources: &mut Resources) {
    if let ServiceKind::Copy { buffer, .. } = service.kind {
        resources.give(buffer);
    }
}
