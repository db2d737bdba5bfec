//! What the engine hands back to be done with its lock dropped, since it may block or run the
//! caller's code: a copy may call a memory back end, a drop a registrar, and a log line a logger.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::pool::{Buffer, LinkMemory};
use crate::Result;
use crate::callback::call_out;
use crate::nic::verbs::PublishedKey;
use crate::rma::atomic::Atomic;
use crate::rma::queue::Remote;
use crate::rma::transport::{Channel, Serial};
use crate::space::Bytes;

/// It must not unwind, since a task that was lost would leave its job unfinished for ever.
pub(super) type Task = Box<dyn FnOnce() -> Done + Send>;

/// What a task leaves for the engine.
pub(super) enum Done {
    Nothing,
    Opened(Serial, Result<Wire>),
    /// A put's bytes are in its chunk's buffer.
    CopiedIn(Serial, Chunk, Result<()>),
    /// A get's bytes have left its chunk's buffer.
    CopiedOut(Serial, Chunk, Result<()>),
    /// A request's segment has been used, and this is the reply.
    Served(Serial, Service, Result<Vec<u8>>),
}

/// A channel, and the memory for its messages, which is dropped after it.
pub(super) struct Wire {
    pub(super) channel: Box<dyn Channel>,
    pub(super) memory: Arc<LinkMemory>,
}

/// What one request moves of a part.
pub(super) struct Chunk {
    pub(super) job: u64,
    pub(super) part: u64,
    /// Zero for a read-back.
    pub(super) len: usize,
    pub(super) buffer: Option<Buffer>,
    /// Where a bounced get's bytes belong.
    pub(super) sink: Option<Bytes>,
}

/// A peer's request that is being served.
pub(super) struct Service {
    pub(super) id: u64,
    pub(super) segment: u64,
    pub(super) kind: ServiceKind,
}

pub(super) enum ServiceKind {
    /// While these live, no other memory gets the keys that the peer is given.
    Keys(Vec<Arc<PublishedKey>>),
    /// At this offset.
    Atomic(u64, Atomic),
    /// As much of the request as `buffer` holds. `far` is the peer's buffer.
    Copy {
        offset: u64,
        len: usize,
        is_put: bool,
        far: Remote,
        buffer: Buffer,
    },
}

/// Drops what may run the caller's code.
pub(super) fn discard(value: impl Send) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}

pub(super) fn log(level: log::Level, text: &str) {
    let _ = call_out(|| {
        log::log!(level, "{text}");
        Ok(())
    });
}
