//! A domain's NICs.

use std::ffi::c_void;
use std::fmt;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::{Domain, Inner};
use crate::cache::MAX_NICS;
use crate::nic::uring::FixedBuffers;
use crate::nic::verbs::Pd;
use crate::{Error, ErrorKind, NicOptions, Registrar, Result};

/// A NIC of one domain. They are numbered from 0, in the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nic(u32);

impl Nic {
    /// The NIC with this number.
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// Its number.
    pub const fn index(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "NIC {}", self.0)
    }
}

pub(super) struct Attached {
    pub(super) registrar: Arc<dyn Registrar>,
    pub(super) max_len: usize,
    pub(super) verbs: Option<Arc<Pd>>,
    /// Its number in the module, if that makes its MRs.
    pub(super) in_kernel: Option<u32>,
    pub(super) registrations: AtomicU64,
}

pub(super) struct Nics([OnceLock<Box<Attached>>; MAX_NICS]);

impl Default for Nics {
    fn default() -> Self {
        Self([const { OnceLock::new() }; _])
    }
}

impl Nics {
    pub(super) fn get(&self, nic: u32) -> Result<&Attached> {
        let found = self.0.get(nic as usize).and_then(OnceLock::get);
        found.map(Box::as_ref).ok_or_else(|| {
            Error::invalid(format!(
                "there is no NIC {nic} in this domain, which has {}",
                self.len()
            ))
            .remedy("use the number that adding the NIC gave")
        })
    }

    pub(super) fn verbs(&self) -> impl Iterator<Item = &Pd> {
        let attached = self.0.iter().map_while(OnceLock::get);
        attached.filter_map(|nic| nic.verbs.as_deref())
    }

    fn len(&self) -> u32 {
        self.0.iter().map_while(OnceLock::get).count() as u32
    }

    fn add(
        &self,
        registrar: Arc<dyn Registrar>,
        verbs: Option<Arc<Pd>>,
        in_kernel: Option<u32>,
    ) -> Result<Nic> {
        let mut attached = Box::new(Attached {
            max_len: registrar.max_len(),
            registrar,
            verbs,
            in_kernel,
            registrations: AtomicU64::new(0),
        });
        for (place, index) in self.0.iter().zip(0..) {
            match place.set(attached) {
                Ok(()) => return Ok(Nic(index)),
                Err(refused) => attached = refused,
            }
        }
        let cause = format!("a domain can have {MAX_NICS} NICs, and this one does");
        Err(Error::new(ErrorKind::Limit, libc::ENOSPC, cause).remedy("open another domain"))
    }
}

impl Inner {
    /// The module's number for a protection domain, if it may register there.
    fn offer_to_module(&self, pd: &Pd) -> Option<u32> {
        let module = self.watcher.module()?;
        if !self.settings.kernel_registration || !module.can_register() {
            return None;
        }
        let added = pd.kernel_identity().and_then(|id| {
            let added = module.add_nic(id.uverbs_fd, id.pd_handle, id.pdn, id.device_index);
            added.map_err(|errno| Error::system(errno, "the module refused it"))
        });
        added
            .inspect_err(|error| log::info!("{} registers through ibv_reg_mr: {error}", pd.name()))
            .ok()
    }
}

impl Domain {
    /// Adds a NIC of the caller's own making.
    pub fn add_registrar(&self, registrar: impl Registrar + 'static) -> Result<Nic> {
        self.inner.check_usable()?;
        self.inner.nics.add(Arc::new(registrar), None, None)
    }

    /// Adds an io_uring, and gives it a table of up to 16,384 fixed buffers.
    ///
    /// A lease's `lkey` is its buffer's index. The ring must have no such table yet, and must not
    /// use `IORING_SETUP_SINGLE_ISSUER`, since any thread may register and deregister.
    pub fn add_io_uring(&self, ring: &impl AsRawFd, buffers: u32) -> Result<Nic> {
        self.inner.check_usable()?;
        self.add_registrar(FixedBuffers::new(ring.as_raw_fd(), buffers)?)
    }

    /// Adds the caller's verbs protection domain. Its keys work on the caller's queue pairs.
    ///
    /// # Safety
    /// `pd` is a `struct ibv_pd *` that lasts until the domain is closed and its leases released.
    pub unsafe fn add_pd(&self, pd: *mut c_void, options: &NicOptions) -> Result<Nic> {
        self.inner.check_usable()?;
        // SAFETY: the caller's promise.
        self.add_verbs(unsafe { Pd::borrow(pd, options) }?)
    }

    pub(crate) fn add_verbs(&self, pd: Pd) -> Result<Nic> {
        self.inner.check_usable()?;
        let in_kernel = self.inner.offer_to_module(&pd);
        let pd = Arc::new(pd);
        self.inner.nics.add(pd.clone(), Some(pd), in_kernel)
    }

    /// The NICs added so far.
    pub fn nics(&self) -> impl ExactSizeIterator<Item = Nic> + use<> {
        (0..self.inner.nics.len()).map(Nic)
    }

    /// How many registrations have been made with a NIC.
    pub fn registrations(&self, nic: Nic) -> Result<u64> {
        Ok(self.inner.nics.get(nic.0)?.registrations.load(Relaxed))
    }

    /// Whether the module makes a NIC's MRs, rather than `ibv_reg_mr`.
    pub fn registers_in_kernel(&self, nic: Nic) -> Result<bool> {
        Ok(self.inner.nics.get(nic.0)?.in_kernel.is_some())
    }

    pub(crate) fn verbs(&self, nic: Nic) -> Result<Arc<Pd>> {
        self.inner.check_usable()?;
        self.inner.nics.get(nic.0)?.verbs.clone().ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                libc::EOPNOTSUPP,
                format!("{nic} is not an RDMA device"),
            )
            .remedy("name one that was added as a device or a protection domain")
        })
    }
}
