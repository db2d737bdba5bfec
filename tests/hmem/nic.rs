//! A NIC that reaches device memory only through the dma-buf that it was given.

use std::collections::HashMap;
use std::fs::File;
use std::io::Seek;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinfold::hmem::Kind;
use pinfold::*;

#[derive(Clone)]
pub struct Region {
    pub kind: Kind,
    pub range: Range<usize>,
    /// The file, and where in it the range starts.
    pub dmabuf: Option<(Arc<File>, u64)>,
}

#[derive(Clone, Copy)]
pub struct Takes {
    pub dmabuf: bool,
    pub addresses: bool,
}

struct Table {
    takes: Takes,
    regions: Arc<Mutex<HashMap<u64, Region>>>,
    last_key: AtomicU64,
}

impl Registrar for Table {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        match request.dmabuf {
            Some(_) if !self.takes.dmabuf => {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    libc::EOPNOTSUPP,
                    "no dma-buf here",
                ));
            }
            None if !self.takes.addresses => {
                return Err(Error::new(
                    ErrorKind::BadMemory,
                    libc::EFAULT,
                    "no peer memory here",
                ));
            }
            _ => {}
        }
        let dmabuf = request.dmabuf.map(|dmabuf| {
            let mut file = File::from(dmabuf.fd.try_clone_to_owned().unwrap());
            // A test driver's dma-buf starts at the file position.
            let start = file.stream_position().unwrap_or(0) + dmabuf.offset;
            let page = crate::harness::page() as u64;
            assert_eq!(
                dmabuf.offset % page,
                request.addr as u64 % page,
                "verbs would refuse this"
            );
            assert!(start + request.len as u64 <= file.metadata().unwrap().len());
            (Arc::new(file), start)
        });
        let (kind, range) = (request.kind, request.addr..request.addr + request.len);
        let key = self.last_key.fetch_add(1, Ordering::Relaxed) + 1;
        self.regions.lock().unwrap().insert(
            key,
            Region {
                kind,
                range,
                dmabuf,
            },
        );
        Ok(Registration::new(
            Keys {
                lkey: key,
                rkey: key,
            },
            0,
        ))
    }

    unsafe fn deregister(&self, registration: Registration) {
        self.regions
            .lock()
            .unwrap()
            .remove(&registration.keys.lkey)
            .unwrap();
    }
}

/// A domain with one such NIC.
pub struct Rig {
    pub domain: Domain,
    pub nic: Nic,
    regions: Arc<Mutex<HashMap<u64, Region>>>,
}

impl Rig {
    /// Its sweeper stays out of the test.
    pub fn new() -> Self {
        Self::with(
            Takes {
                dmabuf: true,
                addresses: true,
            },
            Duration::from_secs(3600),
        )
    }

    pub fn with(takes: Takes, sweep_interval: Duration) -> Self {
        let mut config = Config::default();
        config.sweep_interval = Some(sweep_interval);
        let (domain, regions) = (Domain::open(&config).unwrap(), Arc::default());
        let table = Table {
            takes,
            regions: Arc::clone(&regions),
            last_key: AtomicU64::new(0),
        };
        let nic = domain.add_registrar(table).unwrap();
        Self {
            domain,
            nic,
            regions,
        }
    }

    pub fn acquire(&self, addr: usize, len: usize) -> Result<Lease> {
        unsafe {
            self.domain
                .acquire_raw(self.nic, addr as *const u8, len, Access::LOCAL_WRITE)
        }
    }

    pub fn acquire_kind(&self, kind: Kind, addr: usize, len: usize) -> Result<Lease> {
        unsafe {
            self.domain
                .acquire_kind(self.nic, kind, addr as *const u8, len, Access::LOCAL_WRITE)
        }
    }

    pub fn registered(&self) -> usize {
        self.regions.lock().unwrap().len()
    }

    pub fn region(&self, lease: &Lease) -> Region {
        self.regions.lock().unwrap()[&lease.keys().lkey].clone()
    }

    fn locate(&self, lease: &Lease, addr: usize, len: usize) -> (Arc<File>, u64) {
        let Region { range, dmabuf, .. } = self.region(lease);
        assert!(range.start <= addr && addr + len <= range.end);
        let (file, start) = dmabuf.expect("it was registered without a dma-buf");
        (file, start + (addr - range.start) as u64)
    }

    pub fn read(&self, lease: &Lease, addr: usize, len: usize) -> Vec<u8> {
        let ((file, at), mut bytes) = (self.locate(lease, addr, len), vec![0; len]);
        file.read_exact_at(&mut bytes, at).unwrap();
        bytes
    }

    pub fn write(&self, lease: &Lease, addr: usize, bytes: &[u8]) {
        let (file, at) = self.locate(lease, addr, bytes.len());
        file.write_all_at(bytes, at).unwrap();
    }
}
