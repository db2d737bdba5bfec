//! What the engine asks of a transport.

use std::os::fd::RawFd;
use std::time::Duration;

use crate::rma::errors::peer_has_ended;
use crate::rma::queue::{Local, Work};
use crate::{Error, ErrorKind, Result};

/// How many requests, and how many receives, a channel may have out.
pub(in crate::rma) const SEND_DEPTH: usize = 80;
pub(in crate::rma) const RECEIVES: usize = 16;

/// Names a channel within its team.
pub(in crate::rma) type Serial = u32;

/// Names a request among those that its channel has out.
#[derive(Clone, Copy)]
pub(in crate::rma) enum Slot {
    Send(usize),
    Receive(usize),
}

impl Slot {
    /// Numbers are taken modulo this.
    pub(in crate::rma) const COUNT: usize = 128;

    /// It is never 0.
    pub(in crate::rma) fn work_id(self, serial: Serial) -> u64 {
        let low = match self {
            Self::Send(number) => number % Self::COUNT,
            Self::Receive(number) => number % Self::COUNT + Self::COUNT,
        };
        1 << 40 | u64::from(serial) << 8 | low as u64
    }
}

pub(in crate::rma) enum Event {
    /// A request has ended. A receive has this many bytes.
    Done(Serial, Slot, Result<usize>),
    Call(Box<dyn Call>),
    /// A call was accepted. The bytes are for [`Channel::complete`].
    Connected(Serial, Vec<u8>),
    Closed(Serial, Error),
    /// For the log.
    Warning(&'static str),
}

impl Event {
    pub(super) fn done(work_id: u64, outcome: Result<usize>) -> Self {
        let slot = match usize::from(work_id as u8) {
            low if low < Slot::COUNT => Slot::Send(low),
            low => Slot::Receive(low - Slot::COUNT),
        };
        Self::Done((work_id >> 8) as Serial, slot, outcome)
    }

    /// `errno` is the one that the peer gave to [`Call::refuse`].
    pub(super) fn refused(serial: Serial, errno: i32) -> Self {
        Self::Closed(
            serial,
            match errno {
                libc::ESTALE => peer_has_ended(),
                libc::ECONNRESET => Error::new(ErrorKind::Peer, errno, "it has hung up"),
                _ => Error::new(ErrorKind::Peer, errno, "it cannot take another connection")
                    .remedy("see its log"),
            },
        )
    }
}

/// One NIC's share of a team.
pub(in crate::rma) trait Rail: Send + Sync {
    /// Starts to take calls, unless it does already, and gives the address for them.
    fn listen(&self) -> Result<Vec<u8>>;

    /// Makes a channel, and sends nothing yet. It may block.
    fn dial(&self, serial: Serial, address: &[u8], hello: &[u8]) -> Result<Box<dyn Channel>>;

    /// Adds some events, and says whether that left none. An error is the end of the rail.
    ///
    /// # Safety
    /// No channel that has been greeted is dropped meanwhile.
    unsafe fn poll(&self, events: &mut Vec<Event>) -> Result<bool>;

    /// Follows a poll that left nothing. Adds the descriptors to sleep on, and gives the longest
    /// that one may. Without `hears_all`, requests that succeed need not wake the sleeper.
    fn prepare_to_sleep(&self, hears_all: bool, fds: &mut Vec<RawFd>) -> Result<Duration>;
}

/// A peer's request to connect.
pub(in crate::rma) trait Call: Send {
    /// What the caller gave to [`Rail::dial`].
    fn hello(&self) -> &[u8];

    /// Makes a channel, and sends nothing yet. It may block.
    fn accept(&mut self, serial: Serial) -> Result<Box<dyn Channel>>;

    /// It may block.
    fn refuse(&mut self, errno: i32);
}

/// One end of a connection. Dropping it stops its own requests and its peer's at once.
pub(in crate::rma) trait Channel: Send {
    /// Calls the peer, or answers it. Either may be lost, so it may be repeated.
    fn greet(&mut self) -> Result<()>;

    /// Takes in the answer to its call.
    fn complete(&mut self, answer: &[u8]) -> Result<()>;

    fn queue(&self) -> &dyn Queue;
}

/// A channel's requests. They may complete in any order, but messages arrive in order.
pub(in crate::rma) trait Queue: Send {
    /// Posts the first of these, as far as it can yet, and gives their count. [`Work::inline`] is
    /// only a hint.
    ///
    /// # Safety
    /// Their memory stays until they complete or the channel is dropped. Their ids come from slots
    /// that are not out.
    unsafe fn post(&self, batch: &mut [Work]) -> Result<usize>;

    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()>;

    fn max_message(&self) -> usize;

    /// Whether a write may complete before it is visible. A read that follows it then may not.
    fn needs_read_back(&self) -> bool;
}
