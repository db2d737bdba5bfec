//! One connection: to one rank, through one NIC.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::pool::{Buffer, Partition, Pool};
use super::rail::Rail;
use super::request::{CopyRequest, MESSAGE_LEN};
use super::tag::{LinkId, Tag};
use crate::Result;
use crate::rma::errors::garbled;
use crate::rma::queue::{Local, Operation, QueueOptions, RcQueue, Work};
use crate::space::Bytes;

const SEND_DEPTH: u32 = 72;
/// Entries of the send queue that only serving may take.
const FOR_SERVING: usize = 8;
/// How many copy requests a peer may have waiting. A receive is posted for each, and for each
/// reply, so that no send ever stalls the connection.
const CREDITS: usize = 4;
const RECEIVES: usize = 2 * CREDITS;
pub(super) const RECEIVE_BYTES: usize = RECEIVES * MESSAGE_LEN;
pub(super) const COMPLETIONS: u32 = SEND_DEPTH + RECEIVES as u32;

/// The part of a job that one work request moves.
pub(super) struct Chunk {
    pub(super) job: u64,
    pub(super) link: LinkId,
    /// Zero for a read-back.
    pub(super) len: usize,
    pub(super) buffer: Option<Buffer>,
    /// Where a bounced get's bytes belong.
    pub(super) sink: Option<Bytes>,
}

/// A peer's copy request, and this rank's buffer for it.
pub(super) struct Service {
    pub(super) request: CopyRequest,
    pub(super) buffer: Buffer,
}

/// What a work request in the send queue is for.
pub(super) enum Sent {
    Chunk(Chunk),
    Service(Service),
    /// A copy request or a reply, whose own completion means nothing.
    Message,
}

/// An entry of one link's send queue, kept free while the engine is unlocked for a copy.
pub(super) struct Reservation {
    link: LinkId,
    serial: u32,
    has_credit: bool,
}

impl Reservation {
    pub(super) fn link(&self) -> LinkId {
        self.link
    }
}

/// A queue that knows for how long it has stood still.
struct TimedQueue<T> {
    items: VecDeque<T>,
    since: Instant,
}

impl<T> TimedQueue<T> {
    fn new() -> Self {
        Self {
            items: VecDeque::new(),
            since: Instant::now(),
        }
    }

    fn push(&mut self, item: T) {
        if self.items.is_empty() {
            self.since = Instant::now();
        }
        self.items.push_back(item);
    }

    fn pop(&mut self) -> Option<T> {
        self.since = Instant::now();
        self.items.pop_front()
    }

    fn is_older(&self, now: Instant, limit: Duration) -> bool {
        !self.items.is_empty() && now.saturating_duration_since(self.since) > limit
    }
}

pub(super) struct Link {
    queue: RcQueue,
    id: LinkId,
    serial: u32,
    sent: TimedQueue<Sent>,
    /// The last of `sent`, which the NIC has not been given yet.
    unposted: Vec<Work>,
    /// Chunks that the peer has been asked to copy.
    unanswered: TimedQueue<Chunk>,
    reserved_entries: usize,
    reserved_credits: usize,
    /// What the peer has asked for. One is served at a time, so that replies are in order.
    requests: VecDeque<CopyRequest>,
    is_serving: bool,
    receives: Buffer,
}

impl Link {
    pub(super) fn new(
        id: LinkId,
        serial: u32,
        rail: &Rail,
        timeout: Duration,
        pool: &mut Pool,
    ) -> Result<Self> {
        let options = QueueOptions {
            send_depth: SEND_DEPTH,
            receive_depth: RECEIVES as u32,
            // The NIC rounds down, by up to half. The engine's own clock keeps the limit.
            timeout: timeout.saturating_mul(2),
            ..QueueOptions::default()
        };
        let link = Self {
            queue: RcQueue::new(&rail.port, &rail.completions, &rail.completions, &options)?,
            id,
            serial,
            sent: TimedQueue::new(),
            unposted: Vec::new(),
            unanswered: TimedQueue::new(),
            reserved_entries: 0,
            reserved_credits: 0,
            requests: VecDeque::new(),
            is_serving: false,
            receives: pool
                .take(Partition::Receiving, RECEIVE_BYTES)
                .expect("the pool has room for every link"),
        };
        match (0..RECEIVES).try_for_each(|buffer| link.post_receive(buffer, pool)) {
            Ok(()) => Ok(link),
            Err(error) => {
                drop(link.close(pool));
                Err(error)
            }
        }
    }

    pub(super) fn queue(&self) -> &RcQueue {
        &self.queue
    }

    pub(super) fn serial(&self) -> u32 {
        self.serial
    }

    fn work_id(&self, receive: Option<usize>) -> u64 {
        Tag {
            rank: Some(self.id.rank),
            serial: self.serial,
            receive,
        }
        .id()
    }

