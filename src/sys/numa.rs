//! Memory policy.

use std::ffi::c_ulong;

use nix::errno::Errno;

/// Has the pages of a mapping that is still untouched come from one NUMA node.
pub(crate) fn bind(map: &memmap2::MmapRaw, node: u32) -> nix::Result<()> {
    let mut mask: Vec<c_ulong> = vec![0; (node / c_ulong::BITS) as usize];
    mask.push(1 << (node % c_ulong::BITS));
    // The kernel reads one bit fewer than it is told.
    let bits = mask.len() * c_ulong::BITS as usize + 1;
    let (start, mode) = (map.as_ptr(), libc::MPOL_BIND as c_ulong);
    // SAFETY: the mask has that many bits, and a policy changes no contents.
    let code = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            map.len(),
            mode,
            mask.as_ptr(),
            bits,
            0usize,
        )
    };
    Errno::result(code).map(drop)
}
