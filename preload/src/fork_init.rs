//! `ibv_fork_init`, which UCX and Open MPI call, as does libibverbs under `RDMAV_FORK_SAFE`.
//!
//! It has libibverbs leave each MR's pages out of forked children. A cached MR is wider than the
//! program's and lasts longer, so a child would lack memory that the program has in no MR. Newer
//! libibverbs ignores the call on a kernel that copies pinned pages at `fork`, and so does this.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;

use nix::errno::Errno;

use crate::callers;
use crate::verbs::SONAME;

const IBV_FORK_UNNEEDED: c_int = 2;

type Function = extern "C" fn() -> c_int;

fn function(scope: *mut c_void, name: &CStr) -> Option<Function> {
    // SAFETY: both functions that are asked for have this signature.
    callers::others_symbol(scope, name).map(|it| unsafe { transmute::<*mut c_void, Function>(it) })
}

pub(crate) fn fork_init() -> Result<c_int, Errno> {
    let found = callers::find(SONAME, |scope| {
        let init = function(scope, c"ibv_fork_init")?;
        Some((init, function(scope, c"ibv_is_fork_initialized")))
    });
    let (init, status) = found.ok_or(Errno::ENOSYS)?;
    match status.map(|status| status()) {
        Some(IBV_FORK_UNNEEDED) => Ok(0),
        _ => Ok(init()),
    }
}
