//! A domain as all that is made from it holds it, so that they may end in any order.

use std::sync::Mutex;

use pinfold::space::Spaces;
use pinfold::{Access, Config, Domain, Error, Lease, Nic, NicOptions, Result, Watch};
use pyo3::prelude::*;

use crate::calls::lock;

pub struct SharedDomain {
    /// A registration on each borrowed protection domain, which thus cannot be freed.
    pd_anchors: Mutex<Vec<Lease>>,
    pub spaces: Spaces,
    pub domain: Domain,
    /// What would free those protection domains. They are dropped after the domain.
    pd_owners: Mutex<Vec<Py<PyAny>>>,
    /// Whether the watch rests on a promise, which a Python program cannot keep: it does not know
    /// when its memory is freed.
    pub trusts_caller: bool,
}

impl SharedDomain {
    pub fn open(settings: &[(String, String)]) -> Result<Self> {
        let mut config = Config::default();
        for (name, value) in settings {
            config.set(name, value)?;
        }
        // This one can be kept only by a program that knows what all its threads unmap.
        config.uffd_probe = Some(true);
        let domain = Domain::open(&config)?;
        Ok(Self {
            pd_anchors: Mutex::default(),
            spaces: Spaces::new(&domain),
            pd_owners: Mutex::default(),
            trusts_caller: domain.watch() == Watch::Manual,
            domain,
        })
    }

    /// # Safety
    /// `pd` is a `struct ibv_pd *` that lasts as long as `owner`.
    pub unsafe fn add_pd(&self, pd: usize, owner: Py<PyAny>) -> Result<Nic> {
        static ANCHOR: u8 = 0;
        lock(&self.pd_owners).push(owner);
        let pd = std::ptr::with_exposed_provenance_mut(pd);
        // SAFETY: the caller's promise, and no remote right is asked for.
        unsafe {
            let nic = self.domain.add_pd(pd, &NicOptions::default())?;
            let anchor = (self.domain).acquire_exact(nic, &ANCHOR, 1, Access::LOCAL_READ);
            let anchor = anchor.inspect_err(|_| drop(self.domain.remove_nic(nic)))?;
            lock(&self.pd_anchors).push(anchor);
            Ok(nic)
        }
    }

    /// Call it before letting go of memory that the cache may have registered.
    pub fn forget_unwatched(&self) {
        if self.trusts_caller {
            // It fails only in a forked child.
            let _ = self.domain.flush();
        }
    }
}

pub fn access_from(bits: u32) -> Result<Access> {
    Access::from_bits(bits).ok_or_else(|| {
        Error::invalid(format!("{bits:#x} is not a set of rights"))
            .remedy("combine the members of pinfold.Access")
    })
}

pub fn writes(access: Access) -> bool {
    access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}
