//! What an outbound link has in flight: it cuts a part into requests, and ends each.

use std::collections::HashMap;

use super::keys::SegmentKeys;
use crate::callback::call_out;
use crate::rma::batch::Action;
use crate::rma::engine::frame::{Frame, Request};
use crate::rma::engine::link::Link;
use crate::rma::engine::part::{Part, Step, Stripe};
use crate::rma::engine::resources::Resources;
use crate::rma::engine::task::{Chunk, Done};
use crate::rma::errors::garbled;
use crate::rma::queue::{Operation, Remote};
use crate::rma::remote::RemoteSegment;
use crate::space::Bytes;
use crate::{Error, ErrorKind, Result};

/// The longest request. Completions are how a peer shows that it lives, so they must keep coming.
const LONGEST: usize = 1 << 20;
/// The most bytes in flight, which is all that a frame may have to wait behind.
const WINDOW: usize = 8 << 20;
/// How many notices may await their replies, and how many atomics and copies.
const REQUESTS: usize = 64;

/// What a reply is awaited for.
enum Awaited {
    Keys(u64),
    Copy(Chunk, RemoteSegment),
    Atomic {
        part: u64,
        old: Bytes,
        segment: RemoteSegment,
    },
    Notice {
        part: u64,
    },
}

/// How a chunk in a bounce buffer reaches its segment.
struct Destination {
    segment: RemoteSegment,
    offset: u64,
    /// `None` if the segment's owner copies.
    remote: Option<Remote>,
}

/// A part of which a request has ended, and how.
pub(super) type Ended = Option<(u64, Result<()>)>;

pub(super) struct Traffic {
    pub(super) link: Link<Chunk>,
    pub(super) keys: SegmentKeys,
    awaited: HashMap<u64, Awaited>,
    last_request: u64,
    notices_out: usize,
    bytes_out: usize,
    /// A task is copying a put's bytes in. Nothing overtakes it.
    copying_in: Option<Destination>,
}

impl Traffic {
    pub(super) fn new(link: Link<Chunk>) -> Self {
        Self {
            link,
            keys: SegmentKeys::default(),
            awaited: HashMap::new(),
            last_request: 0,
            notices_out: 0,
            bytes_out: 0,
            copying_in: None,
        }
    }

    pub(super) fn awaits_reply(&self) -> bool {
        !self.awaited.is_empty()
    }

    fn await_reply(&mut self, awaited: Awaited) -> u64 {
        self.last_request += 1;
        self.awaited.insert(self.last_request, awaited);
        self.last_request
    }

    fn ask(&mut self, segment: u64, request: Request, awaited: Awaited) {
        let id = self.await_reply(awaited);
        self.link.send(&Frame::Request {
            id,
            segment,
            request,
        });
    }

    pub(super) fn ask_for_keys(&mut self, stripe: &Stripe) {
        let (segment, id) = (&stripe.segment, stripe.segment.info().id);
        let needs_keys = segment.is_registered() && !matches!(stripe.action, Action::Atomic(_));
        if needs_keys && self.keys.must_ask(segment) {
            self.ask(id, Request::Keys, Awaited::Keys(id));
        }
    }

    /// Issues a part's next request. False if that must wait.
    pub(super) fn issue(
        &mut self,
        id: u64,
        part: &mut Part,
        resources: &mut Resources,
    ) -> Result<bool> {
        let (job, progress) = (part.job, &mut part.progress);
        let chunk = Chunk {
            job,
            part: id,
            len: 0,
            buffer: None,
            sink: None,
        };
        match part.steps.get(progress.step) {
            Some(Step::Notice(bytes)) => {
                if !self.link.is_ready() || self.notices_out == REQUESTS {
                    return Ok(false);
                }
                let (id, bytes) = (
                    self.await_reply(Awaited::Notice { part: id }),
                    bytes.clone(),
                );
                self.link.send(&Frame::Notice { id, bytes });
                self.notices_out += 1;
                (progress.step, progress.is_unrepeatable) = (progress.step + 1, true);
            }
            _ if !self.link.has_room() || self.copying_in.is_some() => return Ok(false),
            Some(Step::Stripe(stripe)) => {
                let Some((len, remote)) =
                    self.issue_stripe(stripe, progress.bytes, chunk, resources)?
                else {
                    return Ok(false);
                };
                if let (Action::Put, Some(remote), true) =
                    (stripe.action, remote, self.link.needs_read_back())
                {
                    progress.read_back = Some((stripe.segment.clone(), remote));
                }
                progress.is_unrepeatable |= matches!(stripe.action, Action::Atomic(_));
                progress.bytes += len;
                if progress.bytes == stripe.local.len {
                    (progress.step, progress.bytes) = (progress.step + 1, 0);
                }
            }
            // A read pushes the link's earlier writes ahead of it into memory.
            None => {
                let (segment, remote) = progress.read_back.take().expect("the part is not issued");
                self.check_keys(&segment)?;
                self.link
                    .enqueue(Operation::Read(remote), self.link.scratch(), chunk);
            }
        }
        progress.outstanding += 1;
        Ok(true)
    }

