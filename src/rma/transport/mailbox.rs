//! Connecting where the transport has no calls of its own: by letters between two mailboxes.
//!
//! A letter may be lost. The caller repeats its call, and each call is answered again.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::interface::{Call, Channel, Event, Queue, Rail, Serial, Slot};
use crate::rma::area::Area;
use crate::rma::errors::garbled;
use crate::rma::queue::{Local, Operation, Work};
use crate::space::Arena;
use crate::sys::sync::lock;
use crate::wire::{Reader, Writer};
use crate::{Domain, Nic, Result};

/// How many letters may be out, and how many may arrive between two polls.
pub(super) const DEPTH: usize = 32;
const LETTER_LEN: usize = 1024;
/// No channel has it.
const MAILBOX: Serial = 0;

/// A mailbox, and a way to make the ends of connections.
pub(super) trait Network: Send + Sync + 'static {
    type Route: Send + Sync;
    type End: Send;
    /// The bytes of a receive that come before the letter.
    const HEADER: usize;

    fn address(&self) -> Result<Vec<u8>>;
    fn route_to(&self, mailbox: &[u8]) -> Result<Self::Route>;

    /// False if it has no room.
    ///
    /// # Safety
    /// As for [`Queue::post`], and the route stays as long as the memory.
    unsafe fn send(&self, route: &Self::Route, work: Work) -> Result<bool>;

    /// # Safety
    /// As for [`Queue::post`].
    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()>;

    /// A new end, and what the other end needs to join it.
    fn open(&self) -> Result<(Self::End, Vec<u8>)>;
    fn join(end: &mut Self::End, other: &[u8]) -> Result<()>;
    fn queue(end: &Self::End) -> &dyn Queue;

    /// As [`Rail::poll`], for the completions of the mailbox and of every end.
    fn poll(&self, take: impl FnMut(u64, Result<usize>)) -> Result<bool>;
    fn prepare_to_sleep(&self, hears_all: bool, fds: &mut Vec<RawFd>) -> Result<Duration>;
}

/// Each names the sender's channel, or the receiver's.
enum Letter<'a> {
    Call {
        from: Serial,
        mailbox: &'a [u8],
        end: &'a [u8],
        hello: &'a [u8],
    },
    /// `answer` is the sender's serial, then its end.
    Answer {
        to: Serial,
        answer: &'a [u8],
    },
    Close {
        to: Serial,
        errno: i32,
    },
}

impl<'a> Letter<'a> {
    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::default();
        match *self {
            Self::Call {
                from,
                mailbox,
                end,
                hello,
            } => out
                .u32(1)
                .u32(from)
                .prefixed(mailbox)
                .prefixed(end)
                .raw(hello),
            Self::Answer { to, answer } => out.u32(2).u32(to).raw(answer),
            Self::Close { to, errno } => out.u32(3).u32(to).u32(errno as u32),
        }
        .finish()
    }

    fn from_bytes(bytes: &'a [u8]) -> Result<Self> {
        let mut rest = Reader::new(bytes, garbled);
        Ok(match (rest.u32()?, rest.u32()?) {
            (1, from) => Self::Call {
                from,
                mailbox: rest.prefixed()?,
                end: rest.prefixed()?,
                hello: rest.rest(),
            },
            (2, to) => Self::Answer {
                to,
                answer: rest.rest(),
            },
            (3, to) => Self::Close {
                to,
                errno: rest.u32()? as i32,
            },
            _ => return Err(garbled()),
        })
    }
}

struct Mailbox<N: Network> {
    network: N,
    traffic: Mutex<Traffic<N::Route>>,
    area: Area,
    _memory: Arena,
}

struct Traffic<R> {
    /// By buffer: where its letter is going.
    sending: [Option<Arc<R>>; DEPTH],
    /// Receives that have failed since one succeeded.
    failures: usize,
}

