//! System memory. Each allocation is a sealed memfd, so that other processes can map it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, with_exposed_provenance_mut as pointer};
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::peer_file::PeerFile;
use super::shared_bytes;
use crate::hmem::{
    AllocationInfo, Backend, BasePtr, DeviceInfo, DevicePtr, DmaBuf, Flags, PeerPtr, Place,
};
use crate::sys::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();

#[derive(Default)]
struct Table {
    by_base: BTreeMap<usize, (AllocationInfo, File)>,
    made: u64,
}

impl Table {
    fn holding(&self, addr: usize) -> Option<&(AllocationInfo, File)> {
        let (_, found) = self.by_base.range(..=addr).next_back()?;
        (addr < found.0.end()).then_some(found)
    }

    fn own(&self, addr: usize) -> Result<&(AllocationInfo, File)> {
        self.holding(addr).ok_or_else(|| {
            let cause = format!("{addr:#x} was allocated before a fork, and is the parent's");
            Error::new(ErrorKind::Forked, libc::EPERM, cause)
        })
    }
}

pub(in crate::hmem) struct System;

// SAFETY: the table lists exactly the mappings that `allocate` made, and their seals keep every
// page of them, and of a peer's, in place.
unsafe impl Backend for System {
    fn name(&self) -> &'static str {
        "system"
    }

    fn device_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn device_info(&self, _device: u32) -> Result<DeviceInfo> {
        let text = std::fs::read_to_string("/proc/meminfo")
            .map_err(|error| Error::system(error, "reading /proc/meminfo"))?;
        let bytes = |field: &str| {
            let line = text.lines().find_map(|line| line.strip_prefix(field))?;
            Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        };
        Ok(DeviceInfo {
            name: "host memory".into(),
            pci: None,
            capacity: bytes("MemTotal:").unwrap_or(0),
            free: bytes("MemAvailable:"),
        })
    }

    fn allocate(&self, _device: u32, len: usize) -> Result<usize> {
        // The kernel accounts a memfd only as it is touched, and then by killing the process.
        let machine = nix::sys::sysinfo::sysinfo();
        if machine.is_ok_and(|machine| len as u64 > machine.ram_total() + machine.swap_total()) {
            let cause = "that is more than the machine has";
            return Err(Error::new(ErrorKind::Limit, libc::ENOMEM, cause));
        }
        let file = sealed_memfd(len).map_err(|error| {
            Error::system(error, "making a memfd")
                .remedy("each allocation holds one open file: see ulimit -n and ulimit -f")
        })?;
        let base = map(&file, len)?;
        let mut table = TABLE.lock();
        table.made += 1;
        let info = AllocationInfo::new(0, base, len, table.made, Flags::empty());
        table.by_base.insert(base, (info, file));
        Ok(base)
    }

    unsafe fn free(&self, base: BasePtr<'_>) -> Result<()> {
        let whole = base.ptr();
        let _file = TABLE.lock().by_base.remove(&whole.addr());
        // SAFETY: the caller is done with it.
        unsafe { unmap(whole.addr(), whole.len()) }
    }

    fn query(&self, addr: usize) -> Result<Option<AllocationInfo>> {
        Ok(TABLE.lock().holding(addr).map(|(info, _)| *info))
    }

    fn copy(&self, _device: u32, to: Place<'_>, from: Place<'_>) -> Result<()> {
        // SAFETY: both are host memory of this length, and `to` is writable.
        unsafe { shared_bytes::copy(pointer(to.addr()), pointer(from.addr()), to.len()) };
        Ok(())
    }

    fn fill(&self, _device: u32, to: Place<'_>, byte: u8) -> Result<()> {
        // SAFETY: it is writable host memory of this length.
        unsafe { shared_bytes::fill(pointer(to.addr()), byte, to.len()) };
        Ok(())
    }

    fn export(&self, range: DevicePtr<'_>) -> Result<DmaBuf> {
        let table = TABLE.lock();
        let (info, file) = table.own(range.addr())?;
        let file = file
            .try_clone()
            .map_err(|error| Error::system(error, "exporting system memory"))?;
        Ok(DmaBuf::new(file.into(), (range.addr() - info.base) as u64))
    }

    fn flush_writes(&self, _device: u32) -> Result<()> {
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn ipc_handle_len(&self) -> Option<usize> {
        Some(PeerFile::LEN)
    }

    fn ipc_handle(&self, base: BasePtr<'_>, handle: &mut [u8]) -> Result<()> {
        PeerFile::write(TABLE.lock().own(base.ptr().addr())?.1.as_fd(), handle)
    }

    unsafe fn open_ipc(&self, _device: u32, handle: &[u8], len: usize) -> Result<usize> {
        map(&PeerFile::read(handle).reopen()?, len)
    }

    fn ipc_is_live(&self, handle: &[u8]) -> bool {
        PeerFile::read(handle).is_open()
    }

    unsafe fn close_ipc(&self, mapping: PeerPtr<'_>) -> Result<()> {
        // SAFETY: the caller is done with it.
        unsafe { unmap(mapping.addr(), mapping.len()) }
    }
}

fn sealed_memfd(len: usize) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(c"pinfold", flags)?);
    file.set_len(len as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

fn map(file: &File, len: usize) -> Result<usize> {
    let (rights, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: a new mapping, where the kernel chooses.
    match unsafe { libc::mmap(ptr::null_mut(), len, rights, libc::MAP_SHARED, fd, 0) } {
        libc::MAP_FAILED => Err(Error::system(io::Error::last_os_error(), "mmap")),
        start => Ok(start.expose_provenance()),
    }
}

/// # Safety
/// `map` made the range, and nothing uses it any more.
unsafe fn unmap(addr: usize, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::munmap(pointer(addr), len) } {
        0 => Ok(()),
        _ => Err(Error::system(io::Error::last_os_error(), "munmap")),
    }
}
