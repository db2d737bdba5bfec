//! An io_uring as a NIC: what it reads through a key is what was pinned.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use io_uring::{IoUring, opcode, types};
use pinfold::{Domain, Keys, Nic};

pub struct Ring {
    pub nic: Nic,
    parts: Mutex<(IoUring, std::fs::File)>,
}

impl Ring {
    pub fn add(domain: &Domain, buffers: u32) -> Self {
        let ring = IoUring::new(4).unwrap();
        let nic = domain.add_io_uring(&ring, buffers).unwrap();
        let file =
            nix::sys::memfd::memfd_create(c"far end", nix::sys::memfd::MFdFlags::MFD_CLOEXEC);
        Self {
            nic,
            parts: Mutex::new((ring, file.unwrap().into())),
        }
    }

    /// The bytes that the device sees through these keys, or its errno.
    pub fn read(&self, keys: Keys, range: Range<usize>) -> Result<Vec<u8>, i32> {
        let (ring, file) = &mut *self.parts.lock().unwrap();
        let fd = types::Fd(file.as_raw_fd());
        let write =
            opcode::WriteFixed::new(fd, range.start as _, range.len() as u32, keys.lkey as u16);
        // SAFETY: the kernel reads only pages that it has pinned.
        unsafe { ring.submission().push(&write.offset(0).build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        let moved = ring.completion().next().unwrap().result();
        let mut seen = vec![0; usize::try_from(moved).map_err(|_| -moved)?];
        assert_eq!(seen.len(), range.len());
        file.read_exact_at(&mut seen, 0).unwrap();
        Ok(seen)
    }

    #[track_caller]
    pub fn assert_sees(&self, keys: Keys, range: Range<usize>, byte: u8) {
        let seen = self.read(keys, range).unwrap();
        assert_eq!(
            seen.iter().find(|&&seen| seen != byte),
            None,
            "the device should see only {byte}"
        );
    }
}
