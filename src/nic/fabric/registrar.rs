//! Registering with a provider, as its `mr_mode` asks.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use crate::hmem::{self, Kind};
use crate::libfabric::{Endpoint, FabricDomain, Iface, Info, Mr, Provider, Rights};
use crate::nic::access::Access;
use crate::nic::registrar::{Keys, Registrar, Registration, Request};
use crate::nic::verbs::NicInfo;
use crate::sys::page::whole_pages;
use crate::sys::populate::populate;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

pub(crate) struct FabricNic {
    /// Where regions must be bound to an endpoint, the one that they all are.
    region_endpoint: Option<Endpoint>,
    domain: Arc<FabricDomain>,
    provider: Provider,
    place: Option<SocketAddr>,
    /// Where peers name memory by offset: the start of each remote key's region.
    starts: Mutex<HashMap<u64, usize>>,
}

impl FabricNic {
    pub(super) fn open(provider: &Provider, info: Info, place: Option<SocketAddr>) -> Result<Self> {
        let domain = Arc::new(FabricDomain::open(info)?);
        let open_endpoint = || Endpoint::unconnected(&domain, domain.info(), 0);
        Ok(Self {
            region_endpoint: domain.binds_regions().then(open_endpoint).transpose()?,
            domain,
            provider: provider.clone(),
            place,
            starts: Mutex::default(),
        })
    }

    pub(crate) fn name(&self) -> String {
        self.domain.info().name()
    }

    pub(crate) fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(crate) fn domain(&self) -> &Arc<FabricDomain> {
        &self.domain
    }

    /// The IP address that the user has told it to listen on. A port of 0 is any.
    pub(crate) fn place(&self) -> Option<SocketAddr> {
        self.place
    }

    /// The endpoint through which peers reach every region, if there must be one.
    pub(crate) fn region_endpoint(&self) -> Option<&Endpoint> {
        self.region_endpoint.as_ref()
    }

    /// What peers call the byte at `addr` in the region of a live remote key.
    pub(crate) fn remote_address(&self, rkey: u64, addr: usize) -> u64 {
        (addr - lock(&self.starts).get(&rkey).unwrap_or(&0)) as u64
    }

    pub(crate) fn info(&self) -> NicInfo {
        NicInfo {
            name: self.name(),
            firmware: String::new(),
            guid: 0,
            pci_address: None,
            numa_node: None,
            ports: Vec::new(),
            max_registration_size: self.max_len(),
            max_registrations: 0,
            max_queue_pairs: 0,
            atomics: false,
            dmabuf: false,
            relaxed_ordering: false,
        }
    }

    fn iface(&self, request: &Request<'_>) -> Result<Iface> {
        let device = || hmem::classify(request.addr).map(|found| found.device);
        match request.kind {
            Kind::System => Ok(Iface::System),
            _ if !self.domain.reaches_devices() => Err(self.cannot_reach(request.kind)),
            Kind::Cuda => device().map(Iface::Cuda),
            Kind::Ze => device().map(Iface::Ze),
            Kind::Hip => Ok(Iface::Rocr),
            Kind::Custom(_) => Err(self.cannot_reach(request.kind)),
        }
    }

    fn cannot_reach(&self, kind: Kind) -> Error {
        let cause = format!(
            "the fabric {} cannot reach this {kind} memory",
            self.provider
        );
        Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
            .remedy("use put and get, which copy it")
    }
}

impl Registrar for FabricNic {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        let (bytes, access) = (
            request.addr..request.addr + request.len,
            request.access.with_implied(),
        );
        let iface = self.iface(request)?;
        if self.provider.is_software() {
            // Such a provider takes any range, and later crashes on a page that is not there.
            populate(whole_pages(&bytes), access.contains(Access::LOCAL_WRITE)).map_err(|_| {
                Error::new(
                    ErrorKind::BadMemory,
                    libc::EFAULT,
                    "its pages cannot be had",
                )
            })?;
        }
        let rights = Rights {
            local_write: access.contains(Access::LOCAL_WRITE),
            remote_read: access.contains(Access::REMOTE_READ),
            remote_write: access.contains(Access::REMOTE_WRITE),
        };
        // SAFETY: the caller's promise. The store drops a registrar after its last region.
        let region = unsafe { self.domain.register(bytes, rights, iface) }.map_err(|error| {
            match request.kind == Kind::System || error.errno() == libc::ENOMEM {
                true => error,
                false => self.cannot_reach(request.kind).context(error.cause()),
            }
        })?;
        if let Some(endpoint) = &self.region_endpoint {
            // SAFETY: as above.
            unsafe { endpoint.adopt(&region) }?;
        }
        let (lkey, rkey) = region.keys();
        if access.intersects(Access::REMOTE) && !self.domain.takes_addresses() {
            lock(&self.starts).insert(rkey, request.addr);
        }
        Ok(Registration::new(Keys { lkey, rkey }, region.into_raw()))
    }

    unsafe fn deregister(&self, registration: Registration) {
        lock(&self.starts).remove(&registration.keys.rkey);
        // SAFETY: the caller's promise.
        drop(unsafe { Mr::from_raw(registration.cookie) });
    }
}
