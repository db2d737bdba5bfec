//! What the engine hands back to be done with its lock dropped, since it may run the caller's
//! code: a copy may call a memory back end, a release a registrar, and a log line a logger.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::link::{Chunk, Reservation, Service};
use super::links::Links;
use super::pool::Pool;
use super::request::CopyRequest;
use crate::callback::{assert_no_lock_held, call_out};
use crate::rma::queue::Remote;
use crate::rma::segment::WeakSegment;
use crate::rma::stats::TeamStats;
use crate::space::Bytes;
use crate::{Error, ErrorKind, Result};

/// The slots and leases of a job. The engine can only keep this, and hand it back.
pub(in crate::rma) type KeepAlive = Box<dyn Send>;

/// How a chunk in a bounce buffer reaches its segment.
#[derive(Clone, Copy)]
pub(super) enum Carrier {
    /// The NIC writes or reads these bytes.
    Nic(Remote),
    /// The segment's owner is sent this request.
    Owner(CopyRequest),
}

pub(super) enum Task {
    /// Copies a put's bytes into its chunk's buffer.
    CopyIn {
        source: Bytes,
        chunk: Chunk,
        carrier: Carrier,
        reservation: Reservation,
    },
    /// Copies a get's bytes out of its chunk's buffer.
    CopyOut {
        sink: Bytes,
        chunk: Chunk,
    },
    /// Copies for a peer, between a buffer and a segment that may be gone.
    Serve {
        segment: Option<Arc<WeakSegment>>,
        service: Service,
        reservation: Reservation,
    },
    /// Drops what a job that has ended kept alive.
    Release {
        job: u64,
        keep_alive: Option<KeepAlive>,
    },
    Log(log::Level, String),
}

/// What jobs, services and datagrams all draw on.
pub(super) struct Resources {
    pub(super) links: Links,
    pub(super) pool: Pool,
    pub(super) tasks: VecDeque<Task>,
    pub(super) stats: TeamStats,
}

impl Task {
    /// It never unwinds, since a task that was lost would leave its job unfinished for ever.
    pub(super) fn run(&mut self) -> Result<()> {
        assert_no_lock_held();
        match self {
            Self::CopyIn { source, chunk, .. } => {
                // SAFETY: the chunk owns its buffer, and a job's memory is valid until its chunks end.
                call_out(|| unsafe { buffered(chunk).copy_from(*source) })
            }
            Self::CopyOut { sink, chunk } => {
                // SAFETY: as above, and the NIC is done with the buffer.
                call_out(|| unsafe { sink.copy_from(buffered(chunk)) })
            }
            Self::Serve {
                segment, service, ..
            } => serve(segment.as_deref(), service),
            Self::Release { keep_alive, .. } => {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(keep_alive.take())));
                Ok(())
            }
            Self::Log(level, text) => {
                log(*level, text);
                Ok(())
            }
        }
    }
}

fn buffered(chunk: &Chunk) -> Bytes {
    chunk
        .buffer
        .as_ref()
        .expect("the chunk is bounced")
        .part(0, chunk.len)
}

fn serve(segment: Option<&WeakSegment>, Service { request, buffer }: &Service) -> Result<()> {
    // SAFETY: the service owns its buffer.
    let copy = |segment: &WeakSegment| unsafe {
        segment.copy(request.offset, buffer.bytes(), request.is_put)
    };
    let destroyed = || Error::new(ErrorKind::Stale, libc::ESTALE, "the segment was destroyed");
    let copied = segment.and_then(copy).ok_or_else(destroyed)?;
    copied.inspect_err(|error| log(log::Level::Warn, &format!("cannot serve a peer: {error}")))
}

fn log(level: log::Level, text: &str) {
    let _ = call_out(|| {
        log::log!(level, "{text}");
        Ok(())
    });
}
