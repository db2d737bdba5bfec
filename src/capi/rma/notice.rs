//! Notices, and waiting for them and for transfers in an event loop.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::team::pinfold_team;
use super::transfer::{PINFOLD_PUT, pinfold_block, pinfold_location, pinfold_transfer};
use crate::capi::boundary::{call, input, items, null, output};
use crate::rma::Notice;
use crate::{Error, ErrorKind};

/// The most bytes that a notice carries.
pub const PINFOLD_NOTICE_MAX: usize = 4096;
const _: () = assert!(PINFOLD_NOTICE_MAX == Notice::MAX_LEN);

/// Word for a rank that a batch has arrived.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_notice {
    /// Host memory, which is copied during the call.
    pub bytes: *const c_void,
    /// How many, up to `PINFOLD_NOTICE_MAX`.
    pub len: usize,
    /// The rank that gets it.
    pub rank: u32,
    /// Zero.
    pub reserved: u32,
}

/// As `pinfold_batch`, with notices that leave once every block has succeeded. There need be no
/// blocks. If the transfer succeeds, each notice arrives exactly once, and otherwise at most once.
/// While a rank has 4096 that it has not received, the transfer waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_batch_notify(
    team: *mut pinfold_team,
    endpoint: u32,
    blocks: *const pinfold_block,
    block_count: usize,
    notices: *const pinfold_notice,
    notice_count: usize,
    transfer: *mut pinfold_transfer,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let team = input(team, "team")?;
        let mut batch = team.batch(items(blocks, block_count, "blocks")?)?;
        for notice in items(notices, notice_count, "notices")? {
            if notice.reserved != 0 {
                return Err(Error::invalid("a notice's `reserved` is not 0")
                    .remedy("zero the struct first"));
            }
            batch.notify(
                notice.rank,
                items(notice.bytes.cast(), notice.len, "bytes")?,
            )?;
        }
        team.submit(endpoint, batch, transfer)
    })
}

/// As `pinfold_put`, and the segment's owner then gets a notice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_put_notify(
    team: *mut pinfold_team,
    endpoint: u32,
    to: pinfold_location,
    from: *const c_void,
    len: usize,
    notice: *const c_void,
    notice_len: usize,
    transfer: *mut pinfold_transfer,
) -> c_int {
    let block = pinfold_block::new(PINFOLD_PUT, from.cast_mut(), len, to);
    let notice = pinfold_notice {
        bytes: notice,
        len: notice_len,
        rank: to.rank,
        reserved: 0,
    };
    // SAFETY: the header's contract.
    unsafe { pinfold_batch_notify(team, endpoint, &block, 1, &notice, 1, transfer) }
}

/// Waits up to `timeout_ms` for a notice, and gives its sender and its length, or else -EAGAIN. One
/// that is longer than `room` gives -EMSGSIZE, and stays for the next call. A sender that has not
/// been added gets a rank too, which stays its own if it is added later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_notice_receive(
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
        if bytes.is_null() && room > 0 {
            return Err(null("bytes"));
        }
        let received = team.receive_notice_within(room, Duration::from_millis(timeout_ms))?;
        let notice = received
            .ok_or_else(|| Error::new(ErrorKind::Busy, libc::EAGAIN, "no notice has arrived"))?;
        bytes.copy_from(notice.bytes.as_ptr().cast(), notice.bytes.len());
        rank.write(notice.rank);
        len.write(notice.bytes.len());
        Ok(())
    })
}

/// Gives a descriptor for `poll`, which the team owns. It is readable while `pinfold_notice_receive`,
/// `pinfold_receive` or `pinfold_next_ended` has something to give. Reading it is not needed, and
/// clears it until something more comes. From this call on, the team's thread drives every transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_team_fd(team: *mut pinfold_team, fd: *mut c_int) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(fd, "fd")?.write(input(team, "team")?.team.poll_fd()?.as_raw_fd());
        Ok(())
    })
}

/// Gives, once each, a transfer that has ended, or else -EAGAIN. `pinfold_wait` then gives its outcome
/// without waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_next_ended(
    team: *mut pinfold_team,
    transfer: *mut pinfold_transfer,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (team, transfer) = (input(team, "team")?, output(transfer, "transfer")?);
        let ended = team.team.next_ended()?;
        let ended = ended
            .ok_or_else(|| Error::new(ErrorKind::Busy, libc::EAGAIN, "no transfer has ended"))?;
        team.started.await_insertion(ended);
        transfer.write(ended);
        Ok(())
    })
}