    fn post_receive(&self, buffer: usize, pool: &Pool) -> Result<()> {
        let local = pool.local(
            self.id.nic,
            self.receives.part(buffer * MESSAGE_LEN, MESSAGE_LEN),
        );
        // SAFETY: the buffers go back to the pool only after the queue pair is dropped.
        unsafe { self.queue.post_receive(self.work_id(Some(buffer)), local) }
    }

    /// Copies a message out of its receive buffer, and posts that buffer again.
    pub(super) fn take_message(&self, buffer: usize, len: usize, pool: &Pool) -> Result<Vec<u8>> {
        let message = self
            .receives
            .read(buffer * MESSAGE_LEN, len.min(MESSAGE_LEN));
        self.post_receive(buffer, pool).map(|()| message)
    }

    fn free_entries(&self) -> usize {
        (self.queue.send_depth() as usize)
            .saturating_sub(self.sent.items.len() + self.reserved_entries)
    }

    /// Whether this rank's own transfers may add a work request.
    pub(super) fn has_room(&self) -> bool {
        self.free_entries() > FOR_SERVING
    }

    /// Whether the peer has a receive posted for another copy request.
    pub(super) fn has_credit(&self) -> bool {
        self.unanswered.items.len() + self.reserved_credits < CREDITS
    }

    pub(super) fn reserve(&mut self, has_credit: bool) -> Reservation {
        self.reserved_entries += 1;
        self.reserved_credits += usize::from(has_credit);
        Reservation {
            link: self.id,
            serial: self.serial,
            has_credit,
        }
    }

    /// Frees a reserved entry for use. False if the reservation was an earlier link's.
    pub(super) fn redeem(&mut self, reservation: Reservation) -> bool {
        let is_ours = reservation.serial == self.serial;
        if is_ours {
            self.reserved_entries -= 1;
            self.reserved_credits -= usize::from(reservation.has_credit);
        }
        is_ours
    }

    pub(super) fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Adds a work request, for the next [`post`](Self::post).
    pub(super) fn enqueue(&mut self, operation: Operation, local: Local, sent: Sent) -> &mut Work {
        self.sent.push(sent);
        self.unposted
            .push(Work::new(self.work_id(None), operation, local));
        self.unposted.last_mut().expect("it was just pushed")
    }

    pub(super) fn post(&mut self) -> Result<()> {
        // SAFETY: each request's `Sent` keeps its memory until it completes or the link is closed.
        let posted = unsafe { self.queue.post(&self.unposted) };
        self.unposted.clear();
        Ok(posted?)
    }

    pub(super) fn has_sent(&self) -> bool {
        !self.sent.items.is_empty()
    }

    /// The oldest work request, which has completed.
    pub(super) fn pop_sent(&mut self) -> Option<Sent> {
        self.sent.pop()
    }

    pub(super) fn await_reply(&mut self, chunk: Chunk) {
        self.unanswered.push(chunk);
    }

    /// The chunk that a reply is for.
    pub(super) fn pop_unanswered(&mut self) -> Result<Chunk> {
        self.unanswered.pop().ok_or_else(garbled)
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub(super) fn push_request(&mut self, request: CopyRequest) -> Result<()> {
        if self.requests.len() == CREDITS {
            return Err(garbled());
        }
        self.requests.push_back(request);
        Ok(())
    }

    /// Takes the peer's next request, if it can be served now.
    pub(super) fn start_service(&mut self, pool: &mut Pool) -> Option<Service> {
        if self.is_serving || self.free_entries() == 0 {
            return None;
        }
        let buffer = pool.take(Partition::Serving, self.requests.front()?.len)?;
        self.is_serving = true;
        self.requests
            .pop_front()
            .map(|request| Service { request, buffer })
    }

    pub(super) fn end_service(&mut self) {
        self.is_serving = false;
    }

    /// If the peer has been silent for longer than `timeout`, the remedy for that.
    pub(super) fn silence(&self, now: Instant, timeout: Duration) -> Option<&'static str> {
        if self.sent.is_older(now, timeout) {
            return Some("check that it is running, or raise PINFOLD_PEER_TIMEOUT");
        }
        self.unanswered.is_older(now, timeout).then_some(
            "its segment is not registered, so it must call progress within PINFOLD_PEER_TIMEOUT",
        )
    }

    /// Stops the NIC, and gives the chunks that were outstanding.
    pub(super) fn close(self, pool: &mut Pool) -> Vec<Chunk> {
        drop(self.queue);
        pool.give(self.receives);
        let mut chunks = Vec::new();
        for sent in self.sent.items {
            match sent {
                Sent::Chunk(chunk) => chunks.push(chunk),
                Sent::Service(service) => pool.give(service.buffer),
                Sent::Message => {}
            }
        }
        chunks.extend(self.unanswered.items);
        chunks
    }
}
