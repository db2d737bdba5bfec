//! Writes a buffer to a file a hundred times, with an io_uring as the NIC, and registers it once.
//!
//! `cargo run --example cached_writes`

use std::error::Error;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use io_uring::{IoUring, opcode::WriteFixed, types::Fd};
use pinfold::{Config, Domain};

const LEN: usize = 64 << 10;

fn main() -> Result<(), Box<dyn Error>> {
    let mut ring = IoUring::new(8)?;
    let domain = Domain::open(&Config::default())?;
    let nic = domain.add_io_uring(&ring, 64)?;

    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_TMPFILE);
    let file = options.open(std::env::temp_dir())?;
    let (mut buffer, mut written) = (vec![0; LEN], vec![0; LEN]);
    for round in 1..=100 {
        buffer.fill(round);
        let lease = domain.acquire_slice(nic, &buffer)?;
        let index = lease.keys().lkey as u16;
        let write = WriteFixed::new(Fd(file.as_raw_fd()), buffer.as_ptr(), LEN as u32, index);
        // SAFETY: the buffer, the lease and the file last until the write completes.
        unsafe { ring.submission().push(&write.build()) }?;
        ring.submit_and_wait(1)?;
        let completion = ring.completion().next();
        assert_eq!(completion.map(|entry| entry.result()), Some(LEN as i32));
        drop(lease);

        file.read_exact_at(&mut written, 0)?;
        assert!(written == buffer, "the file holds other bytes");
    }
    let (watch, stats) = (domain.watch(), domain.stats());
    println!(
        "{watch} watch: {} hits, {} misses",
        stats.hits, stats.misses
    );
    Ok(())
}
