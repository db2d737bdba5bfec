//! Atomics on a word of a segment.

use std::ffi::c_int;

use super::handles;
use super::team::pinfold_team;
use super::transfer::{pinfold_location, pinfold_transfer};
use crate::Result;
use crate::capi::boundary::{call, input, output};
use crate::rma::{Batch, RemoteSegment, Sink};

/// # Safety
/// As the header says of the two functions below.
unsafe fn submit(
    team: *mut pinfold_team,
    endpoint: u32,
    at: pinfold_location,
    old: *mut u64,
    transfer: *mut pinfold_transfer,
    add: impl FnOnce(&mut Batch<'static>, &RemoteSegment, Sink<'static>) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        let (team, mut batch) = (input(team, "team")?, Batch::new());
        output(old, "old")?;
        let old = Sink::new(handles::local_memory(
            old.expose_provenance(),
            size_of::<u64>(),
            true,
        )?);
        add(&mut batch, &team.team.remote(at.rank, at.endpoint)?, old)?;
        team.submit(endpoint, batch, transfer)
    })
}

/// Adds `value` to an aligned 64-bit word in a segment of host memory, and sets `*old` to what the
/// word was. It is atomic with every other rank's atomics, and with those of the owner's CPU.
/// `transfer` is as for `pinfold_batch`, and `*old` must stay until the transfer has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_fetch_add(
    team: *mut pinfold_team,
    endpoint: u32,
    at: pinfold_location,
    value: u64,
    old: *mut u64,
    transfer: *mut pinfold_transfer,
) -> c_int {
    let add = |batch: &mut Batch<'static>, segment: &RemoteSegment, old| {
        batch.fetch_add(segment, at.offset, value, old)
    };
    // SAFETY: the header's contract.
    unsafe { submit(team, endpoint, at, old, transfer, add) }
}

/// As `pinfold_fetch_add`, but the word becomes `desired` if it is `expected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_compare_swap(
    team: *mut pinfold_team,
    endpoint: u32,
    at: pinfold_location,
    expected: u64,
    desired: u64,
    old: *mut u64,
    transfer: *mut pinfold_transfer,
) -> c_int {
    let add = |batch: &mut Batch<'static>, segment: &RemoteSegment, old| {
        batch.compare_swap(segment, at.offset, expected, desired, old)
    };
    // SAFETY: the header's contract.
    unsafe { submit(team, endpoint, at, old, transfer, add) }
}
