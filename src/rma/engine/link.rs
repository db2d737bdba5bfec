//! One end of a connection: its requests, its frames, and for how long its peer has been silent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frame::Frame;
use super::pool::{Buffer, CHUNK, LINK_BYTES};
use super::resources::Resources;
use super::stream::{MESSAGE_LEN, Stream};
use super::task::{Done, Wire};
use crate::callback::call_out;
use crate::rma::area::Area;
use crate::rma::queue::{Local, Operation, Work};
use crate::rma::transport::{Channel, RECEIVES, SEND_DEPTH, Serial, Slot};
use crate::{Error, Nic, Result};

/// The entries of the send queue that reads and writes may take. Messages may take all but one,
/// which is for the request that follows a copy.
const DATA_DEPTH: usize = SEND_DEPTH - RECEIVES;

// A link's memory has its receives, as many messages to send, a buffer, and a word to read into.
const MESSAGES: usize = RECEIVES * MESSAGE_LEN;
const OWN_BUFFER: usize = 2 * MESSAGES;
const SCRATCH: usize = LINK_BYTES - 64;

enum Sent<T> {
    Data(T),
    /// From this buffer.
    Message(usize),
}

/// `T` says what a read or a write is for.
pub(super) struct Link<T> {
    pub(super) serial: Serial,
    pub(super) nic: Nic,
    /// `None` while a task makes it.
    wire: Option<Wire>,
    is_ready: bool,

    /// Requests in order of posting, with gaps where they have completed, and the first one's number.
    sent: VecDeque<Option<Sent<T>>>,
    first_sent: usize,
    /// The last of `sent`, which the channel has not taken yet.
    unposted: Vec<Work>,
    /// The bytes that it has of the pool.
    borrowed: usize,

    stream: Stream,
    free_messages: Vec<usize>,
    /// By receive: the length of a message that waits for those before it.
    arrived: [Option<usize>; RECEIVES],
    next_receive: usize,
    /// Why a receive could not be posted again. What has arrived is still taken in first.
    failure: Option<Error>,

    /// When the first of `sent` became so, or else when the link was made.
    moved_at: Instant,
    heard_at: Instant,
    pinged_at: Option<Instant>,
}

impl<T> Link<T> {
    /// Leaves a task that makes its channel with `open`.
    pub(super) fn new(
        serial: Serial,
        nic: Nic,
        resources: &mut Resources,
        open: impl FnOnce(Result<()>) -> Result<Box<dyn Channel>> + Send + 'static,
    ) -> Self {
        let (reserve, now) = (resources.pool.reserve(), Instant::now());
        resources.agenda.push(move || {
            let wire = call_out(|| {
                let memory = reserve.link_memory(nic);
                let channel = open(memory.as_ref().map(drop).map_err(Clone::clone))?;
                Ok(Wire {
                    channel,
                    memory: Arc::new(memory?),
                })
            });
            Done::Opened(serial, wire)
        });
        Self {
            serial,
            nic,
            wire: None,
            is_ready: false,
            sent: VecDeque::new(),
            first_sent: 0,
            unposted: Vec::new(),
            borrowed: 0,
            stream: Stream::default(),
            free_messages: (0..RECEIVES).collect(),
            arrived: [None; RECEIVES],
            next_receive: 0,
            failure: None,
            moved_at: now,
            heard_at: now,
            pinged_at: None,
        }
    }

    fn wire(&self) -> &Wire {
        self.wire
            .as_ref()
            .expect("a link that is used has been opened")
    }

    fn area(&self, offset: usize, len: usize) -> Area {
        self.wire().memory.area.part(offset, len)
    }

    /// Takes the channel that its task has made, and greets the peer.
    pub(super) fn install(&mut self, wire: Wire) -> Result<()> {
        self.wire = Some(wire);
        (0..RECEIVES).try_for_each(|number| self.post_receive(number))?;
        self.greet()
    }

    pub(super) fn greet(&mut self) -> Result<()> {
        self.wire
            .as_mut()
            .map_or(Ok(()), |wire| wire.channel.greet())
    }

    /// `answer` is the peer's, on the end that has called.
    pub(super) fn make_ready(&mut self, answer: Option<&[u8]>) -> Result<()> {
        if let Some(wire) = self.wire.as_mut().filter(|_| !self.is_ready) {
            answer.map_or(Ok(()), |answer| wire.channel.complete(answer))?;
            (self.is_ready, self.heard_at) = (true, Instant::now());
        }
        Ok(())
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_ready
    }

    pub(super) fn max_message(&self) -> usize {
        self.wire().channel.queue().max_message()
    }

    pub(super) fn needs_read_back(&self) -> bool {
        self.wire().channel.queue().needs_read_back()
    }

    /// Whether a read or a write may be added.
    pub(super) fn has_room(&self) -> bool {
        self.is_ready && self.sent.len() < DATA_DEPTH
    }

    /// The numbers of the requests that may still be out.
    pub(super) fn numbers_out(&self) -> std::ops::Range<usize> {
        self.first_sent..self.first_sent + self.sent.len()
    }

    /// Adds a read or a write, for the next [`post`](Self::post).
    pub(super) fn enqueue(&mut self, operation: Operation, local: Local, purpose: T) -> &mut Work {
        self.add(operation, local, Sent::Data(purpose))
    }

    fn add(&mut self, operation: Operation, local: Local, sent: Sent<T>) -> &mut Work {
        if self.sent.is_empty() {
            self.moved_at = Instant::now();
        }
        let id = Slot::Send(self.numbers_out().end).work_id(self.serial);
        self.sent.push_back(Some(sent));
        self.unposted.push(Work::new(id, operation, local));
        self.unposted.last_mut().expect("it was just pushed")
    }

