//! What libfabric's connected and unconnected endpoints have in common.

use std::fs;
use std::mem::discriminant;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock};

use super::interface::{Event, Queue, Slot};
use crate::libfabric::{Completions, Endpoint, Info, MOST_GATHERED};
use crate::rma::errors::garbled;
use crate::rma::queue::{Local, Operation, Work};
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Result};

/// On a socket, short blocks that follow each other go as one request, which saves system calls.
const LONGEST_GATHERED: usize = 256 << 10;
/// Where its id says how many follow the first.
const MORE_SHIFT: u32 = 48;

/// The events of a request that may have been gathered.
pub(super) fn events_of(id: u64, outcome: Result<usize>) -> impl Iterator<Item = Event> {
    (0..=(id >> MORE_SHIFT) as usize).map(move |later| match Event::done(id, outcome.clone()) {
        Event::Done(serial, Slot::Send(first), outcome) => {
            Event::Done(serial, Slot::Send(first + later), outcome)
        }
        event => event,
    })
}

/// Says whether all of the queues are drained.
pub(super) fn poll_each(
    queues: &[Arc<Completions>],
    mut take: impl FnMut(u64, Result<usize>),
) -> Result<bool> {
    let poll = |is_drained, queue: &Arc<Completions>| Ok(queue.poll(&mut take)? && is_drained);
    queues.iter().try_fold(true, poll)
}

/// An endpoint that serves one connection, since closing it is the only way to take memory back
/// from a peer that has fallen silent.
pub(super) struct FabricQueue {
    pub(super) endpoint: Endpoint,
    /// Where messages go, and where reads and writes do.
    pub(super) routes: [u64; 2],
    max_message: usize,
    most_gathered: usize,
    is_connected: bool,
}

impl FabricQueue {
    pub(super) fn new(endpoint: Endpoint, info: &Info) -> Self {
        Self {
            endpoint,
            routes: [0; 2],
            max_message: info.max_message(),
            most_gathered: if info.is_connected() {
                info.most_buffers().min(MOST_GATHERED)
            } else {
                1
            },
            is_connected: info.is_connected(),
        }
    }
}

impl Queue for FabricQueue {
    unsafe fn post(&self, batch: &mut [Work]) -> Result<usize> {
        let mut posted = 0;
        while let [first, rest @ ..] = &batch[posted..] {
            let is_send = matches!(first.operation, Operation::Send);
            let joins = |work: &&Work| {
                let is_short = first.local.len.max(work.local.len) <= LONGEST_GATHERED;
                !is_send
                    && is_short
                    && discriminant(&work.operation) == discriminant(&first.operation)
            };
            let more = rest
                .iter()
                .take(self.most_gathered - 1)
                .take_while(joins)
                .count();
            let (id, route) = (
                first.id | (more as u64) << MORE_SHIFT,
                self.routes[usize::from(!is_send)],
            );
            // SAFETY: the caller's promise.
            if !unsafe {
                self.endpoint
                    .post(id, &batch[posted..=posted + more], route)
            }? {
                break;
            }
            posted += 1 + more;
        }
        Ok(posted)
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.endpoint.post_receive(id, local) }
    }

    fn max_message(&self) -> usize {
        self.max_message
    }

    fn needs_read_back(&self) -> bool {
        self.is_connected
    }
}

/// Tells this machine from others. A rail reads it as it opens, since later there may be no file to spare.
pub(super) static BOOT: LazyLock<u32> = LazyLock::new(|| {
    crc32fast::hash(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
});

/// From where an address means anything.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Anywhere = 0,
    /// This machine's network namespace.
    Loopback = 1,
    Machine = 2,
}

impl Scope {
    /// The same for processes that are in it together.
    fn identity(self) -> u32 {
        let namespace = || fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        match self {
            Self::Anywhere => 0,
            Self::Loopback => *BOOT ^ namespace() as u32,
            Self::Machine => *BOOT,
        }
    }

    pub(super) fn wrap(self, address: &[u8]) -> Vec<u8> {
        Writer::default()
            .u32(self as u32)
            .u32(self.identity())
            .raw(address)
            .finish()
    }

    /// Refuses an address that would name something else here.
    pub(super) fn unwrap(bytes: &[u8]) -> Result<&[u8]> {
        let mut from = Reader::new(bytes, garbled);
        let (scope, cause, remedy) = match from.u32()? {
            0 => (Self::Anywhere, "", ""),
            1 => (
                Self::Loopback,
                "it listens only on the loopback of another machine or namespace",
                "there, set PINFOLD_LISTEN to an interface that this process can reach",
            ),
            2 => (
                Self::Machine,
                "shared memory does not reach its machine",
                "set PINFOLD_FABRIC to another provider",
            ),
            _ => return Err(garbled()),
        };
        match from.u32()? == scope.identity() {
            true => Ok(from.rest()),
            false => {
                Err(Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause).remedy(remedy))
            }
        }
    }
}