impl<N: Network> Mailbox<N> {
    fn buffer(&self, number: usize) -> Area {
        self.area.part(number * LETTER_LEN, LETTER_LEN)
    }

    fn post_receive(&self, number: usize) -> Result<()> {
        let (id, buffer) = (
            Slot::Receive(number).work_id(MAILBOX),
            self.buffer(DEPTH + number),
        );
        // SAFETY: the memory is dropped after the network.
        unsafe { self.network.post_receive(id, buffer.local()) }
    }

    /// With no room, the letter is lost.
    fn send(&self, route: &Arc<N::Route>, letter: &[u8]) -> Result<()> {
        let mut traffic = lock(&self.traffic);
        let Some(number) = traffic.sending.iter().position(Option::is_none) else {
            return Ok(());
        };
        if N::HEADER + letter.len() > LETTER_LEN {
            return Err(garbled());
        }
        let local = self.buffer(number).write(letter).local();
        let work = Work::new(Slot::Send(number).work_id(MAILBOX), Operation::Send, local);
        // SAFETY: the buffer and the route are kept until it completes.
        if unsafe { self.network.send(route, work) }? {
            traffic.sending[number] = Some(Arc::clone(route));
        }
        Ok(())
    }

    /// Handles a completion of its own, and gives the letter that has arrived, if one has.
    fn complete(&self, slot: Slot, outcome: Result<usize>) -> Result<Option<Vec<u8>>> {
        let mut traffic = lock(&self.traffic);
        let number = match slot {
            Slot::Send(number) => {
                traffic.sending[number] = None;
                return Ok(None);
            }
            Slot::Receive(number) => number,
        };
        traffic.failures = if outcome.is_ok() {
            0
        } else {
            traffic.failures + 1
        };
        let len = match outcome {
            // Receives that were posted again have failed too, so no stray letter is the cause.
            Err(error) if traffic.failures > 4 * DEPTH => return Err(error),
            outcome => outcome.unwrap_or(0).clamp(N::HEADER, LETTER_LEN),
        };
        let letter = self
            .buffer(DEPTH + number)
            .part(N::HEADER, len - N::HEADER)
            .read();
        self.post_receive(number).map(|()| Some(letter))
    }
}

pub(super) struct MailboxRail<N: Network>(Arc<Mailbox<N>>);

impl<N: Network> MailboxRail<N> {
    pub(super) fn open(domain: &Domain, nic: Nic, network: N) -> Result<Arc<dyn Rail>> {
        let memory = Area::allocate(domain, &[nic], 2 * DEPTH * LETTER_LEN)?;
        let mailbox = Mailbox {
            network,
            traffic: Mutex::new(Traffic {
                sending: [const { None }; DEPTH],
                failures: 0,
            }),
            area: Area::of(&memory, nic)?,
            _memory: memory,
        };
        (0..DEPTH).try_for_each(|number| mailbox.post_receive(number))?;
        Ok(Arc::new(Self(Arc::new(mailbox))))
    }

    fn poll_once(&self, events: &mut Vec<Event>, hang_ups: &mut Vec<Event>) -> Result<bool> {
        let mut failure = None;
        let is_drained = self
            .0
            .network
            .poll(|id, outcome| match Event::done(id, outcome) {
                Event::Done(MAILBOX, slot, outcome) => match self.0.complete(slot, outcome) {
                    Ok(letter) => match letter.and_then(|letter| self.event_of(&letter)) {
                        Some(hang_up @ Event::Closed(..)) => hang_ups.push(hang_up),
                        other => events.extend(other),
                    },
                    Err(error) => failure = Some(error),
                },
                event => events.push(event),
            })?;
        failure.map_or(Ok(is_drained), Err)
    }

