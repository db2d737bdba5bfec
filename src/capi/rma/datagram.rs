//! Datagrams between the ranks of a team.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use super::team::pinfold_team;
use crate::capi::boundary::{call, input, items, null, output};
use crate::{Error, ErrorKind};

/// Gives the longest datagram that every rank can take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_max_datagram(team: *mut pinfold_team, len: *mut usize) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(len, "len")?.write(input(team, "team")?.team.max_datagram()?);
        Ok(())
    })
}

/// Sends host memory as a datagram, which may be lost or overtaken. -EAGAIN is a full queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_send(
    team: *mut pinfold_team,
    rank: u32,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        input(team, "team")?
            .team
            .send(rank, items(bytes.cast(), len, "bytes")?)
    })
}

/// Waits up to `timeout_ms` for a datagram, and gives its sender and its length, or else -EAGAIN.
/// One that is longer than `room` gives -EMSGSIZE, and stays for the next call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_receive(
    team: *mut pinfold_team,
    bytes: *mut c_void,
    room: usize,
    timeout_ms: u64,
    rank: *mut u32,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (team, rank, len) = (
            &input(team, "team")?.team,
            output(rank, "rank")?,
            output(len, "len")?,
        );
        if bytes.is_null() {
            return Err(null("bytes"));
        }
        // The caller's bytes may be uninitialised, so they cannot be a slice.
        let mut staged = vec![0; room.min(team.max_datagram()?)];
        let received = team.receive(&mut staged, Duration::from_millis(timeout_ms))?;
        let (sender, filled) = received
            .ok_or_else(|| Error::new(ErrorKind::Busy, libc::EAGAIN, "no datagram has arrived"))?;
        bytes.copy_from(staged.as_ptr().cast(), filled);
        rank.write(sender);
        len.write(filled);
        Ok(())
    })
}
