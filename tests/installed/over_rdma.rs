//! usage: over_rdma NIC WATCH. A Rust program with a queue pair of its own, from wire.c.

use std::ffi::c_void;

use pinfold::{Access, Config, Domain, NicOptions};

/// Above glibc's highest threshold, so that each buffer is a new mapping.
const BUFFER: usize = 33 << 20;
const MESSAGE: usize = 64 << 10;

#[link(name = "wire", kind = "static")]
#[link(name = "ibverbs")]
unsafe extern "C" {
    fn wire_open(pd: *mut c_void) -> *mut c_void;
    fn wire_number(wire: *const c_void) -> u32;
    fn wire_connect(wire: *mut c_void, number: u32);
    fn wire_read(wire: *mut c_void, addr: *const u8, rkey: u32, seen: *mut u8, len: usize);
    fn wire_close(wire: *mut c_void);
}

fn main() -> pinfold::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let domain = Domain::open(&Config::default())?;
    assert_eq!(domain.watch().name(), arguments[2]);
    let nic = domain.add_device(&arguments[1], &NicOptions::default())?;
    // SAFETY: the wire is closed before the domain.
    let wire = unsafe { wire_open(domain.raw_pd(nic)?) };
    // SAFETY: it is open.
    unsafe { wire_connect(wire, wire_number(wire)) };

    let mut seen = vec![0; MESSAGE];
    for mapping in 0..3 {
        let mut buffer = vec![0u8; BUFFER];
        let message = &mut buffer[..MESSAGE];
        for round in 1..=4 {
            message.fill(mapping * 4 + round);
            let addr = message.as_ptr();
            // SAFETY: the only peer is the wire, which reads during the next call alone.
            let lease = unsafe { domain.acquire_raw(nic, addr, MESSAGE, Access::REMOTE_READ) }?;
            // SAFETY: both buffers have this many bytes.
            unsafe {
                wire_read(
                    wire,
                    addr,
                    lease.keys().rkey as u32,
                    seen.as_mut_ptr(),
                    MESSAGE,
                )
            };
            assert!(seen == message, "the NIC saw other bytes");
        }
    }
    let stats = domain.stats();
    assert_eq!((stats.hits, stats.misses), (9, 3));
    // SAFETY: it is not used again.
    unsafe { wire_close(wire) };
    domain.close()
}
