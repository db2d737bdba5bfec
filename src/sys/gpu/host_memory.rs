//! Telling host memory from what may be a device's, without asking a driver.

use nix::errno::Errno;

use crate::sys::maps::Maps;

/// Whether `addr` is in an anonymous page, a file's page or a read-only mapping.
///
/// A device's address never is: it is unmapped, reserved with no access, or mapped onto pages of a
/// driver's own. The page is faulted in, as registering it would do.
pub(crate) fn is_host_memory(addr: usize) -> bool {
    let word = addr & !3;
    // The kernel names a shared futex by its page's anonymous or file owner, and gives EFAULT if
    // there is none. This is the one cheap way to ask that on every kernel and in every sandbox.
    // SAFETY: it wakes and moves no waiter, and changes no byte.
    let status = unsafe {
        let (operation, none) = (libc::FUTEX_CMP_REQUEUE, 0_usize);
        libc::syscall(libc::SYS_futex, word, operation, none, none, word, none)
    };
    if matches!(Errno::result(status), Ok(_) | Err(Errno::EAGAIN)) {
        return true;
    }
    // Futexes also refuse anonymous pages that are read-only.
    let mapping = Maps::open().and_then(|maps| maps.at(addr));
    matches!(mapping, Ok(Some(mapping)) if mapping.readable && !mapping.writable)
}

#[cfg(test)]
mod tests {
    use memmap2::{MmapMut, MmapOptions};

    use super::*;

    #[test]
    fn only_memory_that_the_cpu_reaches_is_the_hosts() {
        static CONSTANT: u8 = 1;
        let file = tempfile::tempfile().unwrap();
        file.set_len(1).unwrap();
        let shared = MmapOptions::new().map_raw(&file).unwrap();
        let anonymous = || MmapMut::map_anon(1).unwrap();
        let (untouched, reserved) = (anonymous(), anonymous());
        let read_only = anonymous().make_read_only().unwrap();
        let (mapped, constant) = (untouched.as_ptr(), &raw const CONSTANT);
        for host in [shared.as_ptr(), mapped, read_only.as_ptr(), constant] {
            assert!(is_host_memory(host.addr() + 1), "{host:p}");
        }
        // SAFETY: nothing reads it again.
        unsafe { libc::mprotect(reserved.as_ptr() as _, 1, libc::PROT_NONE) };
        assert!(!is_host_memory(reserved.as_ptr().addr()) && !is_host_memory(8));
    }
}
