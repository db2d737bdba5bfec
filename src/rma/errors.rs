//! The errors that several parts of this layer give.

use crate::{Error, ErrorKind};

pub(super) fn garbled() -> Error {
    Error::new(ErrorKind::Peer, libc::EPROTO, "a peer's message makes no sense")
        .remedy("make the same collective calls in the same order, with one release of pinfold, on every rank")
}

pub(super) fn never_published() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        libc::ENOTCONN,
        "this team has not published yet",
    )
    .remedy("call publish or attach on every rank first, even on those with no segment")
}

pub(super) fn no_endpoint(rank: u32, endpoint: u32) -> Error {
    let cause = format!("rank {rank} has no endpoint {endpoint}");
    Error::new(ErrorKind::InvalidInput, libc::ENXIO, cause)
        .remedy("create it there, bind a segment to it, and publish that")
}

pub(super) fn destroyed(rank: u32, endpoint: u32) -> Error {
    let cause = format!("the segment of endpoint {endpoint} of rank {rank} was destroyed");
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("create, bind and publish another, and look that up")
}

/// For what was on a connection when a publish replaced it.
pub(super) fn reconnected(rank: u32) -> Error {
    let cause = format!("the connection to rank {rank} had failed at its end");
    Error::new(ErrorKind::Peer, libc::ECONNRESET, cause)
}
