//! Memory to register, and ways to check keys.

use std::fmt::Debug;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pinfold::{Access, Config, Domain, Lease, Nic, NicOptions, Result, Watch};

use crate::kit::loopback::Loopback;

pub use crate::support::pattern;

use crate::support::{Pages, page};

pub const PAGES: usize = 64 << 10;
pub const MIB: usize = 1 << 20;
pub const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Any number of bytes, at the start of their own pages.
pub struct Memory {
    pub addr: usize,
    pub len: usize,
    pages: Pages,
}

impl Memory {
    pub fn new(len: usize) -> Self {
        let pages = Pages::new(len.div_ceil(page()));
        Self {
            addr: pages.at(0),
            len,
            pages,
        }
    }

    /// Puts new pages at the same address.
    pub fn remap(&self) {
        self.pages.renew(0..self.len.div_ceil(page()), 0);
    }

    pub fn acquire(&self, domain: &Domain, nic: Nic, access: Access) -> Result<Lease> {
        // SAFETY: the memory is only used through raw pointers.
        unsafe { domain.acquire_raw(nic, self.as_ptr(), self.len, access) }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }

    /// Writes a pattern, and returns it.
    pub fn fill(&self, seed: u64) -> Vec<u8> {
        let bytes = pattern(seed, self.len);
        // SAFETY: the mapping is that long, and nothing borrows it.
        unsafe { self.as_ptr().copy_from(bytes.as_ptr(), self.len) };
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the mapping is that long, and no transfer is running.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }.to_vec()
    }
}

/// A domain with every device, and a loopback connection on each.
pub struct Rig {
    /// Dropped before the protection domains that they are on.
    pub wires: Vec<Loopback>,
    pub domain: Domain,
    pub nics: Vec<Nic>,
}

impl Rig {
    pub fn new(config: &Config) -> Self {
        let domain = Domain::open(config).unwrap();
        let nics = domain.add_all_devices(&NicOptions::default()).unwrap();
        // SAFETY: the domain outlives the connections.
        let wire = |&nic: &Nic| unsafe { Loopback::new(domain.raw_pd(nic).unwrap()) }.unwrap();
        Self {
            wires: nics.iter().map(wire).collect(),
            domain,
            nics,
        }
    }

    /// Caches on any machine.
    pub fn manual() -> Self {
        Self::watching(Watch::Manual)
    }

    pub fn uffd() -> Self {
        Self::watching(Watch::Uffd)
    }

    fn watching(watch: Watch) -> Self {
        let mut config = Config::default();
        config.watch = Some(watch);
        Self::new(&config)
    }

    /// Writes new bytes through a remote key, and finds them in the memory. Of a large one it
    /// writes only the end, to spare the emulator.
    #[track_caller]
    pub fn prove(&mut self, nic: usize, memory: &Memory, rkey: u64) {
        static SEED: AtomicU64 = AtomicU64::new(1000);
        let start = memory.len.saturating_sub(PAGES);
        let bytes = pattern(SEED.fetch_add(1, Relaxed), memory.len - start);
        // SAFETY: the memory is only used through raw pointers.
        unsafe { self.wires[nic].write_with_rkey(memory.addr + start, rkey, &bytes) }.unwrap();
        assert!(
            memory.bytes()[start..] == bytes,
            "the key of NIC {nic} reaches other pages"
        );
    }

    pub fn registrations(&self) -> Vec<u64> {
        self.nics
            .iter()
            .map(|&nic| self.domain.registrations(nic).unwrap())
            .collect()
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, errno: i32, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.errno() == errno && error.to_string().contains(words),
        "{error}"
    );
}
