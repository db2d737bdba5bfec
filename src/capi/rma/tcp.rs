//! `pinfold_tcp`: the all-gather for jobs that have no other.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use crate::Result;
use crate::capi::boundary::{boxed, call, input, items, output, text, unbox};
use crate::rma::{AllGather, TcpGather};
use crate::sys::sync::lock;

/// An all-gather over TCP, through rank 0. It neither authenticates nor encrypts.
pub struct pinfold_tcp(Mutex<TcpGather>);

/// Meets the other ranks. Rank 0 listens on `address`, such as "10.0.0.1:7471", until all have
/// connected. `timeout_ms` limits this call, and each all-gather. The caller owns `*tcp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_tcp_join(
    address: *const c_char,
    rank: u32,
    size: u32,
    timeout_ms: u64,
    tcp: *mut *mut pinfold_tcp,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (address, tcp) = unsafe { (text(address, "address")?, output(tcp, "tcp")?) };
        let joined = TcpGather::join(
            address.trim(),
            rank,
            size,
            Duration::from_millis(timeout_ms),
        )?;
        tcp.write(boxed(pinfold_tcp(Mutex::new(joined))));
        Ok(())
    })
}

/// A `pinfold_all_gather`, whose context is a `struct pinfold_tcp *`. With `len` 0 it is a barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_tcp_all_gather(
    tcp: *mut c_void,
    mine: *const c_void,
    all: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let mut gather = lock(&input(tcp.cast::<pinfold_tcp>(), "tcp")?.0);
        if len == 0 {
            return gather.barrier();
        }
        gather_for_c(gather.size(), &mut *gather, mine, all, len)
    })
}

/// Hangs up, and frees `tcp`. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_tcp_close(tcp: *mut pinfold_tcp) {
    // SAFETY: the header's contract.
    unsafe { unbox(tcp) }
}

/// # Safety
/// `mine` is null or has `len` bytes, and `all` is null or has room for as many from each rank. They
/// may overlap.
pub(super) unsafe fn gather_for_c(
    size: u32,
    gather: &mut dyn AllGather,
    mine: *const c_void,
    all: *mut c_void,
    len: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let (mine, all) = (
            items(mine.cast::<u8>(), len, "mine")?,
            output(all.cast::<u8>(), "all").map(|_| all)?,
        );
        let mut gathered = vec![0; len.saturating_mul(size as usize)];
        gather.all_gather(mine, &mut gathered)?;
        all.copy_from(gathered.as_ptr().cast(), gathered.len());
        Ok(())
    }
}
