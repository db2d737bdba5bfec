//! Put and get.

use std::ffi::{c_int, c_void};

use super::handles;
use super::team::pinfold_team;
use crate::capi::boundary::{call, input, items, nic_list, output};
use crate::rma::{Batch, Sink, Source, Transfer};
use crate::sys::gpu::loaded::Loaded;
use crate::{Error, Result};

/// A transfer that has started. It is never 0, and ends with the call that gives its outcome.
pub type pinfold_transfer = u64;

/// Copy from `local` to `remote`.
pub const PINFOLD_PUT: u32 = 1;
/// Copy from `remote` to `local`.
pub const PINFOLD_GET: u32 = 2;

/// A place in a published segment.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_location {
    /// The rank that owns the segment.
    pub rank: u32,
    /// That rank's endpoint, to which it is bound.
    pub endpoint: u32,
    /// The distance from its start.
    pub offset: u64,
}

/// One put or get of a batch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_block {
    /// Any host or device memory.
    pub local: *mut c_void,
    /// How many bytes.
    pub len: usize,
    /// The far side.
    pub remote: pinfold_location,
    /// `PINFOLD_PUT` or `PINFOLD_GET`.
    pub operation: u32,
    /// Zero.
    pub reserved: u32,
}

impl pinfold_block {
    pub(super) fn new(
        operation: u32,
        local: *mut c_void,
        len: usize,
        remote: pinfold_location,
    ) -> Self {
        Self {
            local,
            len,
            remote,
            operation,
            reserved: 0,
        }
    }
}

impl pinfold_team {
    /// # Safety
    /// Each block's memory is as [`Source::from_raw`] asks.
    pub(super) unsafe fn batch(&self, blocks: &[pinfold_block]) -> Result<Batch<'static>> {
        let mut batch = Batch::new();
        let mut add = |&pinfold_block {
                           local,
                           len,
                           remote,
                           operation,
                           reserved,
                       }| {
            let segment = self.team.remote(remote.rank, remote.endpoint)?;
            // SAFETY: the caller's promise.
            let memory =
                |writes| unsafe { handles::local_memory(local.expose_provenance(), len, writes) };
            match (operation, reserved) {
                (PINFOLD_PUT, 0) => batch.put(&segment, remote.offset, Source::new(memory(false)?)),
                (PINFOLD_GET, 0) => batch.get(&segment, remote.offset, Sink::new(memory(true)?)),
                _ => Err(Error::invalid(format!(
                    "the operation is {operation}, and reserved is {reserved}"
                ))
                .remedy("use PINFOLD_PUT or PINFOLD_GET, and 0")),
            }
        };
        match blocks {
            [only] => add(only)?,
            _ => Loaded::once_for(|| {
                blocks.iter().enumerate().try_for_each(|(index, block)| {
                    add(block).map_err(|error| error.context(format_args!("block {index}")))
                })
            })?,
        }
        Ok(batch)
    }

    /// Runs a batch, or starts it if `transfer` is not null.
    ///
    /// # Safety
    /// `transfer` is null or valid.
    pub(super) unsafe fn submit(
        &self,
        endpoint: u32,
        batch: Batch<'static>,
        transfer: *mut pinfold_transfer,
    ) -> Result<()> {
        let endpoint = self.team.endpoint_at(endpoint)?;
        if transfer.is_null() {
            return endpoint.run(batch);
        }
        let number = self.started.start(|| endpoint.start(batch))?;
        // SAFETY: the caller's promise.
        unsafe { transfer.write(number) };
        Ok(())
    }

    fn take(&self, number: pinfold_transfer) -> Result<Transfer> {
        self.team.check_usable()?;
        self.started.take(number)
    }
}

/// Moves any number of blocks, in no set order, through the named NICs; with `nic_count` 0, through
/// all that the two endpoints share. If one block is refused, none has moved.
///
/// With `transfer` NULL it waits until puts are visible at their targets, and gets are here.
/// Otherwise the blocks' memory must stay until `pinfold_test` or `pinfold_wait` has given the
/// outcome, and -EAGAIN says that too many transfers are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_batch(
    team: *mut pinfold_team,
    endpoint: u32,
    blocks: *const pinfold_block,
    block_count: usize,
    nics: *const u32,
    nic_count: usize,
    transfer: *mut pinfold_transfer,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let team = input(team, "team")?;
        team.team.endpoint_at(endpoint)?;
        let batch = team
            .batch(items(blocks, block_count, "blocks")?)?
            .nics(&nic_list(nics, nic_count)?);
        team.submit(endpoint, batch, transfer)
    })
}

/// Copies any host or device memory to a published segment. `transfer` is as for `pinfold_batch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_put(
    team: *mut pinfold_team,
    endpoint: u32,
    to: pinfold_location,
    from: *const c_void,
    len: usize,
    transfer: *mut pinfold_transfer,
) -> c_int {
    let block = pinfold_block::new(PINFOLD_PUT, from.cast_mut(), len, to);
    // SAFETY: the header's contract.
    unsafe { pinfold_batch(team, endpoint, &block, 1, std::ptr::null(), 0, transfer) }
}

/// Copies from a published segment to any host or device memory. `transfer` is as for `pinfold_batch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_get(
    team: *mut pinfold_team,
    endpoint: u32,
    from: pinfold_location,
    to: *mut c_void,
    len: usize,
    transfer: *mut pinfold_transfer,
) -> c_int {
    let block = pinfold_block::new(PINFOLD_GET, to, len, from);
    // SAFETY: the header's contract.
    unsafe { pinfold_batch(team, endpoint, &block, 1, std::ptr::null(), 0, transfer) }
}

/// Makes progress, and sets `*done` to 1 if a transfer has completed, else to 0. If it has failed,
/// the call gives its error. Either outcome ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_test(
    team: *mut pinfold_team,
    transfer: pinfold_transfer,
    done: *mut c_int,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (team, done) = unsafe { (input(team, "team")?, output(done, "done")?) };
        let mut running = team.take(transfer)?;
        if *done.write(running.test()?.into()) == 0 {
            team.started.insert(running);
        }
        Ok(())
    })
}

/// Waits for a transfer, and gives its outcome. After an error any part of the bytes may have moved.
/// Over a socket some may still arrive, until the target removes this peer or destroys the segment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_wait(
    team: *mut pinfold_team,
    transfer: pinfold_transfer,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { input(team, "team") }?.take(transfer)?.wait())
}
