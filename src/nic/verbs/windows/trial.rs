//! Finding out, by writing through one, what a device's windows are good for.

use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw};

use super::binder::{Binder, PATIENCE, small_queue};
use crate::sys::fork::PerProcess;
use crate::sys::page::page_size;
use crate::sys::verbs::ffi::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND};
use crate::sys::verbs::queue::{Local, Operation, Remote, Work};
use crate::sys::verbs::{Owned, RawPd, inline, keys_of};
use crate::{Access, Error, ErrorKind, Result};

/// What keeps a peer that has a window's key from reaching other bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bounds {
    OfWindow,
    /// Only those of the MR beneath it, as on Soft-RoCE.
    OfMr,
}

/// By device name, since programs make protection domains without end.
static TRIED: PerProcess<Mutex<Vec<(String, Bounds)>>> = PerProcess::new();

/// Fails if the device's windows do not work, or cannot be tried now.
pub(super) fn bounds_of(pd: &RawPd) -> Result<Bounds> {
    Error::unless_headroom()?;
    let is_this = |(name, _): &&(String, Bounds)| name == pd.name();
    if let Some(&(_, bounds)) = TRIED.lock().iter().find(is_this) {
        return Ok(bounds);
    }
    // A refused write raises an asynchronous event, which the caller's context must not get.
    let bounds = try_windows(&Arc::new(pd.reopen()?))?;
    TRIED.lock().push((pd.name().to_owned(), bounds));
    Ok(bounds)
}

fn try_windows(pd: &Arc<RawPd>) -> Result<Bounds> {
    let failed = |error| Error::system(error, "cannot make a window to try");
    let broken = |cause| Err(Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause));
    let page = MmapOptions::new().len(page_size()).map_anon();
    let page = MmapRaw::from(page.map_err(failed)?);
    let addr = page.as_ptr().expose_provenance();
    let inside = addr + 65..addr + 127;
    // SAFETY: no reference is made to the page. Each object is dropped before those it is made from.
    unsafe {
        let flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
        let mr = pd.reg_mr(addr, page.len(), flags).map_err(failed)?;
        let mr = Owned::new(mr, pd.verbs().ibv_dereg_mr);
        let (cookie, lkey) = (mr.as_ptr().expose_provenance(), keys_of(mr.get()).lkey);
        let mut window = inline::alloc_mw(pd.as_ptr()).map_err(failed)?;
        let mut binder = Binder::new(pd)?;
        let rkey = binder.bind(&mut window, cookie, inside.clone(), Access::REMOTE_WRITE)?;
        let reaches = |target: usize| {
            let (source, addr) = (Local { addr, len: 1, lkey }, target as u64);
            accepts_write(pd, source, Remote { addr, rkey })
        };
        if !reaches(inside.start)? {
            return broken("a window's key does not work");
        }
        let bounds = match reaches(inside.start - 1)? || reaches(inside.end)? {
            true => Bounds::OfMr,
            false => Bounds::OfWindow,
        };
        binder.bind(&mut window, cookie, 0..0, Access::empty())?;
        match reaches(inside.start)? {
            true => broken("a window's key outlasts its binding"),
            false => Ok(bounds),
        }
    }
}

/// Writes over a new connection, since a refusal ends one.
///
/// # Safety
/// The NIC may read and write these bytes.
unsafe fn accepts_write(pd: &Arc<RawPd>, source: Local, target: Remote) -> Result<bool> {
    let ((near, completions), (far, _)) = (small_queue(pd)?, small_queue(pd)?);
    near.connect(&far.address())?;
    far.connect(&near.address())?;
    // SAFETY: the caller's promise, and the request ends with the connection.
    unsafe { near.post(&[Work::new(0, Operation::Write(target), source)]) }?;
    match completions.wait(PATIENCE) {
        Err(error) if error.errno() == libc::EACCES => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