    fn check_keys(&self, segment: &RemoteSegment) -> Result<()> {
        self.keys
            .has(segment)
            .then_some(())
            .ok_or_else(|| segment.destroyed())
    }

    /// Issues what follows the first `done` bytes. Gives its length, and where a NIC takes it.
    fn issue_stripe(
        &mut self,
        stripe: &Stripe,
        done: usize,
        mut chunk: Chunk,
        resources: &mut Resources,
    ) -> Result<Option<(usize, Option<Remote>)>> {
        let (segment, offset) = (&stripe.segment, stripe.offset + done as u64);
        segment.check_alive()?;
        let is_served = !segment.is_registered() || matches!(stripe.action, Action::Atomic(_));
        if self.bytes_out >= WINDOW
            || is_served && self.awaited.len() - self.notices_out >= REQUESTS
        {
            return Ok(None);
        }
        if let Action::Atomic(atomic) = stripe.action {
            let awaited = Awaited::Atomic {
                part: chunk.part,
                old: stripe.local,
                segment: segment.clone(),
            };
            self.ask(segment.info().id, Request::Atomic(offset, atomic), awaited);
            return Ok(Some((stripe.local.len, None)));
        }
        let (remote, reach) = match self.keys.resolve(segment, offset) {
            _ if is_served => (None, usize::MAX),
            Some((remote, reach)) => (Some(remote), reach),
            None => {
                self.ask_for_keys(stripe);
                return Ok(None);
            }
        };
        let longest = LONGEST.min(self.link.max_message()).min(reach);
        let bytes = stripe
            .local
            .part(done, longest.min(stripe.local.len - done))?;
        let is_put = matches!(stripe.action, Action::Put);
        if let Some((remote, local)) = remote.zip(stripe.keyed(self.link.nic, bytes)) {
            (chunk.len, self.bytes_out) = (local.len, self.bytes_out + local.len);
            self.link.enqueue(operation(is_put, remote), local, chunk);
            return Ok(Some((local.len, Some(remote))));
        }
        let Some(buffer) = self.link.take_buffer(bytes.len, resources) else {
            return Ok(None);
        };
        let (bytes, len) = (bytes.part(0, buffer.area.len())?, buffer.area.len());
        (chunk.len, chunk.buffer, self.bytes_out) = (len, Some(buffer), self.bytes_out + len);
        let destination = Destination {
            segment: segment.clone(),
            offset,
            remote,
        };
        match is_put {
            true => self.copy_in(bytes, chunk, destination, resources),
            false => self.enqueue_bounced(
                Chunk {
                    sink: Some(bytes),
                    ..chunk
                },
                destination,
            ),
        }
        Ok(Some((len, remote)))
    }

    fn copy_in(&mut self, source: Bytes, chunk: Chunk, to: Destination, resources: &mut Resources) {
        let (buffer, serial) = (buffered(&chunk), self.link.serial);
        if source.is_host() {
            // SAFETY: the chunk owns its buffer, and a job's memory is valid until its parts end.
            unsafe { buffer.as_ptr().copy_from(source.as_ptr(), source.len) };
            return self.enqueue_bounced(chunk, to);
        }
        self.copying_in = Some(to);
        resources.jobs.hold(chunk.job);
        // SAFETY: as above, and the job is held.
        let copy = move || call_out(|| unsafe { buffer.copy_from(source) });
        resources
            .agenda
            .push(move || Done::CopiedIn(serial, chunk, copy()));
    }

    pub(super) fn end_copy_in(
        &mut self,
        chunk: Chunk,
        copied: Result<()>,
        resources: &mut Resources,
    ) -> Ended {
        let to = self.copying_in.take().expect("the task was this link's");
        match copied.and_then(|()| to.remote.map_or(Ok(()), |_| self.check_keys(&to.segment))) {
            Ok(()) => self.enqueue_bounced(chunk, to),
            failed => return self.end_chunk(chunk, failed, resources),
        }
        None
    }

