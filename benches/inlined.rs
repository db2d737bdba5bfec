//! The hit path inlined into a Rust caller, timed beside UCX by `benches/peer`. `tools/bench` runs it.

use std::hint::black_box;
use std::sync::LazyLock;

use pinfold::{Config, Domain, Nic, Watch};

static BUFFER: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 64 << 10]);
static CACHE: LazyLock<(Domain, Nic)> = LazyLock::new(|| {
    let mut config = Config::default();
    config.watch = Some(Watch::Manual);
    let domain = Domain::open(&config).unwrap();
    let nic = domain
        .add_io_uring(&io_uring::IoUring::new(1).unwrap(), 1)
        .unwrap();
    (domain, nic)
});

extern "C" fn hot_loop(count: usize) {
    let (ref domain, nic) = *CACHE;
    // Read from memory, as the C side does, so that nothing is hoisted out of the loop.
    let requests = black_box([&BUFFER[..]; 256]);
    for _ in 0..count / requests.len() {
        for request in &requests {
            let lease = domain.acquire_slice(nic, request).unwrap();
            black_box(lease.keys().lkey);
        }
    }
    assert_eq!(domain.stats().registrations, 1);
}

fn main() {
    let Some(peer) = std::env::var_os("PEER_LIBRARY") else {
        return println!("skipped: needs the library that tools/bench builds");
    };
    type TimeInlined = unsafe extern "C" fn(extern "C" fn(usize));
    // SAFETY: the library is `benches/peer`, which declares this function so.
    unsafe {
        let peer = libloading::Library::new(&peer).unwrap();
        peer.get::<TimeInlined>(b"time_inlined").unwrap()(hot_loop);
        // UCX has patched libc with jumps into itself.
        std::mem::forget(peer);
    }
}
