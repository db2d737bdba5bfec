//! Binding segments, publishing them, and looking up those of other ranks.

use std::ffi::{c_int, c_void};

use super::handles::{self, Object};
use super::segment::{pinfold_memory_kind, pinfold_segment};
use super::team::pinfold_team;
use crate::capi::boundary::{call, input, items, null, output};
use crate::capi::sized::{Growable, write_sized};
use crate::rma::AllGather;
use crate::{Error, ErrorKind, Result};

/// Fills `all` with the `len` bytes at `mine` of every rank, in order of rank, as `MPI_Allgather`
/// does. It gives 0 on success, else anything: a negative errno is passed on.
pub type pinfold_all_gather = Option<
    unsafe extern "C" fn(
        ctx: *mut c_void,
        mine: *const c_void,
        all: *mut c_void,
        len: usize,
    ) -> c_int,
>;

/// # Safety
/// The callback keeps its contract.
unsafe fn adapt(callback: pinfold_all_gather, ctx: *mut c_void) -> Result<impl AllGather> {
    let callback = callback.ok_or_else(|| null("all_gather"))?;
    Ok(move |mine: &[u8], all: &mut [u8]| {
        // SAFETY: the caller's promise.
        match unsafe {
            callback(
                ctx,
                mine.as_ptr().cast(),
                all.as_mut_ptr().cast(),
                mine.len(),
            )
        } {
            0 => Ok(()),
            code => Err(Error::new(
                ErrorKind::Peer,
                code.saturating_neg(),
                format!("the all-gather gave {code}"),
            )
            .remedy("check that every rank is running, and see their errors")),
        }
    })
}

/// Binds a segment to an endpoint, until it is destroyed. Gives -EEXIST if another is bound there.
/// Peers cannot reach it before `pinfold_publish`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_bind(
    team: *mut pinfold_team,
    endpoint: u32,
    segment: pinfold_segment,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let endpoint = unsafe { input(team, "team") }?.team.endpoint_at(endpoint)?;
        endpoint.bind(handles::get(segment)?.segment()?).map(drop)
    })
}

/// Makes the segments bound to these endpoints known to every rank. It is collective: each rank
/// calls it, with any number of its own, none included. If it fails on one rank, it fails on all.
/// Only what has changed since the last is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_publish(
    team: *mut pinfold_team,
    endpoints: *const u32,
    endpoint_count: usize,
    all_gather: pinfold_all_gather,
    ctx: *mut c_void,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let endpoints = items(endpoints, endpoint_count, "endpoints").map(<[u32]>::to_vec);
        input(team, "team")?
            .team
            .publish_endpoints(endpoints, &mut adapt(all_gather, ctx)?)
    })
}

/// Allocates a segment, binds it and publishes it. It is collective, and counts as a publish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_attach(
    team: *mut pinfold_team,
    endpoint: u32,
    kind: *mut pinfold_memory_kind,
    len: usize,
    all_gather: pinfold_all_gather,
    ctx: *mut c_void,
    segment: *mut pinfold_segment,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (team, mut gather) = (&input(team, "team")?.team, adapt(all_gather, ctx)?);
        let arguments = || {
            Ok((
                team.endpoint_at(endpoint)?,
                input(kind, "kind")?,
                output(segment, "segment")?,
            ))
        };
        match arguments() {
            Ok((endpoint, kind, segment)) => {
                segment.write(handles::insert(Object::Segment(endpoint.attach(
                    &kind.0,
                    len,
                    &mut gather,
                )?)));
                Ok(())
            }
            Err(error) => team.publish_endpoints(Err(error), &mut gather),
        }
    })
}

/// A published segment, of any rank.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_remote_info {
    /// sizeof this struct.
    pub size: usize,
    /// Its address in its owner.
    pub addr: u64,
    /// Its length in bytes.
    pub len: u64,
    /// 0 if its owner's NICs cannot reach it, so that the owner's team copies for its peers.
    pub registered: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_remote_info {}

/// Describes the segment that a rank has published on an endpoint, or names the missing step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_remote_query(
    team: *mut pinfold_team,
    rank: u32,
    endpoint: u32,
    info: *mut pinfold_remote_info,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let found = input(team, "team")?.team.remote(rank, endpoint)?;
        let (addr, len, registered) = (found.addr(), found.size(), found.is_registered().into());
        write_sized(
            info,
            "info",
            &pinfold_remote_info {
                size: 0,
                addr,
                len,
                registered,
            },
        )
    })
}
