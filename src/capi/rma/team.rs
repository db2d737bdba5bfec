//! `pinfold_team`: endpoints, publishing, datagrams and counters.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use super::held::{self, Thing};
use super::segment::{pinfold_memory_kind, pinfold_segment};
use super::transfer::Started;
use super::{boxed, nic_list, unbox};
use crate::capi::boundary::{
    Growable, call, input, items, null, output, read_sized, text, write_sized,
};
use crate::capi::domain::{borrow, pinfold_domain};
use crate::rma::{AllGather, Team, TeamOptions};
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Nic, Result};

/// One rank's part in a group of processes.
pub struct pinfold_team {
    pub(super) team: Team,
    pub(super) started: Mutex<Started>,
}

/// How to make a team. A field left zero has its default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_team_options {
    /// sizeof this struct.
    pub size: usize,
    /// The NICs to connect through.
    pub nics: *const u32,
    /// How many. Default: all RDMA devices whose link is up.
    pub nic_count: usize,
    /// The bytes of bounce buffers; at least 256 KiB. Default: 1 MiB.
    pub bounce_bytes: usize,
    /// How many non-blocking transfers may be out at once. Default: 16384.
    pub max_transfers: usize,
    /// The port of each NIC. Default: its first that is active.
    pub port: *const u8,
    /// The index in that port's GID table. Default: the one most likely to be routable.
    pub gid_index: *const u8,
}

// SAFETY: it starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for pinfold_team_options {}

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

/// Makes rank `rank` of `size`, on the NICs that the domain has now; `options` may be NULL. The call
/// is local: the first publish connects each NIC to that of the same number on every other rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_team_create(
    domain: *mut pinfold_domain,
    rank: u32,
    size: u32,
    options: *const pinfold_team_options,
    team: *mut *mut pinfold_team,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (domain, out, mut chosen) = (
            borrow(domain)?,
            output(team, "team")?,
            TeamOptions::default(),
        );
        if !options.is_null() {
            let given = read_sized(options, "options")?;
            let or = |value, default| if value == 0 { default } else { value };
            chosen = TeamOptions {
                nics: nic_list(given.nics, given.nic_count)?,
                port: given.port.as_ref().copied(),
                gid_index: given.gid_index.as_ref().copied(),
                bounce_bytes: or(given.bounce_bytes, chosen.bounce_bytes),
                max_transfers: or(given.max_transfers, chosen.max_transfers),
            };
        }
        let team = Team::new(&domain, rank, size, &chosen)?;
        out.write(boxed(pinfold_team {
            team,
            started: Mutex::default(),
        }));
        Ok(())
    })
}

/// Disconnects, and frees a team and its endpoints. Gives -EBUSY while a transfer is still to be
/// waited for. The call is local, so first make sure that peers are done with this rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_team_destroy(team: *mut pinfold_team) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let held = unsafe { input(team, "team") }?;
        if held.team.check_usable().is_ok() {
            lock(&held.started).check_none()?;
            // SAFETY: the header's contract.
            unsafe { unbox(team) };
        }
        Ok(())
    })
}

/// Makes an endpoint on some of the team's NICs; with `nic_count` 0, on all. They count from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_endpoint_create(
    team: *mut pinfold_team,
    nics: *const u32,
    nic_count: usize,
    endpoint: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(endpoint, "endpoint")?.write(
            input(team, "team")?
                .team
                .endpoint(&nic_list(nics, nic_count)?)?
                .index(),
        );
        Ok(())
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
        endpoint
            .bind(held::read().get(segment)?.segment()?)
            .map(drop)
    })
}

/// Makes the segments bound to these endpoints known to every rank. It is collective: each rank
/// calls it, with any number of its own, none included. If it fails on one rank, it fails on all.
/// Peers also learn which segments were destroyed, and connections that failed are made anew.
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
                segment.write(held::keep(Thing::Segment(endpoint.attach(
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
    /// 0 if its owner's NICs cannot reach it, so that the owner must call `pinfold_progress`.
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

/// Advances transfers, takes in datagrams, and serves peers that use this rank's unregistered
/// segments. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_progress(team: *mut pinfold_team) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { input(team, "team") }?.team.progress().map(drop))
}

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

/// Reads a counter: zero_copy_bytes, bounced_bytes, local_bytes, served_bytes, read_backs,
/// failed_transfers, datagrams_sent, datagrams_received, or such as "nic0.zero_copy_bytes".
/// Gives -ENOENT for any other name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_team_stat(
    team: *mut pinfold_team,
    name: *const c_char,
    value: *mut u64,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (team, name, value) = unsafe {
            (
                &input(team, "team")?.team,
                text(name, "name")?,
                output(value, "value")?,
            )
        };
        team.check_usable()?;
        let (stats, wanted) = (team.stats(), name.trim().to_lowercase());
        let of_nic = || {
            wanted
                .strip_prefix("nic")?
                .strip_suffix(".zero_copy_bytes")?
                .parse()
                .ok()
        };
        let found = stats
            .iter()
            .find_map(|(known, count)| (known == wanted).then_some(count));
        let found = found.or_else(|| of_nic().map(|nic| stats.zero_copy_bytes_on(Nic::new(nic))));
        value.write(found.ok_or_else(|| {
            let known: Vec<_> = stats.iter().map(|(known, _)| known).collect();
            Error::new(
                ErrorKind::InvalidInput,
                libc::ENOENT,
                format!("a team has no counter {name:?}"),
            )
            .remedy(format!("use one of {}", known.join(", ")))
        })?);
        Ok(())
    })
}
