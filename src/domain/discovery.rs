//! Finding RDMA devices, and asking about them.

use std::ffi::c_void;

use super::handle::Domain;
use crate::nic::fabric::{self, Provider};
use crate::nic::verbs::{Pd, device_names};
use crate::{Error, ErrorKind, Nic, NicInfo, NicOptions, Result};

/// The names of the machine's RDMA devices, in an order that is the same on like machines.
///
/// # Errors
/// `ENODEV` where libibverbs is not installed.
pub fn rdma_devices() -> Result<Vec<String>> {
    device_names()
}

impl Domain {
    /// Opens an RDMA device by name, and adds it with a protection domain of its own.
    ///
    /// Where [`Config::fabric`](field@crate::Config::fabric) names a provider, this call and the
    /// two below add its domains instead. Those of `tcp` are named as in
    /// [`Config::listen`](field@crate::Config::listen).
    pub fn add_device(&self, name: &str, options: &NicOptions) -> Result<Nic> {
        self.add_devices(&[name], options).map(|nics| nics[0])
    }

    /// Adds the named devices, in this order. If one cannot be opened, none is added.
    pub fn add_devices(&self, names: &[impl AsRef<str>], options: &NicOptions) -> Result<Vec<Nic>> {
        self.check_can_add()?;
        if let Some(provider) = self.provider() {
            let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
            return self.add_fabric_nics(fabric::open_named(&provider, &names)?);
        }
        let mut opened: Vec<Pd> = Vec::new();
        for name in names {
            let pd = Pd::open(name.as_ref(), options)?;
            if opened.iter().any(|earlier| earlier.name() == pd.name()) {
                return Err(Error::invalid(format!("{} is named twice", pd.name()))
                    .remedy("name each device once"));
            }
            opened.push(pd);
        }
        opened.into_iter().map(|pd| self.add_verbs(pd)).collect()
    }

    /// Adds every RDMA device that can be opened, whether or not its link is up.
    ///
    /// One that cannot is logged and left out. It is an error if that leaves none.
    ///
    /// ```
    /// let domain = pinfold::Domain::open(&pinfold::Config::default())?;
    /// match domain.add_all_devices(&pinfold::NicOptions::default()) {
    ///     Ok(nics) => println!("the first is {}", domain.nic_info(nics[0])?.name),
    ///     Err(error) => println!("no RDMA here: {error}"),
    /// }
    /// # Ok::<(), pinfold::Error>(())
    /// ```
    pub fn add_all_devices(&self, options: &NicOptions) -> Result<Vec<Nic>> {
        self.check_can_add()?;
        if let Some(provider) = self.provider() {
            return self.add_provider(&provider);
        }
        let (mut nics, mut first_failure) = (Vec::new(), None);
        let or_tcp = |error: Error| error.remedy("install rdma-core, or set PINFOLD_FABRIC=tcp");
        for name in device_names().map_err(or_tcp)? {
            match Pd::open(&name, options) {
                Ok(pd) => nics.push(self.add_verbs(pd)?),
                Err(error) => {
                    log::warn!("leaving out {name}: {error}");
                    first_failure.get_or_insert(error);
                }
            }
        }
        if !nics.is_empty() {
            return Ok(nics);
        }
        Err(first_failure.unwrap_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                libc::ENODEV,
                "this machine has no RDMA device",
            )
            .remedy("see `rdma link` and install ibverbs-providers, or set PINFOLD_FABRIC=tcp")
        }))
    }

    /// The libfabric provider that the settings name.
    pub(crate) fn provider(&self) -> Option<Provider> {
        Provider::named(self.config().fabric.as_deref()?)
    }

    pub(crate) fn add_provider(&self, provider: &Provider) -> Result<Vec<Nic>> {
        self.check_can_add()?;
        self.add_fabric_nics(fabric::open_all(provider, self.config().listen.as_deref())?)
    }

    /// Describes a verbs NIC. Its ports are asked afresh. Of a libfabric domain, only the name is told.
    pub fn nic_info(&self, nic: Nic) -> Result<NicInfo> {
        self.check_usable()?;
        match self.fabric(nic) {
            Some(fabric) => Ok(fabric.info()),
            None => self.verbs(nic)?.info(),
        }
    }

    /// A verbs NIC's `struct ibv_pd *`, on which to make queue pairs that use its keys.
    ///
    /// Destroy what is made on it before the NIC is removed, or the domain closed or dropped.
    pub fn raw_pd(&self, nic: Nic) -> Result<*mut c_void> {
        Ok(self.verbs(nic)?.as_ptr().cast())
    }

    /// A verbs NIC's `struct ibv_context *`. It lasts as long as [`raw_pd`](Self::raw_pd).
    pub fn raw_context(&self, nic: Nic) -> Result<*mut c_void> {
        Ok(self.verbs(nic)?.context().cast())
    }
}
