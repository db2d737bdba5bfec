//! Adding NICs to a domain, and removing them.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::handle::Domain;
use crate::hmem::cacheable;
use crate::nic::fabric::FabricNic;
use crate::nic::uring::FixedBuffers;
use crate::nic::verbs::Pd;
use crate::store::{self, NicKind};
use crate::{Error, ErrorKind, Nic, NicOptions, Registrar, Result};

impl Domain {
    /// Adds a NIC of the caller's own making.
    pub fn add_registrar(&self, registrar: impl Registrar + 'static) -> Result<Nic> {
        self.check_can_add()?;
        self.store()
            .nics()
            .add(Arc::new(registrar), NicKind::Custom)
    }

    /// Adds an io_uring, and gives it a table of up to 16,384 fixed buffers.
    ///
    /// A lease's `lkey` is its buffer's index. The ring must have no such table yet, and must not
    /// use `IORING_SETUP_SINGLE_ISSUER`, since any thread may register and deregister.
    pub fn add_io_uring(&self, ring: &impl AsRawFd, buffers: u32) -> Result<Nic> {
        self.check_can_add()?;
        let table = FixedBuffers::new(ring.as_raw_fd(), buffers)?;
        let nic = self.store().nics().add(Arc::new(table), NicKind::IoUring)?;
        self.store().read_limits();
        Ok(nic)
    }

    /// Adds the caller's verbs protection domain. Its keys work on the caller's queue pairs.
    ///
    /// # Safety
    /// `pd` is a `struct ibv_pd *` that lasts until it is removed, or the domain is closed and its
    /// leases released.
    pub unsafe fn add_pd(&self, pd: *mut c_void, options: &NicOptions) -> Result<Nic> {
        self.check_can_add()?;
        // SAFETY: the caller's promise.
        self.add_verbs(unsafe { Pd::borrow(pd, options) }?)
    }

    pub(crate) fn add_verbs(&self, mut pd: Pd) -> Result<Nic> {
        self.check_can_add()?;
        pd.set_relaxed_ordering(self.config().relaxed_ordering);
        // Making `pd` has waited for the dynamic loader already, which a miss must not.
        cacheable::bind_pinning_driver();
        let in_kernel = self.offer_to_module(&pd);
        let pd = Arc::new(pd);
        let added = self
            .store()
            .nics()
            .add(pd.clone(), NicKind::Verbs { pd, in_kernel });
        if let (Err(_), Some(module), Some(number)) =
            (&added, self.store().validators().module(), in_kernel)
        {
            let _ = module.remove_nic(number);
        }
        self.store().read_limits();
        added
    }

    pub(super) fn add_fabric_nics(&self, nics: Vec<FabricNic>) -> Result<Vec<Nic>> {
        // Opening them has waited for the dynamic loader already, which a miss must not.
        cacheable::bind_pinning_driver();
        let add = |nic: Arc<FabricNic>| self.store().nics().add(nic.clone(), NicKind::Fabric(nic));
        nics.into_iter().map(Arc::new).map(add).collect()
    }

    /// The module's number for a protection domain, if it may register there.
    fn offer_to_module(&self, pd: &Pd) -> Option<u32> {
        let module = self.store().validators().module()?;
        if self.config().kernel_registration == Some(false) || !module.can_register() {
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

    pub(super) fn check_can_add(&self) -> Result<()> {
        self.check_usable().and_then(|()| Error::unless_headroom())
    }

    /// Gives a NIC back. Nothing of pinfold's is then left on it, so a protection domain of the
    /// caller's can be freed. One that pinfold opened is closed. A later NIC may get its number.
    ///
    /// # Errors
    /// `EBUSY`, with nothing changed, while a lease, a pre-registered region or a team has its keys.
    pub fn remove_nic(&self, nic: Nic) -> Result<()> {
        self.background().cancel(self.store(), Some(nic.index()));
        store::remove_nic(self.store(), nic.index())
            .map_err(|error| error.context(format_args!("cannot remove {nic}")))
    }

    /// The NICs that it has now, in order of number.
    pub fn nics(&self) -> impl ExactSizeIterator<Item = Nic> + use<> {
        self.store().nics().numbers()
    }

    /// How many registrations have been made with a NIC.
    pub fn registrations(&self, nic: Nic) -> Result<u64> {
        Ok(self.store().nics().get(nic.index())?.registrations())
    }

    /// Whether the module makes a NIC's MRs, rather than `ibv_reg_mr`.
    pub fn registers_in_kernel(&self, nic: Nic) -> Result<bool> {
        Ok(self.store().nics().get(nic.index())?.in_kernel().is_some())
    }

    /// Whether it is an RDMA device or a domain of libfabric.
    pub(crate) fn is_device(&self, nic: Nic) -> bool {
        self.verbs(nic).is_ok() || self.fabric(nic).is_some()
    }

    /// `None` unless it is a domain of libfabric.
    pub(crate) fn fabric(&self, nic: Nic) -> Option<Arc<FabricNic>> {
        self.store()
            .nics()
            .enter(nic.index())
            .ok()?
            .fabric()
            .cloned()
    }

    pub(crate) fn verbs(&self, nic: Nic) -> Result<Arc<Pd>> {
        self.check_usable()?;
        self.store()
            .nics()
            .enter(nic.index())?
            .pd()
            .cloned()
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Unavailable,
                    libc::EOPNOTSUPP,
                    format_args!("{nic} is not an RDMA device"),
                )
                .remedy("name one that was added as a protection domain, or as a device with PINFOLD_FABRIC unset")
            })
    }
}
