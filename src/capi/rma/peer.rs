//! Peers that come and go, with no collective call.

use std::ffi::{c_int, c_void};

use super::team::pinfold_team;
use crate::capi::boundary::{call, input, items, output, write_bytes};

/// Publishes the segments bound to these endpoints with no collective call, and gives this team's
/// address and all its published segments as bytes, which may travel any way. Whoever has them can
/// read and write those segments.
///
/// `*len` is the room in `bytes`, and becomes their length, also when -ENOBUFS says that they do not
/// fit. With `bytes` NULL, only the length is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_export(
    team: *mut pinfold_team,
    endpoints: *const u32,
    endpoint_count: usize,
    bytes: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (team, endpoints) = (
            &input(team, "team")?.team,
            items(endpoints, endpoint_count, "endpoints")?,
        );
        write_bytes(&team.export_endpoints(endpoints)?, bytes.cast(), len)
    })
}

/// Adds the peer that has exported these bytes, or updates it, and gives its rank in this team. New
/// peers get ranks from the team's size up, of which none is used twice. The call is local, and the
/// peer need not add this team.
///
/// Gives -EINVAL for bytes of anything else, -EBADMSG for damaged ones, and -ESTALE for those of a
/// team that a later one of its name has replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_peer_add(
    team: *mut pinfold_team,
    bytes: *const c_void,
    len: usize,
    rank: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (team, rank) = (&input(team, "team")?.team, output(rank, "rank")?);
        rank.write(team.add_peer(items(bytes.cast(), len, "bytes")?)?);
        Ok(())
    })
}

/// Forgets a peer, and hangs up on it. Transfers with it end at once, with -ESTALE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_peer_remove(team: *mut pinfold_team, rank: u32) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { input(team, "team") }?.team.remove_peer(rank))
}