    /// Enqueues a chunk whose buffer is ready: filled for a put, or free for a get.
    fn enqueue_bounced(
        &mut self,
        chunk: Chunk,
        Destination {
            segment,
            offset,
            remote,
        }: Destination,
    ) {
        let (area, is_put) = (
            chunk.buffer.as_ref().expect("it is bounced").area,
            chunk.sink.is_none(),
        );
        match remote {
            Some(remote) => {
                self.link
                    .enqueue(operation(is_put, remote), area.local(), chunk)
                    .inline = is_put
            }
            None => {
                let request = Request::Copy {
                    offset,
                    len: chunk.len,
                    is_put,
                    buffer: area.remote(),
                };
                self.ask(segment.info().id, request, Awaited::Copy(chunk, segment));
            }
        }
    }

    /// Ends a chunk, unless a task must first copy its bytes out of its buffer.
    pub(super) fn end_chunk(
        &mut self,
        mut chunk: Chunk,
        outcome: Result<()>,
        resources: &mut Resources,
    ) -> Ended {
        if let (Ok(()), Some(sink)) = (&outcome, chunk.sink.take()) {
            let (buffer, serial) = (buffered(&chunk), self.link.serial);
            if !sink.is_host() {
                resources.jobs.hold(chunk.job);
                // SAFETY: the NIC is done with the chunk's buffer, and the job is held.
                let copy = move || call_out(|| unsafe { sink.copy_from(buffer) });
                resources
                    .agenda
                    .push(move || Done::CopiedOut(serial, chunk, copy()));
                return None;
            }
            // SAFETY: the NIC is done with the buffer, and a job's memory is valid until its parts end.
            unsafe { sink.as_ptr().copy_from(buffer.as_ptr(), sink.len) };
        }
        match (&outcome, &chunk.buffer) {
            (Err(_), _) => {}
            _ if chunk.len == 0 => resources.stats.read_backs += 1,
            (_, Some(_)) => resources.stats.bounced_bytes += chunk.len as u64,
            (_, None) => resources.stats.count_zero_copy(self.link.nic, chunk.len),
        }
        self.bytes_out -= chunk.len;
        if let Some(buffer) = chunk.buffer {
            self.link.give_buffer(buffer, resources);
        }
        Some((chunk.part, outcome))
    }

    /// An error here is the link's end.
    pub(super) fn take_reply(
        &mut self,
        id: u64,
        errno: i32,
        bytes: &[u8],
        resources: &mut Resources,
    ) -> Result<Ended> {
        let outcome = |segment: &RemoteSegment| match errno {
            0 => Ok(()),
            libc::ESTALE => Err(segment.destroyed()),
            _ => Err(refusal(errno, bytes).context(format_args!("rank {}", segment.rank()))),
        };
        Ok(match self.awaited.remove(&id).ok_or_else(garbled)? {
            Awaited::Keys(segment) => {
                match errno {
                    0 => self.keys.take_reply(segment, bytes)?,
                    libc::ESTALE => self.keys.remove(segment),
                    _ => return Err(refusal(errno, bytes)),
                }
                None
            }
            Awaited::Copy(chunk, segment) => self.end_chunk(chunk, outcome(&segment), resources),
            Awaited::Atomic { part, old, segment } => {
                if errno == 0 {
                    let value = u64::from_le_bytes(bytes.try_into().map_err(|_| garbled())?);
                    // SAFETY: it is eight bytes of the host's, valid until the job's parts end.
                    unsafe { old.as_ptr().cast::<u64>().write_unaligned(value) };
                }
                Some((part, outcome(&segment)))
            }
            Awaited::Notice { part } => {
                self.notices_out -= 1;
                resources.stats.notices_sent += 1;
                Some((part, Ok(())))
            }
        })
    }

    /// Stops the NIC, and gives the buffers back.
    pub(super) fn close(self, resources: &mut Resources) {
        let served = self
            .awaited
            .into_values()
            .filter_map(|awaited| match awaited {
                Awaited::Copy(chunk, _) => Some(chunk),
                Awaited::Keys(_) | Awaited::Atomic { .. } | Awaited::Notice { .. } => None,
            });
        for buffer in self
            .link
            .close(resources)
            .chain(served)
            .filter_map(|chunk| chunk.buffer)
        {
            resources.give(buffer);
        }
    }
}

fn operation(is_put: bool, remote: Remote) -> Operation {
    match is_put {
        true => Operation::Write(remote),
        false => Operation::Read(remote),
    }
}

fn buffered(chunk: &Chunk) -> Bytes {
    chunk
        .buffer
        .as_ref()
        .expect("the chunk is bounced")
        .area
        .bytes()
}

fn refusal(errno: i32, cause: &[u8]) -> Error {
    let cause = String::from_utf8_lossy(cause);
    Error::new(
        ErrorKind::Peer,
        errno,
        format!("the segment's owner says {cause:?}"),
    )
}
