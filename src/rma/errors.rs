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
    .remedy("call publish or attach on every rank first, even on those with no segment; or export and add peers")
}

pub(super) fn no_endpoint(rank: u32, endpoint: u32) -> Error {
    let cause = format!("rank {rank} has no endpoint {endpoint}");
    Error::new(ErrorKind::InvalidInput, libc::ENXIO, cause)
        .remedy("create it there, bind a segment to it, and publish that")
}

pub(super) fn destroyed(rank: u32, endpoint: u32) -> Error {
    let cause =
        format!("the segment of endpoint {endpoint} of rank {rank} was destroyed or unmapped");
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("create, bind and publish another, and look that up")
}

pub(super) fn peer_has_ended() -> Error {
    let cause = "the process that gave out this address has ended or restarted";
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("add the bytes that its successor exports")
}

pub(super) fn peer_is_gone(rank: u32) -> Error {
    let cause = format!("rank {rank} was removed, or has been replaced by a later start of it");
    Error::new(ErrorKind::Stale, libc::ESTALE, cause)
        .remedy("add its newest bytes, and use the rank that that gives")
}

pub(super) fn no_shared_nic(rank: u32) -> Error {
    let cause = format!("no NIC that works is shared with rank {rank}");
    Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause)
        .remedy("add devices in the same order on every rank, before making teams and segments")
}

pub(super) fn no_fabric() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        libc::ENODEV,
        "the team has no RDMA device to reach its peers through",
    )
    .remedy("add the domain's devices first; where there are none, set PINFOLD_FABRIC=tcp")
}

pub(super) fn closed() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        libc::ECANCELED,
        "the team has been closed",
    )
    .remedy("make another")
}