    fn event_of(&self, letter: &[u8]) -> Option<Event> {
        Some(match Letter::from_bytes(letter).ok()? {
            Letter::Call {
                from,
                mailbox,
                end,
                hello,
            } => Event::Call(Box::new(MailedCall {
                own: Arc::clone(&self.0),
                from,
                mailbox: mailbox.to_vec(),
                end: end.to_vec(),
                hello: hello.to_vec(),
            })),
            Letter::Answer { to, answer } => Event::Connected(to, answer.to_vec()),
            Letter::Close { to, errno } => Event::refused(to, errno),
        })
    }
}

impl<N: Network> Rail for MailboxRail<N> {
    fn listen(&self) -> Result<Vec<u8>> {
        self.0.network.address()
    }

    fn dial(&self, serial: Serial, address: &[u8], hello: &[u8]) -> Result<Box<dyn Channel>> {
        let network = &self.0.network;
        let route = Arc::new(network.route_to(address)?);
        let (end, own_end) = network.open()?;
        let call = Letter::Call {
            from: serial,
            mailbox: &network.address()?,
            end: &own_end,
            hello,
        };
        Ok(Box::new(MailedChannel {
            end,
            greeting: call.to_bytes(),
            far: None,
            route,
            own: Arc::clone(&self.0),
        }))
    }

    unsafe fn poll(&self, events: &mut Vec<Event>) -> Result<bool> {
        let mut hang_ups = Vec::new();
        let is_drained = self.poll_once(events, &mut hang_ups)?;
        if hang_ups.is_empty() {
            return Ok(is_drained);
        }
        // What a peer said on its channel before it hung up comes first.
        for _ in 0..DEPTH {
            if self.poll_once(events, &mut hang_ups)? {
                break;
            }
        }
        events.append(&mut hang_ups);
        Ok(false)
    }

    fn prepare_to_sleep(&self, hears_all: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        self.0.network.prepare_to_sleep(hears_all, fds)
    }
}

struct MailedCall<N: Network> {
    own: Arc<Mailbox<N>>,
    from: Serial,
    mailbox: Vec<u8>,
    end: Vec<u8>,
    hello: Vec<u8>,
}

impl<N: Network> Call for MailedCall<N> {
    fn hello(&self) -> &[u8] {
        &self.hello
    }

    fn accept(&mut self, serial: Serial) -> Result<Box<dyn Channel>> {
        let route = Arc::new(self.own.network.route_to(&self.mailbox)?);
        let (mut end, own_end) = self.own.network.open()?;
        N::join(&mut end, &self.end)?;
        let answer = Letter::Answer {
            to: self.from,
            answer: &Writer::default().u32(serial).raw(&own_end).finish(),
        };
        Ok(Box::new(MailedChannel {
            end,
            greeting: answer.to_bytes(),
            far: Some(self.from),
            route,
            own: Arc::clone(&self.own),
        }))
    }

    fn refuse(&mut self, errno: i32) {
        if let Ok(route) = self.own.network.route_to(&self.mailbox) {
            let letter = Letter::Close {
                to: self.from,
                errno,
            };
            let _ = self.own.send(&Arc::new(route), &letter.to_bytes());
        }
    }
}

struct MailedChannel<N: Network> {
    end: N::End,
    greeting: Vec<u8>,
    /// The peer's channel, once that is known.
    far: Option<Serial>,
    route: Arc<N::Route>,
    own: Arc<Mailbox<N>>,
}

impl<N: Network> Channel for MailedChannel<N> {
    fn greet(&mut self) -> Result<()> {
        self.own.send(&self.route, &self.greeting)
    }

    fn complete(&mut self, answer: &[u8]) -> Result<()> {
        let mut answer = Reader::new(answer, garbled);
        self.far = Some(answer.u32()?);
        N::join(&mut self.end, answer.rest())
    }

    fn queue(&self) -> &dyn Queue {
        N::queue(&self.end)
    }
}

impl<N: Network> Drop for MailedChannel<N> {
    fn drop(&mut self) {
        if let Some(to) = self.far {
            let errno = libc::ECONNRESET;
            let _ = self
                .own
                .send(&self.route, &Letter::Close { to, errno }.to_bytes());
        }
    }
}