    pub(super) fn send(&mut self, frame: &Frame) {
        self.stream.push(frame);
    }

    /// The bytes of frames that have not left.
    pub(super) fn unsent(&self) -> usize {
        self.stream.unsent()
    }

    /// Adds the messages that there is room for.
    pub(super) fn enqueue_messages(&mut self) {
        while self.is_ready
            && self.sent.len() < SEND_DEPTH - 1
            && let Some(&number) = self.free_messages.last()
            && let Some(message) = self.stream.next_message()
        {
            self.free_messages.pop();
            let buffer = self
                .area(MESSAGES + number * MESSAGE_LEN, MESSAGE_LEN)
                .write(&message);
            self.add(Operation::Send, buffer.local(), Sent::Message(number))
                .inline = true;
        }
    }

    /// Gives the channel what there is, with one doorbell. False if it could not take it all yet.
    pub(super) fn post(&mut self) -> Result<bool> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.enqueue_messages();
        if let Some(wire) = self.wire.as_ref().filter(|_| !self.unposted.is_empty()) {
            // SAFETY: each request's `Sent` keeps its memory until it completes or the link is closed.
            let posted = unsafe { wire.channel.queue().post(&mut self.unposted) }?;
            self.unposted.drain(..posted);
        }
        Ok(self.unposted.is_empty())
    }

    /// Whether every frame has left.
    pub(super) fn is_flushed(&self) -> bool {
        self.unsent() == 0 && self.free_messages.len() == RECEIVES
    }

    /// Follows a request's success, and gives what it was for, if it was a read or a write.
    pub(super) fn end_request(&mut self, number: usize) -> Option<T> {
        let at = number.wrapping_sub(self.first_sent) % Slot::COUNT;
        let sent = self.sent.get_mut(at)?.take()?;
        if at == 0 {
            self.moved_at = Instant::now();
        }
        while let Some(None) = self.sent.front() {
            self.sent.pop_front();
            self.first_sent += 1;
        }
        match sent {
            Sent::Data(purpose) => return Some(purpose),
            Sent::Message(number) => self.free_messages.push(number),
        }
        None
    }

    fn post_receive(&self, number: usize) -> Result<()> {
        let id = Slot::Receive(number).work_id(self.serial);
        let buffer = self.area(number * MESSAGE_LEN, MESSAGE_LEN).local();
        // SAFETY: the memory is dropped after the channel.
        unsafe { self.wire().channel.queue().post_receive(id, buffer) }
    }

    /// Follows a receive's success, and gives the frames that are whole now. It answers pings itself.
    pub(super) fn end_receive(&mut self, number: usize, len: usize) -> Result<Vec<Frame>> {
        let mut frames = Vec::new();
        self.arrived[number % RECEIVES] = Some(len.min(MESSAGE_LEN));
        (self.heard_at, self.pinged_at) = (Instant::now(), None);
        while let Some(len) = self.arrived[self.next_receive].take() {
            let message = self.area(self.next_receive * MESSAGE_LEN, len).read();
            self.failure = self
                .failure
                .take()
                .or(self.post_receive(self.next_receive).err());
            self.next_receive = (self.next_receive + 1) % RECEIVES;
            self.stream.receive(&message, &mut frames)?;
        }
        if frames.iter().any(|frame| matches!(frame, Frame::Ping)) {
            self.send(&Frame::Pong);
        }
        frames.retain(|frame| !matches!(frame, Frame::Ping | Frame::Pong));
        Ok(frames)
    }

    /// A bounce buffer of up to `len` bytes. When the pool has none to spare, the link's own will
    /// do, so that it never waits for what a dead peer holds.
    pub(super) fn take_buffer(&mut self, len: usize, resources: &mut Resources) -> Option<Buffer> {
        let shared = resources.pool.take(self.nic, len.min(CHUNK), self.borrowed);
        self.borrowed += shared.as_ref().map_or(0, Buffer::borrowed);
        let (memory, own_len) = (&self.wire().memory, len.min(SCRATCH - OWN_BUFFER));
        let own = || Buffer::of_link(self.area(OWN_BUFFER, own_len), memory);
        shared.or_else(|| (Arc::strong_count(memory) == 1).then(own))
    }

    pub(super) fn give_buffer(&mut self, buffer: Buffer, resources: &mut Resources) {
        self.borrowed -= buffer.borrowed();
        resources.give(buffer);
    }

    /// A byte to read into, which nobody looks at.
    pub(super) fn scratch(&self) -> Local {
        self.area(SCRATCH, 1).local()
    }

    /// Asks for a sign of life, unless it has asked already, or has had one within `quiet`.
    pub(super) fn ping_after(&mut self, quiet: Duration, now: Instant) {
        if self.is_ready && self.pinged_at.is_none() && now - self.heard_at >= quiet {
            self.pinged_at = Some(now);
            self.send(&Frame::Ping);
        }
    }

    /// For how long a call, a request or a ping has gone unanswered.
    pub(super) fn silence(&self, now: Instant) -> Duration {
        let stuck_since = (!self.is_ready || !self.sent.is_empty()).then_some(self.moved_at);
        let since = stuck_since.into_iter().chain(self.pinged_at).min();
        since.map_or(Duration::ZERO, |since| now - since)
    }

    /// Stops the NIC, and gives what the reads and writes that were out were for.
    pub(super) fn close(self, resources: &mut Resources) -> impl Iterator<Item = T> + use<T> {
        if let Some(Wire { channel, memory }) = self.wire {
            drop(channel);
            resources.agenda.discard(memory);
        }
        self.sent
            .into_iter()
            .flatten()
            .filter_map(|sent| match sent {
                Sent::Data(purpose) => Some(purpose),
                Sent::Message(_) => None,
            })
    }
}
