//! One connection: to one rank, through one NIC.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::job::Chunk;
use super::pool::{Buffer, Pool, Use};
use super::serve::{MESSAGE_LEN, Request, Service};
use super::{Engine, Rail};
use crate::rma::queue::{Local, Operation, QueueOptions, RcQueue, Work};
use crate::{Nic, Result};

const SEND_DEPTH: u32 = 72;
/// Places in the send queue that only serving may take.
const RESERVED: usize = 8;
/// How many requests a peer may have waiting. A receive is posted for each, and for each reply,
/// so that no send ever stalls the connection.
pub(super) const CREDITS: usize = 4;
const RECEIVES: usize = 2 * CREDITS;
pub(super) const RECEIVE_BYTES: usize = RECEIVES * MESSAGE_LEN;
pub(super) const COMPLETIONS: u32 = SEND_DEPTH + RECEIVES as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LinkId {
    pub(super) rank: u32,
    pub(super) nic: Nic,
}

impl LinkId {
    pub(super) fn all_of(rank: u32) -> RangeInclusive<Self> {
        let on = |index| Self {
            rank,
            nic: Nic::new(index),
        };
        on(0)..=on(u32::MAX)
    }
}

/// What a work request's id says.
#[derive(Clone, Copy, Default)]
pub(super) struct Tag {
    /// `None` for datagrams.
    pub(super) rank: Option<u32>,
    /// Tells a link's completions from those that its predecessor left behind.
    pub(super) serial: u32,
    /// The buffer's number, or `None` for the send queue.
    pub(super) receive: Option<usize>,
}

impl Tag {
    pub(super) fn id(self) -> u64 {
        let rank = self.rank.map_or(0, |rank| u64::from(rank) + 1);
        u64::from(self.serial) << 32
            | rank << 8
            | self.receive.map_or(0, |buffer| buffer as u64 + 1)
    }

    pub(super) fn from_id(id: u64) -> Self {
        Self {
            rank: (id as u32 >> 8).checked_sub(1),
            serial: (id >> 32) as u32,
            receive: usize::from(id as u8).checked_sub(1),
        }
    }
}

/// A queue that knows for how long it has stood still.
pub(super) struct Waiting<T> {
    items: VecDeque<T>,
    since: Instant,
}

impl<T> Waiting<T> {
    fn new() -> Self {
        Self {
            items: VecDeque::new(),
            since: Instant::now(),
        }
    }

    pub(super) fn push(&mut self, item: T) {
        if self.items.is_empty() {
            self.since = Instant::now();
        }
        self.items.push_back(item);
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.since = Instant::now();
        self.items.pop_front()
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn waited(&self, now: Instant) -> Duration {
        if self.is_empty() {
            Duration::ZERO
        } else {
            now.saturating_duration_since(self.since)
        }
    }
}

/// What a request in the send queue is for.
pub(super) enum Sent {
    Chunk(Chunk),
    Service(Service),
    /// A request or a reply, whose own completion means nothing.
    Message,
}

pub(super) struct Link {
    pub(super) queue: RcQueue,
    pub(super) tag: Tag,
    nic: Nic,
    pub(super) sent: Waiting<Sent>,
    /// The last of `sent`, which the NIC has not been given yet.
    unposted: Vec<Work>,
    /// Chunks that the peer has been asked to serve.
    pub(super) unanswered: Waiting<Chunk>,
    /// What the peer has asked for. One is served at a time, so that replies are in order.
    pub(super) requests: VecDeque<Request>,
    pub(super) is_serving: bool,
    pub(super) receives: Buffer,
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
            tag: Tag {
                rank: Some(id.rank),
                serial,
                receive: None,
            },
            nic: id.nic,
            sent: Waiting::new(),
            unposted: Vec::new(),
            unanswered: Waiting::new(),
            requests: VecDeque::new(),
            is_serving: false,
            receives: pool
                .take(Use::Receiving, RECEIVE_BYTES)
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

    pub(super) fn post_receive(&self, buffer: usize, pool: &Pool) -> Result<()> {
        let local = pool.local(
            self.nic,
            self.receives.part(buffer * MESSAGE_LEN, MESSAGE_LEN),
        );
        let id = Tag {
            receive: Some(buffer),
            ..self.tag
        }
        .id();
        // SAFETY: the buffers go back to the pool only after the queue pair is dropped.
        unsafe { self.queue.post_receive(id, local) }
    }

    /// Whether this rank's own transfers may add a request.
    pub(super) fn has_room(&self) -> bool {
        self.sent.len() + RESERVED < self.queue.send_depth() as usize
    }

    pub(super) fn has_room_to_serve(&self) -> bool {
        self.sent.len() < self.queue.send_depth() as usize
    }

    pub(super) fn ring(&mut self) -> Result<()> {
        // SAFETY: each request's `Sent` keeps its memory until it completes or the link is closed.
        let posted = unsafe { self.queue.post(&self.unposted) };
        self.unposted.clear();
        Ok(posted?)
    }

    /// Stops the NIC, and gives what was outstanding.
    pub(super) fn close(self, pool: &mut Pool) -> impl Iterator<Item = Sent> + use<> {
        drop(self.queue);
        pool.give(self.receives);
        self.sent
            .items
            .into_iter()
            .chain(self.unanswered.items.into_iter().map(Sent::Chunk))
    }
}

impl Engine {
    /// Queues a request on a link that exists and has room.
    pub(super) fn post(
        &mut self,
        id: LinkId,
        operation: Operation,
        local: Local,
        sent: Sent,
    ) -> &mut Work {
        let link = self.links.get_mut(&id).expect("the caller has checked");
        if link.unposted.is_empty() {
            self.unrung.push(id);
        }
        link.sent.push(sent);
        link.unposted
            .push(Work::new(link.tag.id(), operation, local));
        link.unposted.last_mut().expect("it was just pushed")
    }
}
