//! dma-bufs. A plain file stands for one: the double maps it, and Soft-RoCE refuses before it looks.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use pinfold::{Lease, Result};

use crate::double::{count, on_double};
use crate::rig::{PAGES, REMOTE, Rig, assert_refused, pattern};

fn buffer(seed: u64) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&pattern(seed, 4 * PAGES), 0).unwrap();
    file
}

fn acquire(rig: &Rig, nic: usize, file: &File, offset: usize) -> Result<Lease> {
    // SAFETY: the file is not mapped.
    unsafe {
        rig.domain
            .acquire_dmabuf(rig.nics[nic], file.as_fd(), offset, 1000, REMOTE)
    }
}

#[test]
fn a_buffer_is_addressed_by_offset_and_cached_by_identity() {
    on_double("a,dmabuf=1 b,dmabuf=1 old", || {
        let (mut rig, file, offset) = (Rig::manual(), buffer(1), PAGES + 77);
        let lease = acquire(&rig, 0, &file, offset).unwrap();
        let seen = rig.wires[0]
            .read_with_rkey(offset, 1000, lease.keys().rkey)
            .unwrap();
        assert_eq!(seen, pattern(1, 4 * PAGES)[offset..][..1000]);

        let duplicate = file.try_clone().unwrap();
        drop(file);
        assert_eq!(
            acquire(&rig, 0, &duplicate, offset).unwrap().keys(),
            lease.keys()
        );
        assert_eq!(count("dmabuf_mrs"), 1);

        let rkey = lease.keys_for(rig.nics[1]).unwrap().rkey;
        // SAFETY: the file is not mapped.
        unsafe { rig.wires[1].write_with_rkey(offset, rkey, b"from b") }.unwrap();
        let mut written = [0; 6];
        duplicate
            .read_exact_at(&mut written, offset as u64)
            .unwrap();
        assert_eq!(&written, b"from b");
        assert_refused(
            lease.keys_for(rig.nics[2]),
            libc::EOPNOTSUPP,
            "cannot register a dma-buf",
        );

        // It takes the descriptor that `file` had.
        let other = acquire(&rig, 0, &buffer(2), offset).unwrap();
        let seen = rig.wires[0]
            .read_with_lkey(offset, 1000, other.keys().lkey)
            .unwrap();
        assert_eq!(seen, pattern(2, 4 * PAGES)[offset..][..1000]);
    });
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn soft_roce_refuses_a_dmabuf() {
    let rig = Rig::manual();
    let error = acquire(&rig, 0, &buffer(1), 0).unwrap_err();
    assert_eq!(error.kind(), pinfold::ErrorKind::Unavailable);
    assert!(
        error.to_string().contains("cannot register a dma-buf"),
        "{error}"
    );
    assert_eq!(rig.domain.stats().regions, 0);
}
