//! What the native tests share: memory to register, NICs that keep books or move bytes, and C.
#![allow(dead_code)]

mod books;
pub mod cc;
mod pages;
mod ring;

use std::time::{Duration, Instant};

#[allow(unused_imports)]
pub use self::{books::Books, pages::Pages, pages::page, ring::Ring};
use pinfold::{Access, Config, Domain, Lease, Nic, Result};

/// Opens a domain from settings such as `"watch=manual max_regions=4"`.
pub fn open(settings: &str) -> Domain {
    let mut config = Config::default();
    for (name, value) in settings
        .split_whitespace()
        .filter_map(|pair| pair.split_once('='))
    {
        config.set(name, value).unwrap();
    }
    Domain::open(&config).unwrap()
}

pub fn acquire(
    domain: &Domain,
    nic: Nic,
    range: std::ops::Range<usize>,
    access: Access,
) -> Result<Lease> {
    // SAFETY: the tests' NICs have no peers.
    unsafe { domain.acquire_raw(nic, range.start as *const u8, range.len(), access) }
}

/// Bytes that differ with the seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Waits for another thread's work. The limit only ends a test that has failed.
#[track_caller]
pub fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(
            started.elapsed() < Duration::from_secs(20),
            "never happened: {what}"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The kernel's count of the bytes that this process has pinned with devices.
pub fn kernel_pinned() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<usize>()
        .unwrap()
        << 10
}
