//! `pinfold_pmix`: the all-gather for jobs that a launcher started.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use super::tcp::gather_for_c;
use crate::capi::boundary::{boxed, call, input, output, unbox};
use crate::rma::PmixGather;
use crate::sys::sync::lock;

/// An all-gather through `mpirun`, `srun --mpi=pmix` or another PMIx launcher. It needs no MPI.
pub struct pinfold_pmix(Mutex<PmixGather>);

/// Connects to the launcher, and gives this process's rank and the job's size. With no launcher it
/// gives -ENOTCONN at once. Beside Open MPI 5, call `MPI_Init` first. The caller owns `*pmix`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_pmix_join(
    pmix: *mut *mut pinfold_pmix,
    rank: *mut u32,
    size: *mut u32,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (pmix, rank, size) = unsafe {
            (
                output(pmix, "pmix")?,
                output(rank, "rank")?,
                output(size, "size")?,
            )
        };
        let joined = PmixGather::join()?;
        rank.write(joined.rank());
        size.write(joined.size());
        pmix.write(boxed(pinfold_pmix(Mutex::new(joined))));
        Ok(())
    })
}

/// Limits each later all-gather. The default is five minutes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_pmix_set_timeout(
    pmix: *mut pinfold_pmix,
    timeout_ms: u64,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let pmix = unsafe { input(pmix, "pmix") }?;
        PmixGather::refuse_if_forked()?;
        lock(&pmix.0).set_timeout(Duration::from_millis(timeout_ms));
        Ok(())
    })
}

/// A `pinfold_all_gather`, whose context is a `struct pinfold_pmix *`. With `len` 0 it is a barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_pmix_all_gather(
    pmix: *mut c_void,
    mine: *const c_void,
    all: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let pmix = input(pmix.cast::<pinfold_pmix>(), "pmix")?;
        // Another of the parent's threads may have held the lock.
        PmixGather::refuse_if_forked()?;
        let mut gather = lock(&pmix.0);
        match len {
            0 => gather.barrier(),
            _ => gather_for_c(gather.size(), &mut *gather, mine, all, len),
        }
    })
}

/// Frees `pmix`. NULL does nothing. If a rank exits without this call, the launcher takes it to
/// have died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_pmix_close(pmix: *mut pinfold_pmix) {
    // SAFETY: the header's contract.
    unsafe { unbox(pmix) }
}
