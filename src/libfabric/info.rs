//! What a provider offers: one `struct fi_info` for each domain and address.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::ffi::*;
use super::library::Libfabric;
use super::provider::Provider;
use crate::{Error, ErrorKind, Result};

/// What each endpoint's queues must hold. Some providers size their pools by it.
const QUEUE_DEPTH: usize = 128;

pub(crate) struct Info(NonNull<fi_info>);

// SAFETY: it is plain memory, which `&self` only reads.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// The provider's offers, best first, and never none.
    pub(crate) fn find(provider: &Provider) -> Result<Vec<Self>> {
        let library = Libfabric::load(provider)?;
        let kind = if provider.is_connected() {
            FI_EP_MSG
        } else {
            FI_EP_RDM
        };
        for hmem in [FI_HMEM, 0].into_iter().skip(provider.is_software().into()) {
            let mut found = Self::list(library, Some(&Self::hints(provider, kind, hmem)?))?;
            // A name such as `ofi_rxm` alone matches others, of which nothing would then be known.
            found.retain(|info| info.provider().split(';').next() == Some(provider.core()));
            if !found.is_empty() {
                return Ok(found);
            }
        }
        let mut others: Vec<_> = (Self::list(library, None)?.iter())
            .filter(|info| info.get().caps & u64::from(FI_RMA) != 0)
            .map(Self::provider)
            .collect();
        others.sort();
        others.dedup();
        let cause = format!(
            "libfabric has no provider {:?} with RMA here",
            provider.to_string()
        );
        Err(
            Error::new(ErrorKind::Unavailable, libc::ENODEV, cause).remedy(format!(
                "set PINFOLD_FABRIC to one of {others:?}, unset FI_PROVIDER, or see why with FI_LOG_LEVEL=info"
            )),
        )
    }

    fn hints(provider: &Provider, kind: fi_ep_type, hmem: u64) -> Result<Self> {
        let name = CString::new(provider.to_string())
            .map_err(|_| Error::invalid("the fabric's name has a NUL in it"))?;
        let order = u64::from(FI_ORDER_SAS)
            | match kind {
                FI_EP_MSG => u64::from(FI_ORDER_SAW) | FI_ORDER_RMA_RAW,
                _ => 0,
            };
        let modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        // SAFETY: with no original it makes a blank info with all its attributes, which is ours.
        unsafe {
            let hints = Self::duplicate(ptr::null())?;
            let info = &mut *hints.as_ptr();
            info.caps = u64::from(FI_MSG | FI_RMA) | hmem;
            // Without `FI_LOCAL_COMM`, `efa` does not hand the peers of this machine to `shm`.
            info.caps |= if provider.core() == "efa" {
                FI_REMOTE_COMM
            } else {
                0
            };
            info.mode = if kind == FI_EP_RDM {
                FI_CONTEXT | FI_CONTEXT2
            } else {
                0
            };
            (*info.ep_attr).type_ = kind;
            ((*info.tx_attr).msg_order, (*info.rx_attr).msg_order) = (order, order);
            (*info.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            let domain = &mut *info.domain_attr;
            domain.threading = FI_THREAD_SAFE;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.resource_mgmt = FI_RM_ENABLED;
            // `shm` takes virtual addresses as leave to write without its target's knowledge.
            domain.mr_mode = match provider.uses_shared_memory() {
                true => 0,
                false => (modes | FI_MR_ENDPOINT | FI_MR_HMEM) as c_int,
            };
            Ok(hints)
        }
    }

    fn list(library: &Libfabric, hints: Option<&Self>) -> Result<Vec<Self>> {
        let (mut first, hints) = (ptr::null_mut(), hints.map_or(ptr::null_mut(), Self::as_ptr));
        // SAFETY: the list is ours. Each copy has its own attributes, and no successor.
        unsafe {
            if (library.getinfo)(library.api, ptr::null(), ptr::null(), 0, hints, &mut first) != 0 {
                return Ok(Vec::new());
            }
            let all = NonNull::new(first).map(Self);
            let next = |info: &NonNull<fi_info>| NonNull::new(info.as_ref().next);
            let each = std::iter::successors(all.as_ref().map(|all| all.0), next);
            each.map(|info| {
                let copy = Self::duplicate(info.as_ptr())?;
                let (sends, receives) = (&mut *copy.get().tx_attr, &mut *copy.get().rx_attr);
                sends.size = sends.size.min(QUEUE_DEPTH);
                receives.size = receives.size.min(QUEUE_DEPTH);
                Ok(copy)
            })
            .collect()
        }
    }

    /// # Safety
    /// `original` is null or live.
    unsafe fn duplicate(original: *const fi_info) -> Result<Self> {
        // SAFETY: the caller's promise.
        let copy = unsafe { (Libfabric::loaded().dupinfo)(original) };
        NonNull::new(copy)
            .map(Self)
            .ok_or_else(Error::out_of_memory)
    }

    /// # Safety
    /// libfabric has given `info` to the caller.
    pub(super) unsafe fn from_raw(info: NonNull<fi_info>) -> Self {
        Self(info)
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.0.as_ptr()
    }

    pub(super) fn get(&self) -> &fi_info {
        // SAFETY: it is ours.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn domain(&self) -> &fi_domain_attr {
        // SAFETY: the attributes belong to the info.
        unsafe { &*self.get().domain_attr }
    }

    fn endpoint(&self) -> &fi_ep_attr {
        // SAFETY: as above.
        unsafe { &*self.get().ep_attr }
    }

    pub(super) fn provider(&self) -> String {
        // SAFETY: the attributes and their strings belong to the info.
        unsafe { text((*self.get().fabric_attr).prov_name) }
    }

    /// Its domain's: a network interface or an RDMA device.
    pub(crate) fn name(&self) -> String {
        // SAFETY: the string belongs to the info.
        unsafe { text(self.domain().name) }
    }

    /// Whether its endpoints are connections, rather than reliable datagram endpoints.
    pub(crate) fn is_connected(&self) -> bool {
        self.endpoint().type_ == FI_EP_MSG
    }

    /// How many buffers one read or write may have.
    pub(crate) fn most_buffers(&self) -> usize {
        // SAFETY: the attributes belong to the info.
        let sends = unsafe { &*self.get().tx_attr };
        sends.iov_limit.min(sends.rma_iov_limit).max(1)
    }

    pub(crate) fn max_message(&self) -> usize {
        self.endpoint().max_msg_size
    }

    pub(super) fn has_mr_mode(&self, mode: u32) -> bool {
        self.domain().mr_mode as u32 & mode != 0
    }

    /// Its own IP address, if it has one.
    pub(crate) fn source(&self) -> Option<SocketAddr> {
        let info = self.get();
        if ![FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&info.addr_format) {
            return None;
        }
        // SAFETY: the address is null, or of this length.
        unsafe { socket_address(info.src_addr, info.src_addrlen) }
    }

    /// A copy with other IP addresses. With no `source`, the kernel picks one by its routes.
    pub(crate) fn between(
        &self,
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    ) -> Result<Self> {
        // SAFETY: the copy is ours, and libfabric frees its addresses with `free`.
        unsafe {
            let copy = Self::duplicate(self.as_ptr())?;
            let info = &mut *copy.as_ptr();
            for (address, field, len) in [
                (source, &mut info.src_addr, &mut info.src_addrlen),
                (destination, &mut info.dest_addr, &mut info.dest_addrlen),
            ] {
                libc::free(*field);
                (*field, *len) = (ptr::null_mut(), 0);
                let Some(address) = address else { continue };
                (info.addr_format, *len) = match address {
                    SocketAddr::V4(_) => (FI_SOCKADDR_IN, size_of::<libc::sockaddr_in>()),
                    SocketAddr::V6(_) => (FI_SOCKADDR_IN6, size_of::<libc::sockaddr_in6>()),
                };
                *field = NonNull::new(libc::malloc(*len))
                    .ok_or_else(Error::out_of_memory)?
                    .as_ptr();
                field.copy_from(SockaddrStorage::from(address).as_ptr().cast(), *len);
            }
            Ok(copy)
        }
    }

    /// Reads the address of an endpoint of a provider that uses sockets.
    pub(crate) fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
        let padded = super::object::padded(bytes);
        // SAFETY: there are at least that many bytes.
        unsafe { socket_address(padded.as_ptr().cast(), bytes.len()) }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it is ours, with all that follow it.
        unsafe { (Libfabric::loaded().freeinfo)(self.as_ptr()) }
    }
}

/// # Safety
/// `start` is null, or a C string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// `start` is null, or has `len` bytes.
unsafe fn socket_address(start: *const c_void, len: usize) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    let raw = unsafe { SockaddrStorage::from_raw(start.cast(), Some(len.try_into().ok()?)) }?;
    (raw.as_sockaddr_in().map(|&v4| v4.into())).or(raw.as_sockaddr_in6().map(|&v6| v6.into()))
}
