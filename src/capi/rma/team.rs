//! `pinfold_team`, its endpoints and its counters.

use std::ffi::{c_char, c_int};

use super::started::Started;
use crate::Nic;
use crate::capi::boundary::{boxed, call, input, nic_list, output, text, unbox};
use crate::capi::domain::{borrow, pinfold_domain};
use crate::capi::sized::{Growable, read_optional};
use crate::rma::{Team, TeamOptions};
use crate::spelling::{self, Counter};

/// One rank's part in a group of processes.
pub struct pinfold_team {
    pub(super) team: Team,
    pub(super) started: Started,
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
    /// The libfabric provider to run on, or "verbs". Its domains are added as NICs, if the domain has
    /// none of them. Default: `PINFOLD_FABRIC`.
    pub fabric: *const c_char,
    /// A name that this process keeps when it restarts. A peer that adds the new team's bytes then
    /// drops the old team at once, and refuses its bytes.
    pub name: *const c_char,
}

// SAFETY: it starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for pinfold_team_options {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, fabric);
}

/// Makes rank `rank` of `size`, on the NICs that the domain has now; `options` may be NULL. The call
/// is local: the first transfer with a peer connects a NIC to the peer's of the same number. A process
/// that belongs to no job is rank 0 of 1, and adds its peers.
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
        let (domain, out) = (borrow(domain)?, output(team, "team")?);
        let (given, default) = (read_optional(options, "options")?, TeamOptions::default());
        let or = |value, default| if value == 0 { default } else { value };
        let chosen = TeamOptions {
            nics: nic_list(given.nics, given.nic_count)?,
            port: given.port.as_ref().copied(),
            gid_index: given.gid_index.as_ref().copied(),
            bounce_bytes: or(given.bounce_bytes, default.bounce_bytes),
            max_transfers: or(given.max_transfers, default.max_transfers),
            fabric: text(given.fabric, "fabric").ok().map(String::from),
            name: text(given.name, "name").ok().map(String::from),
        };
        let team = Team::new(&domain, rank, size, &chosen)?;
        out.write(boxed(pinfold_team {
            team,
            started: Started::default(),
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
        let handle = unsafe { input(team, "team") }?;
        if handle.team.check_usable().is_ok() {
            handle.started.check_none()?;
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

/// Advances transfers. It does not wait. A target need not call it: the team's thread serves its peers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_progress(team: *mut pinfold_team) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { input(team, "team") }?.team.progress().map(drop))
}

/// Reads a counter: zero_copy_bytes, bounced_bytes, local_bytes, served_bytes, read_backs,
/// failed_transfers, datagrams_sent, datagrams_received, notices_sent, notices_received,
/// connections, or such as "nic0.zero_copy_bytes". Gives -ENOENT for any other name.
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
        let stats = team.stats();
        value.write(
            match spelling::counter(&name, stats.iter(), "zero_copy_bytes")? {
                Counter::Total(count) => count,
                Counter::Of(nic) => stats.zero_copy_bytes_on(Nic::new(nic)),
            },
        );
        Ok(())
    })
}
