//! A protection domain, the caller's or pinfold's own.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::paging::Paging;
use super::{Owned, devices};
use crate::sys::text::from_field;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Verbs, created, inline, status};
use crate::{Error, Result};

/// How a verbs NIC registers memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NicOptions {
    /// Lets the NIC reorder its PCIe writes, which some platforms need for full bandwidth.
    ///
    /// A message's last byte may then land before its first, so only a completion shows that
    /// it has arrived. NICs without the feature ignore it. Off by default.
    pub relaxed_ordering: bool,
}

impl NicOptions {
    /// Sets [`relaxed_ordering`](field@Self::relaxed_ordering).
    #[must_use]
    pub fn relaxed_ordering(mut self, on: bool) -> Self {
        self.relaxed_ordering = on;
        self
    }
}

/// A protection domain, and what is known of its device.
pub(crate) struct Pd {
    verbs: &'static Verbs,
    pd: NonNull<ibv_pd>,
    context: *mut ibv_context,
    name: String,
    limits: ibv_device_attr,
    relaxed_ordering: bool,
    pub(super) paging: Paging,
    /// Dropped in this order, and after every field above.
    owned: Option<(Owned<ibv_pd>, Owned<ibv_context>)>,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    /// Opens a device, and makes a protection domain on it.
    pub(crate) fn open(name: &str, options: &NicOptions) -> Result<Self> {
        let verbs = Verbs::system()?;
        // SAFETY: both objects are new and ours, and `owned` keeps them as long as `Self`.
        unsafe {
            let context = Owned::new(devices::open(verbs, name)?, verbs.ibv_close_device);
            let pd = created((verbs.ibv_alloc_pd)(context.as_ptr())).map_err(|error| {
                Error::system(error, format!("cannot make a protection domain on {name}"))
            })?;
            let pd = Owned::new(pd, verbs.ibv_dealloc_pd);
            let mut opened = Self::describe(verbs, pd.get(), options)?;
            opened.owned = Some((pd, context));
            Ok(opened)
        }
    }

    /// Uses the caller's protection domain.
    ///
    /// # Safety
    /// `pd` is null, or a `struct ibv_pd *` that outlives the result.
    pub(crate) unsafe fn borrow(pd: *mut c_void, options: &NicOptions) -> Result<Self> {
        let pd = NonNull::new(pd.cast::<ibv_pd>())
            // SAFETY: the caller's promise.
            .filter(|pd| unsafe { !pd.as_ref().context.is_null() })
            .ok_or_else(|| {
                Error::invalid("the protection domain is null or has no context")
                    .remedy("pass what ibv_alloc_pd returned")
            })?;
        // SAFETY: the caller's promise.
        unsafe { Self::describe(Verbs::serving(pd.as_ref().context)?, pd, options) }
    }

    /// # Safety
    /// `pd` was made by `verbs`, and outlives the result.
    unsafe fn describe(
        verbs: &'static Verbs,
        pd: NonNull<ibv_pd>,
        options: &NicOptions,
    ) -> Result<Self> {
        // SAFETY: a protection domain keeps its context and device alive.
        let (context, name) = unsafe {
            let context = pd.as_ref().context;
            (context, from_field(&(*(*context).device).name))
        };
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open.
        status(unsafe { (verbs.ibv_query_device)(context, &mut limits) })
            .map_err(|error| Error::system(error, format!("cannot query RDMA device {name}")))?;
        Ok(Self {
            verbs,
            pd,
            context,
            name,
            limits,
            // A library too old to pass the flag is like a NIC that ignores it.
            relaxed_ordering: options.relaxed_ordering && verbs.ibv_reg_mr_iova2.is_some(),
            paging: Paging::default(),
            owned: None,
        })
    }

    /// The device's name, such as `mlx5_0`.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Whether registrations ask for relaxed ordering.
    pub(crate) fn relaxed_ordering(&self) -> bool {
        self.relaxed_ordering
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.context
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.verbs
    }

    pub(crate) fn limits(&self) -> &ibv_device_attr {
        &self.limits
    }

    pub(super) fn device(&self) -> &ibv_device {
        // SAFETY: an open context keeps its device, which is not written after it is listed.
        unsafe { &*(*self.context).device }
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.device().transport_type == IBV_TRANSPORT_IWARP
    }

    /// The present state of a port. They are numbered from 1.
    pub(crate) fn port(&self, number: u8) -> Result<ibv_port_attr> {
        // SAFETY: the context is open.
        unsafe { inline::query_port(self.verbs, self.context, number) }.map_err(|error| {
            Error::system(
                error,
                format!("cannot query port {number} of {}", self.name),
            )
        })
    }
}
